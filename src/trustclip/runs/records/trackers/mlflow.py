"""The tracker for MLflow."""

import contextlib
import json
import math
import os
import re
import time
from typing import Any

import filelock

from trustclip.runs.records.trackers.base import Tracker

_SECONDS_BETWEEN_BATCHES = 5.0  # an iteration may take less time than a request


class Mlflow(Tracker):
    """Copies a run to a run of MLflow, in batches."""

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

        self._entities = mlflow.entities
        self._client = client = mlflow.MlflowClient()
        self._waiting: list[Any] = []
        self._sent_at = -math.inf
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
