"""Copies a run's config and log to Weights & Biases or MLflow."""

import contextlib
import json
import math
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
from trustclip.ppo.callbacks.base import Callback
from trustclip.ppo.callbacks.controls import Controls
from trustclip.ppo.metrics import columns_of
from trustclip.runs.folder import SEEDS
from trustclip.runs.logs import METRICS, evaluation_columns
from trustclip.settings.config import RunConfig
from trustclip.settings.yaml_files import dump, read_mapping

_RECORDS = "trackers.yml"
_SECONDS_BETWEEN_BATCHES = 5.0  # an iteration may take less time than a request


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
            record_id, self._is_open = self._open(known["id"] if carries_on else None), True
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

    def _open(self, record_id: str | None) -> str:
        import wandb

        record_id = record_id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=self._project,
            id=record_id,
            resume="allow",
            name=self._name,
            group=self._group,
            dir=self._folder,
            reinit="create_new",  # the user may have a run of their own
        )
        self._run.config.update(self._config, allow_val_change=True)
        # Its own step may never go back, as ours does when a run resumes from an older checkpoint.
        self._run.define_metric("*", step_metric="steps")
        return record_id

    def _send(self, row: dict[str, float], steps: int) -> None:
        self._run.log(row | {"steps": steps})

    def _close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Mlflow(Tracker):
    setting = "mlflow"

    def _open(self, record_id: str | None) -> str:
        # The first client sets up a local store, and two seeds at once would spoil it.
        shared = self._folder.parent if self._group else self._folder
        with filelock.FileLock(shared / ".mlflow.lock"):
            return self._open_alone(record_id)

    def _open_alone(self, record_id: str | None) -> str:
        import mlflow

        self._entities, self._client = mlflow.entities, (client := mlflow.MlflowClient())
        self._waiting, self._sent_at = list[Any](), -math.inf
        if record_id is None:
            if client.get_experiment_by_name(self._project) is None:
                with contextlib.suppress(mlflow.MlflowException):  # another run may be faster
                    client.create_experiment(self._project)
            experiment = client.get_experiment_by_name(self._project).experiment_id
            record_id = str(client.create_run(experiment, run_name=self._name).info.run_id)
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
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:6000]  # MLflow's limit


def _mlflow_name(name: str) -> str:
    """MLflow takes only names that are safe as paths."""
    parts = re.sub(r"[^\w/. -]", "_", name).split("/")
    return "/".join(re.sub(r"^\.+|[. ]$|^$", "_", part) for part in parts)


def trackers_of(folder: Path, config: RunConfig) -> list[Tracker]:
    return [kind(folder, config) for kind in (Wandb, Mlflow) if getattr(config, kind.setting)]
