"""`metrics.csv`, and TensorBoard's copy of it."""

import contextlib
import csv
import io
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import TypeVar

import numpy as np

from trustclip.agent.evaluation import Evaluation
from trustclip.backends.tensors import Array
from trustclip.checkpoints.files import newest
from trustclip.envs.stepping.episodes import return_key
from trustclip.errors import UsageError
from trustclip.ppo.metrics import COLUMNS, EVAL_INFO, INFO, TIMES, Metrics, columns_of, group_column
from trustclip.runs.records.held_files import write_even_if_held

METRICS = "metrics.csv"
EVAL_CUT, EVAL_BAD = "eval_cut_episodes", "eval_bad_episodes"
_MOST_LOGGED_NAMES = 1000
# A spreadsheet takes a cell that starts with this for text, and never for a formula.
_TEXT_MARK = "'"
_Row = TypeVar("_Row", bound=Sized)


class MetricsLog(contextlib.ExitStack):
    """Appends a row for each iteration. Opening it drops what came after `iteration`."""

    def __init__(
        self,
        folder: Path,
        iteration: int,
        info_keys: Sequence[str],
        tensorboard: bool,
        rates: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._path = path = folder / METRICS
        names, rows = _read_rows(path, list) if path.exists() else ([], [])
        wanted = [*COLUMNS, *TIMES]
        wanted += [prefix + key for key in info_keys for prefix in (INFO, EVAL_INFO)]
        wanted += [EVAL_INFO + name for name in rates]
        rows = [row for row in rows if not (row[0].isdigit() and int(row[0]) > iteration)]
        self._open_file = self.enter_context(contextlib.ExitStack())
        self._row: list[str]
        self._rewrite([*names, *wanted], rows)
        if not (rows and rows[-1][0] == str(iteration)):
            self._row = []
        self._board = None
        if tensorboard:
            from tensorboard.summary import Writer

            if os.fsencode(folder).decode(errors="replace") != str(folder):
                raise UsageError(f"TensorBoard needs a folder whose name is UTF-8, not {folder}")
            self._board = self.enter_context(
                contextlib.closing(Writer(str(folder / "tensorboard")))
            )

    def _rewrite(self, names: Sequence[str], rows: list[list[str]]) -> None:
        """Write the whole file anew. Columns that the rows lack come last, and are empty."""
        columns = list(dict.fromkeys(names))
        rows = [row + [""] * (len(columns) - len(row)) for row in rows]
        self._open_file.close()  # Windows cannot replace an open file
        try:
            write_even_if_held(self._path, _lines([[*map(_as_text, columns)], *rows]))
        finally:
            self._file = self._open_file.enter_context(newest(self._path).open("r+b", buffering=0))
            end = self._file.seek(0, os.SEEK_END)
        self._columns, self._row = columns, rows[-1] if rows else []
        self._row_start = end - len(_lines([self._row]))

    def _make_room(self, values: Mapping[str, float]) -> None:
        if not (new := values.keys() - self._columns):
            return
        columns = [*self._columns, *(name for name in values if name in new)]
        if sum(map(is_logged, columns)) > _MOST_LOGGED_NAMES:
            raise UsageError(
                f"{columns[-1]!r} would take the log past {_MOST_LOGGED_NAMES:,} names: each is "
                "a column, so use the same ones in every iteration"
            )
        self._rewrite(columns, _read_rows(self._path, list)[1])

    def append(self, metrics: Metrics) -> None:
        self._make_room(values := columns_of(metrics))
        self._row, self._row_start = [""] * len(self._columns), self._file.tell()
        self._fill(values, metrics.steps)

    def add(self, values: Mapping[str, float], steps: int) -> None:
        """Complete the latest row, which is written before an evaluation or a callback can fail."""
        if self._row and values:
            self._make_room(values)
            self._file.seek(self._row_start)
            self._fill(values, steps)
            self._file.truncate()

    def _fill(self, values: Mapping[str, float], steps: int) -> None:
        known = {name: value for name, value in values.items() if not math.isnan(value)}
        self._row = [
            _cell(known[name]) if name in known else cell
            for name, cell in zip(self._columns, self._row, strict=True)
        ]
        line = f"{','.join(self._row)}\n".encode()
        while line:  # a full disk takes a part, and refuses the rest
            line = line[self._file.write(line) :]
        if self._board:
            for name, value in known.items():
                self._board.add_scalar(name, value, steps)

    def sync(self) -> None:
        os.fsync(self._file.fileno())


def evaluation_columns(evaluation: Evaluation) -> dict[str, float]:
    seats = {return_key(name): each.mean_return for name, each in evaluation.seats.items()}
    means = evaluation.rates | evaluation.mean_info | seats
    columns = {"eval_return": evaluation.mean_return}
    columns |= {EVAL_INFO + key: means[key] for key in means}
    if len(evaluation.groups) > 1:
        columns |= {group_column(name, "eval_return"): x for name, x in evaluation.groups.items()}
    counts = {EVAL_CUT: evaluation.cut_episodes, EVAL_BAD: evaluation.bad_episodes}
    return columns | {name: count for name, count in counts.items() if count}


def _cell(value: float) -> str:
    return str(value) if type(value) is int else f"{value:.7g}"


def _as_text(name: str) -> str:
    return name if name[:1].isalnum() else _TEXT_MARK + name


def is_logged(column: str) -> bool:
    """Whether it comes from `Metrics.logged`."""
    return column not in (*COLUMNS, *TIMES) and not column.startswith((INFO, EVAL_INFO))


def _lines(rows: Iterable[Sequence[str]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _read_rows(path: Path, parse: Callable[[list[str]], _Row]) -> tuple[list[str], list[_Row]]:
    """The header and the rows. A row that is still being written is left out."""
    try:
        lines = newest(path).read_text(encoding="utf-8-sig").split("\n")[:-1]
        cells = filter(None, csv.reader(lines))
        names = next(cells, list(COLUMNS))
        if missing := [name for name in COLUMNS if name not in names]:
            raise ValueError(f"it has no column {missing[0]}")
        # One row at a time: as strings, a long run's cells outweigh the training itself.
        rows = [parse(row) for row in cells]
        if any(len(row) != len(names) for row in rows):
            raise ValueError("a row is not as long as the header")
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path} is not as trustclip wrote it: {error}") from error
    return [name.removeprefix(_TEXT_MARK) for name in names], rows


def _numbers(cells: list[str]) -> Array:
    return np.array([float(cell or "nan") for cell in cells])


def has_rows(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), newest(folder / METRICS).open("rb") as file:
        return bool(file.readline() and file.readline())
    return False


def read_metrics(folder: Path) -> dict[str, Array]:
    """Each column, with NaN for empty cells."""
    names, rows = _read_rows(folder / METRICS, _numbers)
    return dict(zip(names, np.reshape(rows, (len(rows), len(names))).T, strict=True))
