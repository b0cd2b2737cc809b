"""Copies a run's config and log to Weights & Biases or MLflow.

A record holds one run. A launcher's record is the one that the client has open, or that its
variable names. The first single run of a process takes it, and any other gets a record of its own.
"""

import contextlib
import importlib.util
import json
import math
import os
import re
import time
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import filelock

from trustclip.checkpoints.files import write_atomically
from trustclip.errors import printable
from trustclip.loop.callbacks.base import Callback
from trustclip.loop.callbacks.controls import Controls
from trustclip.ppo.metrics import columns_of
from trustclip.runs.records.folder import SEEDS
from trustclip.runs.records.logs import METRICS, evaluation_columns
from trustclip.settings.config import RunConfig
from trustclip.settings.yaml_files import dump, read_mapping

_RECORDS = "trackers.yml"
_SECONDS_BETWEEN_BATCHES = 5.0  # an iteration may take less time than a request
_RELATIVE_STORE = re.compile(r"(?P<scheme>sqlite:///|file:)?(?!databricks)(?P<path>[^/:][^:]*)")
_taken_records: set[tuple[str, str]] = set()  # (tracker, id), by this process's runs


class Tracker(Callback, ABC):
    """Use it in a `with`. After its first failure, it warns and does nothing more."""

    setting: str
    """Which names its project. This is also the name of its package and of its extra."""

    def __init__(self, folder: Path, config: RunConfig) -> None:
        self._folder, self._config = folder, config.stored()
        self._project, self._is_open = self._config[self.setting], False
        self._has_failed, self._sent = False, dict[str, float]()
        is_a_seed = (folder.parent / SEEDS).exists()
        self._group = printable(folder.parent.name) if is_a_seed else None
        self._name = "/".join(filter(None, [self._group, printable(folder.name)]))

    @staticmethod
    @abstractmethod
    def launchers_record() -> str | None:
        """The id of the record that the client's own settings name, if they name one."""

    @abstractmethod
    def _open(self, record_id: str | None) -> str:
        """Carry on in that record, or start one. Gives its id."""

    @abstractmethod
    def _send(self, row: dict[str, float], steps: int) -> None: ...

    @abstractmethod
    def _close(self, failed: bool) -> None: ...

    def on_start(self, training: Controls) -> None:
        with self._harmless():
            path = self._folder / _RECORDS
            records = read_mapping(path) if path.exists() else {}
            known = records.get(self.setting, {})
            carries_on = training.agent.steps and known.get("project") == self._project
            record_id = known["id"] if carries_on else None
            offered = self.launchers_record()
            if offered and not self._group and (self.setting, offered) not in _taken_records:
                record_id = offered
            record_id = self._open(record_id)
            self._is_open = True
            _taken_records.add((self.setting, record_id))
            records[self.setting] = {"project": self._project, "id": record_id}
            write_atomically(path, dump(records))

    def on_iteration(self, training: Controls) -> None:
        self._sent = {}
        self._send_news(training)

    def on_end(self, training: Controls) -> None:
        if self._sent:
            self._send_news(training)  # what other callbacks have logged at the end

    def _send_news(self, training: Controls) -> None:
        if self._has_failed or (metrics := training.metrics) is None:
            return
        row = columns_of(metrics)
        row |= evaluation_columns(training.evaluation) if training.evaluation else {}
        news = {
            name: value
            for name, value in row.items()
            if not math.isnan(value) and value != self._sent.get(name)
        }
        self._sent |= news
        with self._harmless():
            if news:
                self._send(news, metrics.steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._is_open:
            with self._harmless():
                self._close(failed=kind is not None)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                cause = f"{type(error).__name__}: {error!s:.300}"
                message = f"{self.setting} failed, and gets no more of this run's log ({cause})"
                warnings.warn(f"{message}; {METRICS} has all of it", stacklevel=1)


class Wandb(Tracker):
    setting = "wandb"

    @staticmethod
    def launchers_record() -> str | None:
        import wandb

        return wandb.run.id if wandb.run else os.environ.get("WANDB_RUN_ID")

    def _open(self, record_id: str | None) -> str:
        import wandb

        record_id = record_id or uuid.uuid4().hex[:12]
        self._is_borrowed = bool(wandb.run) and wandb.run.id == record_id
        if self._is_borrowed:
            self._run = wandb.run
        else:
            # These arguments would override the client's variables.
            self._run = wandb.init(
                project=self._project,
                id=record_id,
                resume="allow",
                name=None if record_id == self.launchers_record() else self._own_name(),
                group=os.environ.get("WANDB_RUN_GROUP") or self._group,
                dir=os.environ.get("WANDB_DIR") or self._folder,
                reinit="create_new",  # leaves the user's open run alone
            )
        self._run.config.update(self._config, allow_val_change=True)
        self._defined = {"steps"}
        return record_id

    def _own_name(self) -> str:
        """Seeds keep their names, which tell them apart."""
        return self._name if self._group else os.environ.get("WANDB_NAME") or self._name

    def _send(self, row: dict[str, float], steps: int) -> None:
        # Its own step may never go back, as ours does when a run resumes from an older checkpoint.
        # Name by name, since the user's own metrics in a borrowed record keep their axis.
        for name in row.keys() - self._defined:
            pattern = re.sub(r"\*.*", "*", name)  # W&B allows a star only at the end
            self._run.define_metric(pattern, step_metric="steps")
            self._defined.add(name)
        self._run.log(row | {"steps": steps})

    def _close(self, failed: bool) -> None:
        if not self._is_borrowed:
            self._run.finish(exit_code=int(failed))


class Mlflow(Tracker):
    setting = "mlflow"

    @staticmethod
    def launchers_record() -> str | None:
        import mlflow

        active = mlflow.active_run()
        return active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")

    def _open(self, record_id: str | None) -> str:
        # The first client sets up a local store, and two seeds at once would spoil it.
        shared = self._folder.parent if self._group else self._folder
        with filelock.FileLock(shared / ".mlflow.lock"):
            return self._open_alone(record_id)

    def _open_alone(self, record_id: str | None) -> str:
        import mlflow

        self._entities, self._client = mlflow.entities, (client := mlflow.MlflowClient())
        self._waiting, self._sent_at = list[Any](), -math.inf
        launchers = self.launchers_record()
        # If the store lacks a launcher's record, the settings are wrong, and the client says so.
        if record_id is None or (record_id != launchers and not self._store_has(record_id)):
            record_id = self._create(parent=launchers)
        self._is_borrowed = record_id == launchers and mlflow.active_run() is not None
        client.update_run(record_id, status="RUNNING")
        # A parameter can never change, so what a resume has changed becomes a tag.
        given = client.get_run(record_id).data.params
        texts = {name: _as_text(value) for name, value in self._config.items()}
        new = [mlflow.entities.Param(name, texts[name]) for name in texts if name not in given]
        client.log_batch(record_id, params=new)
        for name, text in texts.items():
            if given.get(name, text) != text:
                client.set_tag(record_id, f"resumed.{name}", text)
        self._id = record_id
        return record_id

    def _store_has(self, record_id: str) -> bool:
        """A run may resume against another store, or after its record was deleted."""
        import mlflow

        try:
            return bool(self._client.get_run(record_id).info.lifecycle_stage == "active")
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _create(self, parent: str | None) -> str:
        import mlflow

        if self._client.get_experiment_by_name(self._project) is None:
            with contextlib.suppress(mlflow.MlflowException):  # another run may be faster
                self._client.create_experiment(self._project)
        experiment = self._client.get_experiment_by_name(self._project).experiment_id
        tags = {"mlflow.parentRunId": parent} if parent else None
        return str(self._client.create_run(experiment, tags=tags, run_name=self._name).info.run_id)

    def _send(self, row: dict[str, float], steps: int) -> None:
        now = int(time.time() * 1000)
        self._waiting += [
            self._entities.Metric(_mlflow_name(name), value, now, steps)
            for name, value in row.items()
        ]
        if time.monotonic() > self._sent_at + _SECONDS_BETWEEN_BATCHES:
            self._flush()

    def _flush(self) -> None:
        batch, self._waiting = self._waiting, []
        self._client.log_batch(self._id, metrics=batch)
        self._sent_at = time.monotonic()

    def _close(self, failed: bool) -> None:
        if self._waiting:
            self._flush()
        if not self._is_borrowed:
            self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:6000]  # MLflow's limit


def _mlflow_name(name: str) -> str:
    """MLflow takes only names that are safe as paths."""
    parts = re.sub(r"[^\w/. -]", "_", name).split("/")
    return "/".join(re.sub(r"^\.+|[. ]$|^$", "_", part) for part in parts)


def trackers_of(folder: Path, config: RunConfig) -> list[Tracker]:
    return [kind(folder, config) for kind in (Wandb, Mlflow) if getattr(config, kind.setting)]


def anchored_variables(config: RunConfig) -> dict[str, str]:
    """The clients' local stores as absolute paths, since an env may change the directory."""
    variables = {}
    if config.wandb and (folder := os.environ.get("WANDB_DIR")):
        variables["WANDB_DIR"] = os.path.abspath(folder)
    if config.mlflow and importlib.util.find_spec("mlflow"):  # building the agent asks for it
        import mlflow

        if local := _RELATIVE_STORE.fullmatch(uri := mlflow.get_tracking_uri()):
            uri = (local["scheme"] or "") + os.path.abspath(local["path"])
        variables["MLFLOW_TRACKING_URI"] = uri
    return variables


def variables_for_seeds(config: RunConfig) -> dict[str, str]:
    """MLflow's settings here. A worker sees no open record, and may be older than a variable."""
    if not config.mlflow:
        return {}
    import mlflow

    return {
        "MLFLOW_RUN_ID": Mlflow.launchers_record() or "",
        "MLFLOW_TRACKING_URI": mlflow.get_tracking_uri(),
    }


@contextlib.contextmanager
def with_variables(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables, and put the earlier ones back afterwards."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
