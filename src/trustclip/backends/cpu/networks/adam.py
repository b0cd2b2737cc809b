"""Adam (Kingma and Ba 2014) on flat arrays, with the gradient's norm clipped as torch does."""

import math
from typing import Any

from trustclip.backends.cpu.jit import inlined, kernel
from trustclip.backends.cpu.vectors.memory import address, load, store
from trustclip.backends.cpu.vectors.simd import LANES, doubles, total, where
from trustclip.backends.cpu.vectors.vector_math import magnitude, sqrt
from trustclip.backends.tensors import Array


@kernel
def squared_norm(gradients: Array) -> float:
    source, size = address(gradients), len(gradients)
    whole = size - size % (2 * LANES)
    even = odd = doubles(0.0)  # two sums, since each addition waits for the one before it
    for at in range(0, whole, 2 * LANES):
        first, second = doubles(load(source + at, LANES)), doubles(load(source + at + LANES, LANES))
        even, odd = even + first * first, odd + second * second
    for at in range(whole, size, LANES):
        rest = doubles(load(source + at, size - at))
        even += rest * rest
    squares: float = total(even + odd)
    return squares


@inlined
def _step_lanes(arrays: Any, at: int, count: int, factors: Any) -> None:
    parameters, gradients, mean, square = arrays
    shrink, beta1, rest1, beta2, rest2, step_size, inverse_root, epsilon = factors
    g = load(gradients + at, count) * shrink
    m = load(mean + at, count) * beta1 + g * rest1
    v = load(square + at, count) * beta2 + g * g * rest2
    # An unused weight's moments would decay into denormal numbers, which are very slow.
    m, v = where(magnitude(m) < 1e-30, 0.0, m), where(v < 1e-34, 0.0, v)
    change = m * step_size / (sqrt(v) * inverse_root + epsilon)
    store(parameters + at, load(parameters + at, count) - change, count)
    store(mean + at, m, count)
    store(square + at, v, count)


@kernel
def adam_step(
    parameters: Array,
    gradients: Array,
    mean: Array,
    square: Array,
    step: int,
    norm: float,
    settings: tuple[float, float, float, float, float],
) -> None:
    """Take step number `step`, counted from 1. `norm` is that of the whole model's gradient."""
    learning_rate, beta1, beta2, epsilon, max_norm = settings
    factors = (
        min(1.0, max_norm / (norm + 1e-6)),
        beta1,
        1.0 - beta1,
        beta2,
        1.0 - beta2,
        learning_rate / (1.0 - math.pow(beta1, step)),
        1.0 / math.sqrt(1.0 - math.pow(beta2, step)),
        epsilon,
    )
    arrays = address(parameters), address(gradients), address(mean), address(square)
    whole = len(parameters) - len(parameters) % LANES
    for at in range(0, whole, LANES):
        _step_lanes(arrays, at, LANES, factors)
    _step_lanes(arrays, whole, len(parameters) - whole, factors)
