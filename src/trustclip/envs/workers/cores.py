"""Gives workers cores of their own, for as long as no other program wants them.

On a quiet machine it pays to pin each worker, and to keep it awake between steps. On a busy one,
a pinned worker waits while another core is free, and one that stays awake loses its turn.
"""

import contextlib
import os
import sys
import time
from collections.abc import Sequence

import psutil

_SECONDS_BETWEEN_LOOKS = 0.25


def usable_cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(psutil.cpu_count() or 1))


def shares_of_cores(n_workers: int) -> list[list[int]]:
    """Left to itself, Linux often wakes two workers on one core while another core sleeps."""
    cores = usable_cores() if sys.platform == "linux" else []
    return [
        cores[index::n_workers] if n_workers <= len(cores) else [] for index in range(n_workers)
    ]


class Crowding:
    """Follows how much of our cores' time goes to other programs."""

    def __init__(self, workers: Sequence[int]) -> None:
        """`workers` are process ids. They start out pinned."""
        self._cores, self._workers = usable_cores(), workers
        self._shares = shares_of_cores(len(workers))
        self._looked_at, self._others = time.perf_counter(), self._seconds_of_others()
        self._is_crowded = False

    def is_crowded(self) -> bool:
        """Call this at each step. It pins or frees the workers when the answer changes."""
        if (now := time.perf_counter()) - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            others = self._seconds_of_others()
            spare = len(self._cores) - (others - self._others) / (now - self._looked_at)
            self._looked_at, self._others = now, others
            needed = min(len(self._workers), len(self._cores))
            if (spare < needed - 0.5) != self._is_crowded:
                self._is_crowded = not self._is_crowded
                self._place_workers()
        return self._is_crowded

    def _seconds_of_others(self) -> float:
        times = psutil.cpu_times(percpu=True)
        # A container may list fewer cores than it numbers.
        ours = [times[core] for core in self._cores if core < len(times)]
        busy: float = sum(each.user + each.system + getattr(each, "nice", 0) for each in ours)
        for pid in os.getpid(), *self._workers:
            with contextlib.suppress(psutil.Error):  # the next step tells of a worker that died
                busy -= sum(psutil.Process(pid).cpu_times()[:2])
        return busy

    def _place_workers(self) -> None:
        for pid, share in zip(self._workers, self._shares, strict=True):
            if share:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(pid, self._cores if self._is_crowded else share)
