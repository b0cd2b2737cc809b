"""`explore_first`: a fading bonus for new states, and a fading pull on real actions.

    bonus = the root mean square of a state's normalised entries, less its mean in the rollout

The critic carries it back like any reward, so the agent finds goals that need a sustained push,
which noise alone does not. As its mean is 0, it neither pays nor charges for staying alive.

The pull is toward the middle of an action's range. A new policy flees what costs something now,
such as charging a battery. Without the pull it runs so far that it never tries that again.
"""

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.actions import UNBOUNDED, ActionCodec
from trustclip.policies.base import Policy
from trustclip.ppo.rollout import Rollout

_WEIGHT = 0.06  # in the critic's unit
_USUAL_REWARD = 0.1  # how much rewards vary in that unit, if no rare event has set it
_PULL = 0.4  # at a bound, in deviations of the advantages


def reward_novelty(rollout: Rollout, policy: Policy, strength: float, terminates: bool) -> None:
    """Add the bonus to the rollout's rewards, once they have been scaled."""
    normalizer, rows = policy.observation_normalizer, rollout.rows
    if normalizer is None or not normalizer.chosen.any() or not rows.valid.any():
        return
    if terminates:
        strength *= _share_of_usual(rows.rewards[rows.valid & ~rows.terminated])
    newest = rows.inputs[rows.valid, -policy.encoder.size :]
    distances = np.sqrt(np.square(newest[:, normalizer.chosen]).mean(axis=1))
    rows.rewards[rows.valid] += _WEIGHT * strength * (distances - distances.mean())


def pull_to_the_middle(rollout: Rollout, codec: ActionCodec, strength: float) -> None:
    """Lower the advantages of actions that are far out. The critic never sees this."""
    (low, high), rows = codec.real_bounds(), rollout.rows
    has_middle = (low > -UNBOUNDED) & (low < high) & (high < UNBOUNDED)
    if not has_middle.any() or not rows.valid.any():
        return
    low, high = low[has_middle], high[has_middle]
    actions = rows.actions[rows.valid][:, codec.is_real][:, has_middle]
    costs = np.square((2 * actions - low - high) / (high - low)).mean(axis=1)
    weight = _PULL * strength * rows.advantages[rows.valid].std()
    rows.advantages[rows.valid] -= weight * (costs - costs.mean())


def _share_of_usual(rewards: Array) -> float:
    """A crash can dwarf the rewards on the way to it, and the bonus must not drown those out.

    Where they do not vary at all, the bonus is the only guide, and keeps its size.
    """
    if not len(rewards):
        return 1.0
    deviation = 1.5 * float(np.median(np.abs(rewards - np.median(rewards))))
    return min(deviation / _USUAL_REWARD, 1.0) or 1.0
