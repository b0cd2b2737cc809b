"""The settings that may change from one iteration to the next."""

import warnings
from typing import NamedTuple

from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig
from trustclip.settings.kinds import scheduled, whole


class Rates(NamedTuple):
    learning_rate: float
    clip_range: float
    ent_coef: float

    @classmethod
    def at(cls, config: PPOConfig, remaining: float) -> "Rates":
        return cls(*(scheduled(getattr(config, name), remaining) for name in cls._fields))


class Schedule:
    def __init__(self, config: PPOConfig) -> None:
        self.config, self._has_warned = config, False
        self.total_steps = 0
        """The steps that the schedules span."""
        self.adapted: tuple[float, float] | None = None
        """With `desired_kl`, the learning rate that was set, and the one that it has become."""

    def rates_at(self, steps: int) -> Rates:
        rates = Rates.at(self.config, 1 - min(steps, self.total_steps - 1) / self.total_steps)
        if not self.config.desired_kl:
            return rates
        # A user who sets another rate, as after a divergence, gets that one.
        start = scheduled(self.config.learning_rate, 1.0)
        started_from, rate = self.adapted or (start, start)
        return rates._replace(learning_rate=rate if started_from == start else start)

    def keep(self, learning_rate: float) -> None:
        """The rate at the end of an update."""
        if self.config.desired_kl:
            self.adapted = scheduled(self.config.learning_rate, 1.0), learning_rate

    def plan(self, steps_so_far: int, more_steps: int | None, total_steps: int | None) -> int:
        """Set the span from `learn`'s arguments, and give the step count to train to."""
        if total_steps is not None:
            self.total_steps = whole("total_steps", total_steps, lowest=1)
        elif more_steps is None and not self.total_steps:
            raise UsageError("there is no run to finish: pass the number of steps")
        goal = self.total_steps if more_steps is None else steps_so_far + whole("steps", more_steps)
        if goal > self.total_steps and total_steps is None:
            self.total_steps = goal
            if 0 < steps_so_far < goal:
                self._warn("jumps back up when learn adds steps: pass total_steps=")
        elif goal > max(self.total_steps, steps_so_far):
            self._warn(f"stays at its end after total_steps, {self.total_steps:,}")
        return goal

    def _warn(self, problem: str) -> None:
        moving = [
            name for name in Rates._fields if not isinstance(getattr(self.config, name), float)
        ]
        if moving and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"the schedule of {moving[0]} {problem}", stacklevel=4)
