"""What an update minimises, and what both engines do around their epochs.

    loss = clipped surrogate - ent_coef * entropy + vf_coef * (value - return)**2

An engine's learner holds the gradients and Adam's state, and goes through the minibatches.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

from trustclip.backends import RowOptions
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.numbers import Numbers
from trustclip.errors import UsageError, diverged
from trustclip.policies.base import Policy
from trustclip.ppo.advantages import standardise_advantages
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order, Rollout
from trustclip.settings.config import PPOConfig
from trustclip.settings.kinds import scheduled

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5
_KL_MARGIN = 1.5  # as in Stable-Baselines3


class Rates(NamedTuple):
    """The values of the scheduled settings in one update."""

    learning_rate: float
    clip_range: float
    ent_coef: float

    @classmethod
    def at(cls, config: PPOConfig, remaining: float) -> "Rates":
        return cls(*(scheduled(getattr(config, name), remaining) for name in cls._fields))


class Objective(NamedTuple):
    """A bound that is turned off is infinite."""

    clip: RowOptions
    """The ratio's bounds, and the weight of the entropy."""
    vf_coef: float
    clip_range_vf: float
    """A value counts as if it were at most this far from the old one."""
    most_kl: float
    """The update ends at the first minibatch whose KL is above this."""
    desired_kl: float
    """The KL that the learning rate adapts to keep. With 0, the rate stays."""
    imitates: bool = False
    """Each action's old log-probability is taken to be its present one, so every ratio is 1.

    With advantages of 1, the surrogate's gradient is then that of the negative log-likelihood.
    """

    @classmethod
    def of(cls, config: PPOConfig, rates: Rates) -> "Objective":
        if not 0 < rates.clip_range < 1:
            raise UsageError(f"clip_range must be between 0 and 1, not {rates.clip_range}")
        clip = RowOptions(
            clip_low=1 - rates.clip_range,
            clip_high=1 + (config.clip_range_high or rates.clip_range),
            dual_clip=config.dual_clip or math.inf,
            entropy_coef=rates.ent_coef,
        )
        most_kl = _KL_MARGIN * (config.target_kl or math.inf)
        clip_range_vf = config.clip_range_vf or math.inf
        return cls(clip, config.vf_coef, clip_range_vf, most_kl, config.desired_kl or 0.0)


class Losses(NamedTuple):
    """One minibatch's figures, before any is weighted."""

    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float


class Learner(ABC):
    """Updates one policy."""

    policy: Policy
    learning_rate: float
    """With `desired_kl`, an update changes it."""
    objective: Objective
    imitates = False
    """See `Objective`."""
    holds_actor = False
    """Only the critic's own weights move. Adam still follows the actor's gradients, or its first
    steps after the hold would be several times too long."""

    @property
    def config(self) -> PPOConfig:
        return self.policy.config

    @cached_property
    def numbers(self) -> Numbers:
        """For the log."""
        return Numbers()

    def update(self, rollout: Rollout, order: Order, rates: Rates, ranks: Ranks) -> Array:
        """Take a step for each minibatch of `order`. Gives a row of `Losses` for each."""
        self.learning_rate = rates.learning_rate
        self.objective = Objective.of(self.config, rates)._replace(imitates=self.imitates)
        if self.holds_actor or self.imitates:  # the KL is then no guide to the rate
            self.objective = self.objective._replace(desired_kl=0.0)
        advantages = rollout.rows.advantages.take(order.rows)
        if self.config.normalize_advantage is True and not self.imitates:
            standardise_advantages(advantages, order.bounds, ranks)
        history = self._run_epochs(rollout, order, advantages, ranks)
        if not math.isfinite(ranks.mean(float(history.sum()))):
            raise diverged("a loss is not finite")
        if not self._weights_are_finite():
            raise diverged("a gradient or a weight is not finite")
        self.policy.keep_symmetry()
        return history

    @abstractmethod
    def _run_epochs(self, rollout: Rollout, order: Order, advantages: Array, ranks: Ranks) -> Array:
        """`advantages` is laid out like `order.rows`."""

    @abstractmethod
    def _weights_are_finite(self) -> bool: ...

    @abstractmethod
    def snapshot(self) -> Any:
        """A copy of the weights and of Adam's state, for `restore`."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None: ...

    @abstractmethod
    def save_state(self) -> dict[str, Any]:
        """Adam's `steps`, and its `mean` and `square` by the names of the weights."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None: ...
