"""Looks for the best constant action, by a compass search from coarse steps to fine ones."""

from collections.abc import Iterator

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.diagnosis.actors import ranges
from trustclip.envs.spaces.actions import ActionCodec

_FEW_CHOICES = 20  # all of these are tried. More are searched as if they were in order
_ROUNDS = 9  # the last steps are 1/256 of a range


class ConstantSearch:
    """Put the score of each of `candidates` into `scores`, and stop at any time.

    It starts as near to 0 as it may, and leaves an action only for one that is better.
    """

    def __init__(self, codec: ActionCodec) -> None:
        self._is_real = codec.is_real
        self._low, self._high = ranges(codec)
        self.scores: dict[tuple[float, ...], float] = {}

    @property
    def best(self) -> Array:
        return np.array(max(self.scores, key=self.scores.__getitem__))

    @property
    def best_is_idle(self) -> bool:
        """Whether the best action does nothing: it is 0, or another one has the very same score."""
        scores = [*self.scores.values()]
        return scores.count(max(scores)) > 1 or bool(self._is_real.all() and not self.best.any())

    def candidates(self) -> Iterator[tuple[float, ...]]:
        return (each for each in self._visits() if each not in self.scores)

    def _visits(self) -> Iterator[tuple[float, ...]]:
        yield tuple(np.clip(0, self._low, self._high).tolist())
        widths = self._high - self._low
        steps = np.where(np.isfinite(widths), widths, np.maximum(abs(self.best), 1))
        for _ in range(_ROUNDS):
            for column, width in enumerate(widths):
                start = self.best
                yield from self._along(column, steps[column])
                # With no bound to give the scale, stride on for as long as that pays.
                while np.isinf(width) and (self.best != start).any():
                    start = self.best
                    steps[column] *= 2
                    yield from self._along(column, steps[column])
                steps[column] /= 2

    def _along(self, column: int, step: float) -> Iterator[tuple[float, ...]]:
        """The neighbours of the best action that differ from it in this column."""
        action, low, high = self.best, self._low[column], self._high[column]
        values = np.clip(action[column] + np.array([step, -step]), low, high)
        if not self._is_real[column]:
            values = np.arange(high + 1) if high < _FEW_CHOICES else values.round()
        for value in values:
            action[column] = value
            yield tuple(action.tolist())
