"""`explore_first`: some envs hold each draw of their noise, since fresh noise goes nowhere.

PPO takes every draw to be independent, so what it learns from those envs is biased. That bias
finds goals which need a sustained push. But a held draw also causes disasters that the policy
itself never would, so those envs' bad advantages are bounded.
"""

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.ppo.rollout import Rollout

_MOST_HOLDING, _MEAN_HOLD = 0.5, 16  # a share of the envs, and steps
OPTIMISM = 0.02
"""What each step costs while exploring, in the critic's unit. The values of visited states then
sink, so new ones look better. The level that centring solves for keeps the task the same."""


def choose_holders(n_envs: int, exploration: float, rng: np.random.Generator) -> Array:
    """Which envs hold their noise in a rollout. Their number is rounded at random."""
    n_holding = int(_MOST_HOLDING * exploration * n_envs + rng.random()) if exploration else 0
    return np.arange(n_envs) < n_holding


def hold_noise(noise: Array, holds: Array, rng: np.random.Generator) -> None:
    """`noise` is (steps, envs, action), of any kind of action. Each draw keeps its distribution."""
    n_steps, n_envs, _ = noise.shape
    is_fresh = ~holds | (rng.random((n_steps, n_envs)) < 1 / _MEAN_HOLD)
    drawn_at = np.maximum.accumulate(np.arange(n_steps)[:, None] * is_fresh)
    noise[...] = noise[drawn_at, np.arange(n_envs)]


def bound_disasters(rollout: Rollout, holds: Array) -> None:
    """Leave no advantage of a holding env more than one deviation below the other envs' mean."""
    advantages, valid = rollout.advantages[: rollout.depth], rollout.valid[: rollout.depth]
    is_ordinary = valid & ~holds
    if len(usual := advantages[is_ordinary if is_ordinary.any() else valid]):
        advantages -= usual.mean()
        advantages[:, holds] = np.maximum(advantages[:, holds], -usual.std())
