"""Copies a run's config and log to Weights & Biases or MLflow.

A record holds one run. A launcher's record is the one that the client has open, or that its
variable names. The first single run of a process takes it, and any other gets a record of its own.
"""

import contextlib
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from trustclip.checkpoints.files import write_atomically
from trustclip.errors import printable
from trustclip.loop.callbacks.base import Callback
from trustclip.loop.callbacks.controls import Controls
from trustclip.ppo.metrics import columns_of
from trustclip.runs.records.folder import SEEDS
from trustclip.runs.records.logs import METRICS, evaluation_columns
from trustclip.settings.run_config import RunConfig
from trustclip.settings.yaml_files import dump, read_mapping

_RECORDS = "trackers.yml"
_taken_records: set[tuple[str, str]] = set()  # (tracker, id), by this process's runs


class Tracker(Callback, ABC):
    """Copies the log to a service, inside a `with`. It warns and stops at its first failure."""

    setting: str
    """The setting that names its project. Its package and its extra have the same name."""

    def __init__(self, folder: Path, config: RunConfig) -> None:
        self._folder = folder
        self._config = config.stored()
        self._project = self._config[self.setting]
        self._is_open = self._has_failed = False
        self._sent: dict[str, float] = {}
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
        with self._warning_on_failure():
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
        self._send_changes(training)

    def on_end(self, training: Controls) -> None:
        if self._sent:
            self._send_changes(training)  # what other callbacks have logged at the end

    def _send_changes(self, training: Controls) -> None:
        if self._has_failed or (metrics := training.metrics) is None:
            return
        row = columns_of(metrics)
        row |= evaluation_columns(training.evaluation) if training.evaluation else {}
        changes = {
            name: value
            for name, value in row.items()
            if not math.isnan(value) and value != self._sent.get(name)
        }
        self._sent |= changes
        with self._warning_on_failure():
            if changes:
                self._send(changes, metrics.steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._is_open:
            with self._warning_on_failure():
                self._close(failed=kind is not None)

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                cause = f"{type(error).__name__}: {error!s:.300}"
                message = f"{self.setting} failed, and gets no more of this run's log ({cause})"
                warnings.warn(f"{message}; {METRICS} has all of it", stacklevel=1)
