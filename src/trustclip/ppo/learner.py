"""What every learner does around its epochs. A learner holds the gradients and Adam's state."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends import RowOptions
from trustclip.backends.cpu.advantages import minibatch_sums, standardise_minibatches
from trustclip.backends.tensors import Array
from trustclip.errors import UsageError
from trustclip.ppo.order import Order
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Rollout
from trustclip.settings.config import PPOConfig, scheduled

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5
KL_MARGIN = 1.5
"""An update ends at this many times `target_kl`, as in Stable-Baselines3."""


class Rates(NamedTuple):
    """The scheduled settings of one iteration."""

    learning_rate: float
    clip_range: float
    ent_coef: float

    @classmethod
    def at(cls, config: PPOConfig, remaining: float) -> "Rates":
        return cls(*(scheduled(getattr(config, name), remaining) for name in cls._fields))

    def loss_options(self) -> RowOptions:
        if not 0 < self.clip_range < 1:
            raise UsageError(f"clip_range must be between 0 and 1, not {self.clip_range}")
        return RowOptions(1 - self.clip_range, 1 + self.clip_range, entropy_coef=self.ent_coef)


class Losses(NamedTuple):
    """One minibatch's figures."""

    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float


def diverged(cause: object) -> FloatingPointError:
    return FloatingPointError(f"training diverged; lower learning_rate or set normalize ({cause})")


class Learner(ABC):
    config: PPOConfig

    def update(self, rollout: Rollout, order: Order, rates: Rates, ranks: Ranks) -> Array:
        """Take a step for each minibatch of `order`. Gives a row of `Losses` for each.

        An update that is interrupted, or that diverges, leaves the weights and Adam as they were.
        """
        advantages = rollout.rows.advantages[order.rows]
        if self.config.normalize_advantage:
            standardise_advantages(advantages, order.bounds, ranks)
        before = self._snapshot()
        try:
            history = self._run_epochs(rollout, order, advantages, rates, ranks)
            if not math.isfinite(ranks.mean(float(history.sum()))):
                raise diverged("a loss is not finite")
            if not self._weights_are_finite():
                raise diverged("a gradient or a weight is not finite")
        except BaseException:
            self._restore(before)
            raise
        return history

    @abstractmethod
    def _run_epochs(
        self, rollout: Rollout, order: Order, advantages: Array, rates: Rates, ranks: Ranks
    ) -> Array:
        """`advantages` is in `order`."""

    @abstractmethod
    def _weights_are_finite(self) -> bool: ...

    @abstractmethod
    def _snapshot(self) -> Any: ...

    @abstractmethod
    def _restore(self, snapshot: Any) -> None: ...

    @abstractmethod
    def save_state(self) -> dict[str, Any]:
        """Adam's `steps`, and its `mean` and `square` by the names of the weights."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None: ...


def standardise_advantages(advantages: Array, bounds: Array, ranks: Ranks) -> None:
    """Each minibatch of each epoch, in place, with statistics over all the ranks."""
    sums = np.empty((len(bounds), bounds.shape[1] - 1, 3))
    minibatch_sums(advantages, bounds, sums)
    ranks.add_up(sums)
    standardise_minibatches(advantages, bounds, sums)
