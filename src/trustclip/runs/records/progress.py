"""Shows training as it goes: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

from numba.core import event

from trustclip.errors import printable
from trustclip.ppo.metrics import Metrics
from trustclip.runs.records.console import encodable

_COMPILING = "compiling kernels (first run only)"
_BAR_WIDTH = 12


class Progress(event.Listener):  # type: ignore[misc]
    """Output that fails never raises: `reader_left` says that nobody reads it any more."""

    def __init__(self, visible: bool) -> None:
        self._visible, self.reader_left = visible, False
        self._display: _Lines = _Lines()
        self._total, self._shown_at, self._shown_tenth = 1, -math.inf, 0
        self._said_compiling = False
        self.rates: Mapping[str, float] | None = None
        """A game's latest wins, draws and losses, which are shown instead of its return."""

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._visible, self.reader_left = False, isinstance(error, BrokenPipeError)

    def say(self, line: str) -> None:
        if self._visible:
            with self._writing():
                self._display.say(encodable(printable(line)))

    @contextlib.contextmanager
    def following(self, total_steps: int) -> Iterator[Self]:
        """Shows a bar, where there can be one, while a run trains."""
        self._total = total_steps
        if self._visible and _in_notebook():
            self._display = _NotebookBar()
        elif self._visible and _on_terminal():
            self._display = _TerminalBar()
        try:
            with event.install_listener("numba:compile", self):
                yield self
        finally:
            with self._writing():
                self._display.close()
            self._display = _Lines()

    def on_start(self, _: Any) -> None:
        if not self._said_compiling:
            self._said_compiling = True
            self.say(_COMPILING)

    def on_end(self, _: Any) -> None:
        pass

    def show(self, metrics: Metrics) -> None:
        now, tenth = time.monotonic(), 10 * metrics.steps // self._total
        if self._visible and (
            tenth > self._shown_tenth or now > self._shown_at + self._display.seconds_between
        ):
            self._shown_at, self._shown_tenth = now, tenth
            standing = f"  return {_number(metrics.mean_return, '.1f')}"
            standing = standing if self.rates is None else describe_info(self.rates, "  ")
            figures = (
                f"{metrics.steps_per_second:,.0f} steps/s{standing}  "
                f"KL {metrics.approx_kl:.4f}  clip {metrics.clip_fraction:.2f}  "
                f"EV {_number(metrics.explained_variance, '.2f')}"
                f"{describe_info(metrics.info, '  ')}"
            )
            with self._writing():
                self._display.show(metrics.steps, self._total, encodable(figures))


def describe_info(means: Mapping[str, float], separator: str = ", ") -> str:
    return "".join(f"{separator}{printable(key)} {mean:.3g}" for key, mean in means.items())


class _Lines:
    seconds_between = 10.0

    def show(self, steps: int, total: int, figures: str) -> None:
        self.say(f"{steps:>{len(f'{total:,}')},}/{total:,}  {figures}")

    def say(self, line: str) -> None:
        print(line, flush=True)

    def close(self) -> None:
        pass


class _TerminalBar(_Lines):
    """Rich keeps the bar below whatever else is printed."""

    seconds_between = 0.1

    def __init__(self) -> None:
        from rich import progress

        figures = progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(
            progress.BarColumn(_BAR_WIDTH), progress.TaskProgressColumn(), figures,
            auto_refresh=False,
        )  # fmt: skip
        self._task = self._bar.add_task("starting")

    def show(self, steps: int, total: int, figures: str) -> None:
        self._bar.start()
        self._bar.update(
            self._task, completed=steps, total=total, description=figures, refresh=True
        )

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


class _NotebookBar(_Lines):
    """One line that is drawn over: Rich's own would need ipywidgets."""

    seconds_between = 0.25
    _width = 0

    def show(self, steps: int, total: int, figures: str) -> None:
        share = min(1.0, steps / total)
        line = f"{'━' * round(share * _BAR_WIDTH):─<{_BAR_WIDTH}} {share:4.0%} {figures}"
        print(f"\r{line:{self._width}}", end="", flush=True)
        self._width = len(line)

    def say(self, line: str) -> None:
        print(f"\r{line:{self._width}}", flush=True)
        self._width = 0

    def close(self) -> None:
        if self._width:
            print(flush=True)


def _on_terminal() -> bool:
    """A host such as Isaac Sim installs a stream that has only `write` and `flush`."""
    return hasattr(sys.stdout, "isatty") and sys.stdout.isatty()


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel.")


def _number(value: float, form: str) -> str:
    return "-" if math.isnan(value) else format(value, form)
