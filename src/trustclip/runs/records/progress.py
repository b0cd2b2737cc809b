"""Shows training as it goes: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import contextlib
import errno
import math
import sys
import time
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any, Self

from numba.core import event

from trustclip.errors import printable
from trustclip.formatting import format_number
from trustclip.ppo.metrics import Metrics

_COMPILING = "compiling kernels (first run only)"
_BAR_WIDTH = 12
_SECONDS_BETWEEN_BARS, _SECONDS_BETWEEN_LINES = 0.1, 10.0


class Progress(event.Listener):  # type: ignore[misc]
    """Prints a run's progress. Output that fails never raises."""

    def __init__(self, visible: bool) -> None:
        self._visible = visible
        self.reader_left = False
        """Nobody reads the output any more."""
        self._bar: Any = None
        self._total = 1
        self._shown_at, self._shown_tenth = -math.inf, 0
        self._said_compiling = False
        self.rates: Mapping[str, float] | None = None
        """A game's latest wins, draws and losses, which are shown instead of its return."""

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._visible = False
            # On Windows, a closed pipe is an invalid argument.
            self.reader_left = isinstance(error, BrokenPipeError) or error.errno == errno.EINVAL

    def say(self, line: str) -> None:
        if self._visible:
            with self._writing():
                print(_encodable(printable(line)), flush=True)

    @contextlib.contextmanager
    def following(self, total_steps: int) -> Iterator[Self]:
        """Shows a bar, where there can be one, while a run trains."""
        self._total = total_steps
        self._bar = _new_bar() if self._visible else None
        try:
            with event.install_listener("numba:compile", self):
                yield self
        finally:
            if self._bar and self._bar.live.is_started:
                with self._writing():
                    self._bar.stop()
            self._bar = None

    def on_start(self, _: Any) -> None:
        if not self._said_compiling:
            self._said_compiling = True
            self.say(_COMPILING)

    def on_end(self, _: Any) -> None:
        pass

    def show(self, metrics: Metrics) -> None:
        """Show an iteration's figures, at each tenth of the run and every so often between."""
        now, tenth = time.monotonic(), 10 * metrics.steps // self._total
        pause = _SECONDS_BETWEEN_BARS if self._bar else _SECONDS_BETWEEN_LINES
        if not self._visible or (tenth <= self._shown_tenth and now <= self._shown_at + pause):
            return
        self._shown_at, self._shown_tenth = now, tenth
        standing = f"  return {_number(metrics.mean_return)}"
        standing = standing if self.rates is None else describe_info(self.rates, "  ")
        figures = (
            f"{metrics.steps_per_second:,.0f} steps/s{standing}  "
            f"KL {metrics.approx_kl:.4f}  clip {metrics.clip_fraction:.2f}  "
            f"EV {_number(round(metrics.explained_variance, 2))}"
            f"{describe_info(metrics.info, '  ')}"
        )
        if self._bar:
            self._draw(metrics.steps, _encodable(figures))
        else:
            total = f"{self._total:,}"
            self.say(f"{metrics.steps:>{len(total)},}/{total}  {figures}")

    def _draw(self, steps: int, figures: str) -> None:
        with self._writing():
            self._bar.start()
            (task,) = self._bar.task_ids
            self._bar.update(
                task, completed=steps, total=self._total, description=figures, refresh=True
            )


def describe_info(means: Mapping[str, float], separator: str = ", ") -> str:
    return "".join(
        f"{separator}{printable(key)} {format_number(mean)}" for key, mean in means.items()
    )


def _new_bar() -> Any:
    """Rich's bar, which stays below whatever else is printed. None where it cannot be drawn."""
    # A host such as Isaac Sim installs a stream that has only `write` and `flush`.
    on_terminal = hasattr(sys.stdout, "isatty") and sys.stdout.isatty()
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel.")
    if not (on_terminal or (in_notebook and find_spec("ipywidgets"))):
        return None
    from rich import progress

    figures = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(_BAR_WIDTH), progress.TaskProgressColumn(), figures
    bar = progress.Progress(*columns, auto_refresh=False)
    bar.add_task("")
    return bar


def _encodable(text: str) -> str:
    """`text` with escapes for what the console's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _number(value: float) -> str:
    return "-" if math.isnan(value) else format_number(value)
