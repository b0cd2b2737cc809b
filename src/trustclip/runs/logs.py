"""`metrics.csv`, and TensorBoard's copy of it."""

import contextlib
import math
import os
from pathlib import Path

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.errors import UsageError
from trustclip.ppo.metrics import Metrics

METRICS = "metrics.csv"
COLUMNS = (*Metrics._fields, "eval_return")


class MetricsLog(contextlib.ExitStack):
    """Appends a row for each iteration. Opening it drops what came after `iteration`."""

    def __init__(self, folder: Path, iteration: int, tensorboard: bool) -> None:
        super().__init__()
        self._file = self.enter_context((folder / METRICS).open("a+b"))
        self._file.seek(0)
        kept = 0
        for line in self._file:
            first = line.partition(b",")[0]
            if not line.endswith(b"\n") or (first.isdigit() and int(first) > iteration):
                break
            kept += len(line)
        self._file.truncate(kept)
        if not kept:
            self._write(COLUMNS)
        self._board = None
        if tensorboard:
            from tensorboard.summary import Writer

            self._board = self.enter_context(
                contextlib.closing(Writer(str(folder / "tensorboard")))
            )

    def _write(self, cells: tuple[str, ...] | list[str]) -> None:
        self._file.write(f"{','.join(cells)}\n".encode())
        self._file.flush()

    def append(self, metrics: Metrics, eval_return: float) -> None:
        values = (*metrics, eval_return)
        self._write(
            [str(x) if type(x) is int else "" if math.isnan(x) else f"{x:.7g}" for x in values]
        )
        if self._board:
            for name, value in zip(COLUMNS, values, strict=True):
                if not math.isnan(value):
                    self._board.add_scalar(name, value, metrics.steps)

    def sync(self) -> None:
        os.fsync(self._file.fileno())


def read_metrics(folder: Path) -> dict[str, Array]:
    """Each column, with NaN for empty cells. A row that is still being written is left out."""
    path = folder / METRICS
    header, *lines = path.read_text(encoding="utf-8-sig").split("\n")
    names = header.split(",")
    try:
        if missing := [name for name in COLUMNS if name not in names]:
            raise ValueError(f"it has no column {missing[0]}")
        rows = [[float(cell or "nan") for cell in line.split(",")] for line in lines[:-1] if line]
        return dict(zip(names, np.reshape(rows, (len(rows), len(names))).T, strict=True))
    except ValueError as error:
        raise UsageError(f"{path} is not as trustclip wrote it: {error}") from error
