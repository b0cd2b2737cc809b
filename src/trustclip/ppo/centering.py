"""`center_rewards`: the critic learns how values differ, and not the level that they share.

With a discount near 1 that level is far larger than the differences, and it moves as the policy
improves (Naik et al. 2024, arXiv:2405.09999). So a value is taken as level + the critic's output,
and the level is solved for in each rollout, as the one at which the TD errors sum to 0:

    error = reward + gamma * goes_on * (level + next_value) - (level + value)

That is the usual error for the reward `reward - level * (1 - gamma * goes_on)`. A step that
terminates gives up the whole level, so the task stays the same.
"""

import numpy as np

from trustclip.backends.cpu.moments import LIMIT
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.normalize import RunningMoments
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Rollout

# A value is the sum of many rewards. In this unit, values differ by about 1.
_DEVIATIONS = 10.0


def center_rewards(
    rollout: Rollout,
    gamma: float,
    moments: RunningMoments | None,
    termination_rate: float,
    ranks: Ranks,
) -> None:
    """Change the rollout's rewards in place. With their `moments`, also scale them."""
    used = slice(rollout.depth)
    rewards, valid = rollout.rewards[used].astype(float), rollout.valid[used]
    if moments is not None:
        unit = _DEVIATIONS * _spread(moments, gamma, termination_rate)
        rewards = ((rewards - moments.mean) / unit).clip(-LIMIT, LIMIT) + moments.mean / unit
    goes_on = ~rollout.terminated[used]
    next_values = np.where(goes_on, rollout.next_values[used], 0).astype(float)
    errors = rewards + gamma * next_values - rollout.values[used]
    # At a discount of 1, the level is endless, and each step gives up the mean reward.
    shares = 1 - min(gamma, 1 - 1e-9) * goes_on
    ranks.add_up(sums := np.array([errors[valid].sum(), shares[valid].sum()]))
    level = sums[0] / sums[1] if sums[1] else 0.0
    if np.isfinite(level):  # otherwise the advantages say what has diverged
        rollout.rewards[used] = np.where(valid, rewards - level * shares, 0)


def _spread(moments: RunningMoments, gamma: float, termination_rate: float) -> Array:
    """Of the centred rewards. Where each step pays the same, only the terminations differ."""
    if not termination_rate:
        return moments.spread
    level = moments.mean / (1 - gamma * (1 - termination_rate))
    spread: Array = np.hypot(
        moments.spread, level * np.sqrt(termination_rate * (1 - termination_rate))
    )
    return spread
