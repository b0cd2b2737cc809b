"""The small kernels of a training run: Adam, advantages, sampling and episode bookkeeping."""

import math

import numpy as np

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.memory import address, load, store
from trustclip.backends.cpu.simd import LANES, doubles, total, where
from trustclip.backends.cpu.vector_math import magnitude, sqrt
from trustclip.backends.tensors import Array

_HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)


@kernel
def adam_step(
    parameters: Array,
    gradients: Array,
    mean: Array,
    square: Array,
    step_size: float,
    root_correction: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    max_norm: float,
) -> float:
    """Clip the gradient's norm and take one step. Gives the norm; does nothing if not finite."""
    size, squares = len(parameters), doubles(0.0)
    for at in range(0, size, LANES):
        wide = doubles(load(address(gradients) + at, size - at))
        squares += wide * wide
    norm = math.sqrt(total(squares))
    if not norm < np.inf:
        return norm
    shrink = min(1.0, max_norm / (norm + 1e-6))
    for at in range(0, size, LANES):
        n = size - at
        g = load(address(gradients) + at, n) * shrink
        m = load(address(mean) + at, n) * beta1 + g * (1.0 - beta1)
        v = load(address(square) + at, n) * beta2 + g * g * (1.0 - beta2)
        # An unused weight's moments would decay into denormal numbers, which are very slow.
        m, v = where(magnitude(m) < 1e-30, 0.0, m), where(v < 1e-34, 0.0, v)
        change = m * step_size / (sqrt(v) * (1.0 / root_correction) + epsilon)
        store(address(parameters) + at, load(address(parameters) + at, n) - change, n)
        store(address(mean) + at, m, n)
        store(address(square) + at, v, n)
    return norm


@kernel
def accumulate_advantages(deltas: Array, ended: Array, decay: float) -> None:
    """Turn (T, n_envs) one-step errors into their discounted sums within each episode."""
    for step in range(len(deltas) - 2, -1, -1):
        for env in range(deltas.shape[1]):
            if not ended[step, env]:
                deltas[step, env] += decay * deltas[step + 1, env]


@kernel
def minibatch_sums(values: Array, batch_size: int, sums: Array) -> None:
    """Add each minibatch's count, sum and sum of squares to its row of `sums`."""
    for batch in range(len(sums)):
        count = first = second = 0.0
        for row in range(batch * batch_size, min((batch + 1) * batch_size, len(values))):
            value = np.float64(values[row])
            count, first, second = count + 1.0, first + value, second + value * value
        sums[batch, 0], sums[batch, 1], sums[batch, 2] = count, first, second


@kernel
def standardise_minibatches(values: Array, batch_size: int, sums: Array) -> None:
    """(x - mean) / (sample deviation + 1e-8) in each minibatch of more than one row."""
    for batch in range(len(sums)):
        count, mean = sums[batch, 0], sums[batch, 1] / sums[batch, 0]
        if count > 1.0:
            variance = max(0.0, sums[batch, 2] - count * mean * mean) / (count - 1.0)
            scale = 1.0 / (math.sqrt(variance) + 1e-8)
            for row in range(batch * batch_size, min((batch + 1) * batch_size, len(values))):
                values[row] = (values[row] - mean) * scale


@kernel
def sample_categorical(logits: Array, uniforms: Array, actions: Array) -> None:
    """Invert each row's cumulative distribution. An action of probability 0 is never chosen."""
    for row in range(len(logits)):
        peak, mass = -np.inf, 0.0
        for column in range(logits.shape[1]):
            peak = max(peak, logits[row, column])
        for column in range(logits.shape[1]):
            mass += math.exp(logits[row, column] - peak)
        remaining, actions[row, 0] = uniforms[row, 0] * mass, 0
        for column in range(logits.shape[1]):
            weight = math.exp(logits[row, column] - peak)
            if weight > 0.0:
                actions[row, 0], remaining = column, remaining - weight
                if remaining < 0.0:
                    break


@kernel
def gaussian_log_probs(means: Array, log_std: Array, actions: Array, log_probs: Array) -> None:
    """Add each row's log-density to `log_probs`."""
    for column in range(len(log_std)):
        precision, offset = math.exp(-np.float64(log_std[column])), log_std[column] + _HALF_LOG_2_PI
        for row in range(len(means)):
            z = (np.float64(actions[row, column]) - means[row, column]) * precision
            log_probs[row] -= 0.5 * z * z + offset


@kernel
def gaussian_backward(
    means: Array,
    log_std: Array,
    actions: Array,
    grad_log_probs: Array,
    grad_all_entropy: float,
    grad_means: Array,
    grad_log_std: Array,
) -> None:
    for column in range(len(log_std)):
        precision, by_log_std = math.exp(-np.float64(log_std[column])), grad_all_entropy
        for row in range(len(means)):
            z = (np.float64(actions[row, column]) - means[row, column]) * precision
            grad_means[row, column] = grad_log_probs[row] * z * precision
            by_log_std += grad_log_probs[row] * (z * z - 1.0)
        grad_log_std[column] = by_log_std


@kernel
def track_episodes(
    observations: Array, rewards: Array, flags: Array, running: Array, recent: Array, counts: Array
) -> int:
    """Add a step to each env's running (return, length), and move ended episodes to `recent`.

    `flags` holds rows of terminated, truncated and real; `counts` holds steps and episodes.
    Gives how many episodes were cut short, or -1 if a reward or observation is not finite.
    """
    n_cut, probe = 0, doubles(0.0)
    for at in range(0, observations.size, LANES):
        probe += doubles(load(address(observations) + at, observations.size - at)) * 0.0
    if total(probe) != 0.0:
        return -1
    for env in range(len(rewards)):
        if not abs(rewards[env]) <= 3.4e38:
            return -1
        if flags[2, env]:
            counts[0] += 1
            running[env, 0] += rewards[env]
            running[env, 1] += 1.0
            if flags[0, env] or flags[1, env]:
                slot = counts[1] % len(recent)
                recent[slot, 0], recent[slot, 1] = running[env, 0], running[env, 1]
                running[env, 0] = running[env, 1] = 0.0
                counts[1] += 1
                n_cut += not flags[0, env]
    return n_cut


@kernel
def update_moments(values: Array, real: Array, moments: Array) -> None:
    """Welford's update of rows of count, mean and sum of squared deviations."""
    for row in range(len(values)):
        if real[row]:
            share = 1.0 / (moments[0, 0] + 1.0)
            for column in range(values.shape[1]):
                deviation = values[row, column] - moments[1, column]
                moments[0, column] += 1.0
                moments[1, column] += deviation * share
                moments[2, column] += deviation * deviation * (1.0 - share)


@kernel
def standardise(
    values: Array, moments: Array, chosen: Array, epsilon: float, limit: float, result: Array
) -> None:
    """Standardise and clip the `chosen` columns, and copy the others."""
    for row in range(len(values)):
        for column in range(values.shape[1]):
            spread = math.sqrt(moments[2, column] / moments[0, column] + epsilon)
            z = min(max((values[row, column] - moments[1, column]) / spread, -limit), limit)
            result[row, column] = z if chosen[column] else values[row, column]


@kernel
def scale_rewards(
    rewards: Array,
    flags: Array,
    returns: Array,
    moments: Array,
    gamma: float,
    epsilon: float,
    limit: float,
    scaled: Array,
) -> None:
    for env in range(len(rewards)):
        returns[env, 0] = returns[env, 0] * gamma + rewards[env]
    update_moments(returns, flags[2], moments)
    spread = math.sqrt(moments[2, 0] / moments[0, 0] + epsilon)
    for env in range(len(rewards)):
        scaled[env] = min(max(rewards[env] / spread, -limit), limit)
        if flags[0, env] or flags[1, env] or not flags[2, env]:
            returns[env, 0] = 0.0
