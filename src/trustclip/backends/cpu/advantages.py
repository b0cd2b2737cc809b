"""Sums over a rollout's steps, and over its minibatches."""

import math

import numpy as np

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.tensors import Array


@kernel
def accumulate_advantages(deltas: Array, ended: Array, decay: float) -> None:
    """Turn (T, n_envs) one-step errors into their discounted sums within each episode."""
    for step in range(len(deltas) - 2, -1, -1):
        for env in range(deltas.shape[1]):
            if not ended[step, env]:
                deltas[step, env] += decay * deltas[step + 1, env]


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
                for row in range(bounds[epoch, batch], bounds[epoch, batch + 1]):
                    values[epoch, row] = (values[epoch, row] - mean) * scale
