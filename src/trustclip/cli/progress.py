"""Shows training as it goes: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import math
import sys
import time
from typing import Any, Self

from numba.core import event

from trustclip.ppo.metrics import Metrics

_COMPILING = "compiling kernels (first run only)"


class _OnCompile(event.Listener):  # type: ignore[misc]
    def __init__(self, progress: "Progress") -> None:
        self.progress = progress

    def on_start(self, _: Any) -> None:
        self.progress.show_compiling()

    def on_end(self, _: Any) -> None:
        pass


class Progress(contextlib.ExitStack):
    def __init__(self, total_steps: int) -> None:
        super().__init__()
        self._total, self._said_compiling = total_steps, False
        self._bar: Any = None
        self._shown_at, self._shown_tenth = -math.inf, 0

    def __enter__(self) -> Self:
        self.enter_context(event.install_listener("numba:compile", _OnCompile(self)))
        if sys.stdout.isatty():
            from rich import progress

            columns = progress.BarColumn(12), progress.TaskProgressColumn(), "{task.description}"
            self._bar = self.enter_context(progress.Progress(*columns, auto_refresh=False))
            self._task = self._bar.add_task("starting", total=self._total)
        return self

    def show_compiling(self) -> None:
        if self._bar:
            self._bar.update(self._task, description=_COMPILING, refresh=True)
        elif not self._said_compiling:
            print(_COMPILING, flush=True)
        self._said_compiling = True

    def show(self, metrics: Metrics, eval_return: float) -> None:
        now, tenth = time.monotonic(), 10 * metrics.steps // self._total
        if tenth > self._shown_tenth or now > self._shown_at + (0.1 if self._bar else 10):
            self._shown_at, self._shown_tenth = now, tenth
            figures = (
                f"{metrics.steps_per_second:,.0f} steps/s  "
                f"return {_number(metrics.mean_return, '.1f')}  "
                f"KL {metrics.approx_kl:.4f}  clip {metrics.clip_fraction:.2f}  "
                f"EV {_number(metrics.explained_variance, '.2f')}"
            )
            if self._bar:
                self._bar.update(
                    self._task, completed=metrics.steps, description=figures, refresh=True
                )
            else:
                print(
                    f"{metrics.steps:>{len(f'{self._total:,}')},}/{self._total:,}  {figures}",
                    flush=True,
                )
        if not math.isnan(eval_return) and metrics.steps < self._total:
            print(f"evaluation at {metrics.steps:,} steps: {eval_return:.2f}", flush=True)


def _number(value: float, form: str) -> str:
    return "-" if math.isnan(value) else format(value, form)
