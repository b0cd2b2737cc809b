"""Eases trained weights into PPO: the critic warms up, and then the learning rate backtracks.

Adam moves every weight by about the rate, and the KL of that step grows as (rate / deviation)**2.
The clip does not bound it. So a rate that suits a new, noisy policy can ruin a clone or a fine-tune
in one update. Such an update is taken back, and made again on the same rollout with a lower rate.
"""

import math

from trustclip.backends.tensors import Array
from trustclip.loop.snapshot import GroupSnapshot
from trustclip.ppo.learner import Rates
from trustclip.ppo.metrics import mean_kl
from trustclip.ppo.rollout import Order
from trustclip.ppo.trainer import Trainer, Update

_MOST_KL = 0.05  # the mean over an update. An ordinary one has 0.01 to 0.03
_MOST_RETRIES = 5


class Easing:
    """Makes the updates of a clone or a fine-tune gentle, until the whole rate has proved safe."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.warmup_until = 0
        """An iteration that starts before this many steps trains only the critic."""

    def begin(self, warmup_steps: int) -> None:
        self.warmup_until = self._trainer.progress.steps + warmup_steps
        for group in self._trainer.groups:
            group.rate_share = 1.0

    @property
    def warmup_left(self) -> int:
        return max(0, self.warmup_until - self._trainer.progress.steps)

    def update(self, update: Update, start: GroupSnapshot, order: Order, rates: Rates) -> Array:
        """Make the `update`, and again from `start` for as long as it goes too far."""
        group = start.group
        share = group.rate_share
        group.learner.holds_actor = self.warmup_left > 0
        if share is None or group.learner.holds_actor:
            return update(order, rates)
        for retries_left in reversed(range(_MOST_RETRIES + 1)):
            lowered = rates._replace(learning_rate=share * rates.learning_rate)
            losses = update(order, lowered)
            kl = mean_kl(losses, self._trainer.ranks)
            if kl <= _MOST_KL or not retries_left:
                break
            start.undo_update()
            share *= max(math.sqrt(_MOST_KL / 2 / kl), 0.1)
        # `desired_kl` carries on from the lowered rate by itself.
        if share == 1 or group.policy.config.desired_kl:
            group.rate_share = None
        else:
            group.rate_share = min(2 * share, 1.0) if kl < _MOST_KL / 2 else share
        return losses
