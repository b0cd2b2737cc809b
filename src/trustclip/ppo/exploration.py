"""`explore_first`: a fading bonus for states that are far from those seen so far.

    bonus = the root mean square of a state's normalised entries, less its mean in the rollout

The critic carries it back like any reward, so the agent finds goals that need a sustained push,
which noise alone does not. As its mean is 0, it neither pays nor charges for staying alive.
"""

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.ppo.rollout import Rollout

_WEIGHT = 0.06  # in the critic's unit
_USUAL_REWARD = 0.1  # how much rewards vary in that unit, if no rare event has set it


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


def _share_of_usual(rewards: Array) -> float:
    """A crash can dwarf the rewards on the way to it, and the bonus must not drown those out.

    Where they do not vary at all, the bonus is the only guide, and keeps its size.
    """
    if not len(rewards):
        return 1.0
    deviation = 1.5 * float(np.median(np.abs(rewards - np.median(rewards))))
    return min(deviation / _USUAL_REWARD, 1.0) or 1.0
