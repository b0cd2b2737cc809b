"""Named numbers for the log. A driver, a learner and the trainer each have a set to add to."""

import math
import time
from collections.abc import Callable, Iterable

from trustclip.errors import printable


class Stopwatch:
    """Adds up the time that a function takes."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self.seconds = 0.0

    def run(self) -> None:
        started = time.perf_counter()
        self._function()
        self.seconds += time.perf_counter() - started


class Numbers:
    """What has been added in this iteration. A name becomes a column when it first appears."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._weights: dict[str, float] = {}
        """Only for the names that are averaged."""

    def __len__(self) -> int:
        return len(self._sums)

    def average(self, name: str, value: float, weight: float = 1.0) -> None:
        """The log gets the weighted mean, over the iteration and the ranks. NaN is left out."""
        if weight and not math.isnan(value):
            self.count(name, value * weight)
            self._weights[name] = self._weights.get(name, 0.0) + weight

    def count(self, name: str, amount: float = 1) -> None:
        """The log gets the sum, over the iteration and the ranks."""
        self._sums[name] = self._sums.get(name, 0) + amount

    def clear(self) -> None:
        self._sums.clear()
        self._weights.clear()

    @classmethod
    def pooled(cls, parts: Iterable["Numbers"]) -> "Numbers":
        pool = cls()
        for part in parts:
            for name, amount in part._sums.items():
                pool.count(name, amount)
            for name, weight in part._weights.items():
                pool._weights[name] = pool._weights.get(name, 0.0) + weight
        return pool

    def results(self) -> dict[str, float]:
        return {
            printable(name): total / self._weights[name] if name in self._weights else total
            for name, total in self._sums.items()
        }
