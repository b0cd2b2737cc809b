"""Eases trained weights into PPO, by backtracking on the learning rate.

Adam moves every weight by about the rate, and the KL of that step grows as (rate / deviation)**2.
The clip does not bound it. So a rate that suits a new, noisy policy can ruin a clone or a fine-tune
in one update. Such an update is taken back, and made again on the same rollout with a lower rate.
"""

import math

from trustclip.backends.tensors import Array
from trustclip.ppo.learner import Learner
from trustclip.ppo.minibatches import Order
from trustclip.ppo.objective import Losses
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rates import Rates
from trustclip.ppo.rollout import Rollout

_MOST_KL = 0.05  # the mean over an update. An ordinary one has 0.01 to 0.03
_MOST_RETRIES = 5


def eased_update(
    learner: Learner, rollout: Rollout, order: Order, rates: Rates, ranks: Ranks, share: float
) -> tuple[Array, float | None]:
    """An update at no more than this `share` of the rate. Gives its losses, and the next share.

    That is None once the whole rate has proved safe.
    """
    before = learner.snapshot()
    for retries_left in reversed(range(_MOST_RETRIES + 1)):
        lowered = rates._replace(learning_rate=share * rates.learning_rate)
        losses = learner.update(rollout, order, lowered, ranks)
        kl = ranks.mean(Losses(*losses.sum(axis=0)).approx_kl / max(1, len(losses)))
        if kl <= _MOST_KL or not retries_left:
            break
        learner.restore(before)
        learner.numbers.clear()
        share *= max(math.sqrt(_MOST_KL / 2 / kl), 0.1)
    # `desired_kl` carries on from the lowered rate by itself.
    if share == 1 or learner.config.desired_kl:
        return losses, None
    return losses, min(2 * share, 1.0) if kl < _MOST_KL / 2 else share
