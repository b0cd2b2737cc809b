"""What both engines do around their epochs. A learner holds the gradients and Adam's state."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

from trustclip.backends.tensors import Array
from trustclip.envs.stepping.numbers import Numbers
from trustclip.errors import diverged
from trustclip.policies.base import Policy
from trustclip.ppo.advantages import standardise_advantages
from trustclip.ppo.minibatches import Order
from trustclip.ppo.objective import Objective
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rates import Rates
from trustclip.ppo.rollout import Rollout
from trustclip.settings.config import PPOConfig

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5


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
        if self.holds_actor:  # its KL is 0, which would only run the rate up
            self.objective = self.objective._replace(desired_kl=0.0)
        advantages = rollout.rows.advantages[order.rows]
        if self.config.normalize_advantage:
            standardise_advantages(advantages, order.bounds, ranks)
        history = self._run_epochs(rollout, order, advantages, ranks)
        if not math.isfinite(ranks.mean(float(history.sum()))):
            raise diverged("a loss is not finite")
        if not self._weights_are_finite():
            raise diverged("a gradient or a weight is not finite")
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
