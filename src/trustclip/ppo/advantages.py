"""Generalised advantage estimation (Schulman et al. 2016, arXiv:1506.02438)."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from trustclip.backends.cpu.advantages import (
    generalised_advantages,
    minibatch_sums,
    standardise_minibatches,
)
from trustclip.backends.tensors import Array
from trustclip.errors import diverged
from trustclip.ppo.ranks import Ranks

if TYPE_CHECKING:  # `compute_gae` is public, and must not load Gymnasium
    from trustclip.ppo.rollout import Rollout

_Arrays = tuple[Array, ...]


def estimate_advantages(rollout: "Rollout", gamma: float, gae_lambda: float) -> None:
    used = slice(rollout.depth)
    inputs = rollout.rewards[used], rollout.values[used], rollout.next_values[used]
    ends = rollout.terminated[used], rollout.truncated[used], rollout.valid[used]
    outputs = rollout.advantages[used], rollout.returns[used]
    try:
        _fill(outputs, inputs, ends, gamma, gae_lambda)
    except ValueError:
        if np.isfinite(inputs[1:]).all():
            raise
        raise diverged("the critic's values are not finite") from None


def standardise_advantages(advantages: Array, bounds: Array, ranks: Ranks) -> None:
    """Each minibatch of each epoch, in place, with statistics over all the ranks."""
    sums = np.empty((len(bounds), bounds.shape[1] - 1, 3))
    minibatch_sums(advantages, bounds, sums)
    ranks.add_up(sums)
    standardise_minibatches(advantages, bounds, sums)


def compute_gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> tuple[Array, Array]:
    """(advantages, returns) for inputs that are all (T,) or all (T, n_envs).

    `next_values[t]` is the value of the observation that step t led to: at a truncation, that of
    the episode's final observation. It is ignored where the episode terminated.

        delta[t] = rewards[t] + gamma * next_values[t] * (not terminated[t]) - values[t]
        advantages[t] = delta[t] + gamma * gae_lambda * advantages[t + 1] * (episode goes on)
    """
    names = "rewards", "values", "next_values", "terminated", "truncated"
    arrays = [np.asarray(each) for each in (rewards, values, next_values, terminated, truncated)]
    shape = arrays[0].shape
    for name, array in zip(names, arrays, strict=True):
        if array.shape != shape or array.ndim not in (1, 2) or not array.size:
            raise ValueError(
                f"{name} has shape {array.shape}; all five must be (T,) or (T, n_envs)"
            )
    if not (0 <= gamma <= 1 and 0 <= gae_lambda <= 1):
        raise ValueError(f"gamma and gae_lambda must be in [0, 1], not {gamma} and {gae_lambda}")

    inputs = tuple(np.array(each, np.float64, order="C") for each in arrays[:3])
    ends = tuple(np.array(each, bool, order="C") for each in (*arrays[3:], np.ones(shape)))
    dtype = np.float32 if arrays[1].dtype == np.float32 else np.float64
    advantages, returns = np.empty(shape, dtype), np.empty(shape, dtype)
    _fill((advantages, returns), inputs, ends, gamma, gae_lambda)
    return advantages, returns


def _fill(
    outputs: _Arrays, inputs: _Arrays, ends: _Arrays, gamma: float, gae_lambda: float
) -> None:
    shape = inputs[0].shape
    if len(shape) == 1:
        outputs, inputs, ends = (tuple(x[:, None] for x in xs) for xs in (outputs, inputs, ends))
    factors, sums = (float(gamma), float(gamma * gae_lambda)), np.zeros(inputs[0].shape[1])
    if (first_bad := generalised_advantages(inputs, ends, *factors, outputs, sums)) >= 0:
        step = [*map(int, np.unravel_index(first_bad, shape))]
        raise ValueError(f"rewards, values or next_values is not finite at index {step}")
