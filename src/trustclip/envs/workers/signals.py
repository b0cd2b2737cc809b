"""Keeps the signals that stop a run away from its workers, from the moment that they start.

A terminal or a scheduler signals the whole group, and workers must outlive the save.
"""

import contextlib
import multiprocessing.resource_tracker
import signal
import sys
from collections.abc import Iterator
from typing import Any

STOP_SIGNALS: list[signal.Signals] = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    if hasattr(signal, name)
]


class _Ignore:
    """Unpickling this ignores a signal, and imports nothing of ours."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.signal, (self._number, signal.SIG_IGN)


class WorkerName(str):
    """A name that makes its process ignore the signals.

    Unless it is a fork, a worker imports for a second before `serve` runs. Its name is all that it
    unpickles before that.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return str(self).format, tuple(map(_Ignore, STOP_SIGNALS))  # `format` drops the arguments


@contextlib.contextmanager
def blocked_for_new_workers() -> Iterator[None]:
    """Covers the start of a spawned interpreter, before it reads its name. Windows has no way to.

    A fork server is left out, since the user's other processes would inherit the mask from it.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and multiprocessing.get_start_method() == "spawn":
            multiprocessing.resource_tracker.ensure_running()  # its start would clear the mask
            before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def leave_signals_to_parent() -> None:
    """Call this first in a worker."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Not SIG_IGN, which a simulator that the env starts would inherit and then never terminate.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
