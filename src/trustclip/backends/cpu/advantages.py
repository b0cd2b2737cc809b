"""Sums over a rollout's steps, and over its minibatches."""

import math

import numpy as np

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.tensors import Array


@kernel
def generalised_advantages(
    inputs: tuple[Array, Array, Array],
    ends: tuple[Array, Array, Array],
    gamma: float,
    decay: float,
    outputs: tuple[Array, Array],
    sums: Array,
) -> int:
    """`compute_gae` on (T, n_envs) arrays. `sums` is a float64 zero for each env.

    Gives the flat index of the first one-step error that is not finite, or else -1.
    """
    (rewards, values, next_values), (terminated, truncated, valid) = inputs, ends
    (advantages, returns), first_bad = outputs, -1
    for step in range(len(rewards) - 1, -1, -1):
        for env in range(len(sums) - 1, -1, -1):
            value = np.float64(values[step, env])
            bootstrap = 0.0 if terminated[step, env] else np.float64(next_values[step, env])
            advantage = rewards[step, env] + gamma * bootstrap - value
            if not math.isfinite(advantage):
                first_bad = step * len(sums) + env
            if not (terminated[step, env] or truncated[step, env]):
                advantage += decay * sums[env]
            # Nothing is known of what came after a skipped step.
            sums[env] = advantage if valid[step, env] else 0.0
            advantages[step, env] = advantage
            returns[step, env] = advantage + value
    return first_bad


@kernel
def minibatch_sums(values: Array, bounds: Array, sums: Array) -> None:
    """For (epochs, rows) values: each minibatch's count, sum and sum of squares."""
    for epoch in range(sums.shape[0]):
        for batch in range(sums.shape[1]):
            count = first = second = 0.0
            for row in range(bounds[epoch, batch], bounds[epoch, batch + 1]):
                value = np.float64(values[epoch, row])
                count, first, second = count + 1.0, first + value, second + value * value
            own = sums[epoch, batch]
            own[0], own[1], own[2] = count, first, second


@kernel
def standardise_minibatches(values: Array, bounds: Array, sums: Array) -> None:
    """(x - mean) / (sample deviation + 1e-8) in each minibatch of more than one row."""
    for epoch in range(sums.shape[0]):
        for batch in range(sums.shape[1]):
            own = sums[epoch, batch]
            count, mean = own[0], own[1] / own[0]
            if count > 1.0:
                variance = max(0.0, own[2] - count * mean * mean) / (count - 1.0)
                scale = 1.0 / (math.sqrt(variance) + 1e-8)
                rows = values[epoch, bounds[epoch, batch] : bounds[epoch, batch + 1]]
                for row in range(len(rows)):  # counted from 0, it is vectorised
                    rows[row] = (rows[row] - mean) * scale
