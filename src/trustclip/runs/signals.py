"""Turns the signals that end a process into a request to stop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from trustclip.envs.workers.signals import STOP_SIGNALS

# Launchers pass on the terminal's signal, so one key press can arrive twice.
_ECHO_SECONDS = 0.25
_HANG_UP = getattr(signal, "SIGHUP", None)


class StopSignals(contextlib.ExitStack):
    """Notes any of `STOP_SIGNALS`. A second one, unless it is SIGHUP, raises KeyboardInterrupt."""

    def __init__(self, on_signal: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._on_signal = on_signal
        self._first_at = math.inf
        self._patient = True

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number == _HANG_UP and signal.getsignal(number) is signal.SIG_IGN:
                    continue  # as nohup leaves it
                before = signal.signal(number, self._handle)
                self.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        return self

    @property
    def received(self) -> bool:
        return self._first_at < math.inf

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that can be done again: even the first signal interrupts it."""
        self._patient = False
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self._patient = True

    def _handle(self, number: int, _: Any) -> None:
        now = time.monotonic()
        insists = number != _HANG_UP and now > self._first_at + _ECHO_SECONDS
        self._first_at = min(self._first_at, now)
        self._on_signal()
        if insists or not self._patient:
            self._patient = True
            raise KeyboardInterrupt
