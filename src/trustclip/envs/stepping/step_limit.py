"""How long an episode is waited for, outside training."""

from dataclasses import dataclass
from typing import Self

_CUT_AT, _WAIT = 10_000, 100_000
_LONGEST_TIME_LIMIT = 1_000_000  # a longer one is an env's way of having none
_TIMES_THE_USUAL = 4


@dataclass
class StepLimit:
    """An episode that ends within `wait` steps counts whole. Any other is cut at `cut_at`.

    Only waiting tells a long episode from an endless one. So that an endless env stays cheap to
    score, the waiting stops if it has been in vain before it has ever paid.
    """

    cut_at: int
    wait: int
    waiting_has_paid: bool = False

    @classmethod
    def usual(cls, time_limit: int, training_length: int) -> Self:
        """From the env's declared limit and the mean length of training's episodes, or zeros."""
        cut_at = max(_CUT_AT, time_limit if time_limit <= _LONGEST_TIME_LIMIT else 0)
        return cls(cut_at, max(cut_at, _WAIT, _TIMES_THE_USUAL * training_length))

    def record(self, longest_whole: int, any_cut: bool) -> None:
        """Call this after each round of episodes."""
        self.waiting_has_paid |= longest_whole > self.cut_at
        if any_cut and not self.waiting_has_paid:
            self.wait = self.cut_at
