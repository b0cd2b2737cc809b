"""`explore_first`: a fading bonus for states that are far from those seen so far.

    bonus = the root mean square of a state's normalised entries, less its mean in the rollout

The critic carries it back like any reward, so the agent finds goals that need a sustained push,
which noise alone does not. As its mean is 0, it neither pays nor charges for staying alive.
"""

import numpy as np

from trustclip.policies.base import Policy
from trustclip.ppo.rollout import Rollout

_WEIGHT = 0.06  # in the critic's unit, in which a usual reward is about 0.1


def reward_novelty(rollout: Rollout, policy: Policy, strength: float) -> None:
    """Add the bonus to the rollout's rewards, once they have been scaled."""
    normalizer, rows = policy.observation_normalizer, rollout.rows
    if normalizer is None or not normalizer.chosen.any() or not rows.valid.any():
        return
    newest = rows.inputs[rows.valid, -policy.encoder.size :]
    distances = np.sqrt(np.square(newest[:, normalizer.chosen]).mean(axis=1))
    rows.rewards[rows.valid] += _WEIGHT * strength * (distances - distances.mean())
