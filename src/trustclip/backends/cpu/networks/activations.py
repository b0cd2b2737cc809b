"""The activations of a hidden layer, in place, and their derivatives."""

import math
from typing import Any

from trustclip.backends.cpu.jit import inlined, outlined
from trustclip.backends.cpu.vectors.memory import load_like, store, zeros
from trustclip.backends.cpu.vectors.simd import where
from trustclip.backends.cpu.vectors.vector_math import (
    LOG2_E,
    exp2,
    exp2_floor,
    expm1_below_zero,
    magnitude,
    tanh,
)

ACTIVATIONS = ("tanh", "relu", "leaky_relu", "elu", "gelu")
TANH, RELU, LEAKY_RELU, ELU, GELU = range(len(ACTIVATIONS))
LEAK = 0.01
STEP = 32  # several vectors, whose long chains of dependent steps then overlap
"""Sizes are rounded up to a multiple of this, so arrays need room past their last value."""
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


@inlined
def _overwrite(target: Any, values: Any) -> None:
    # Without the sum, LLVM stores only the lanes that changed, which is slow on AMD's processors.
    store(target, values + 0.0, STEP)


@inlined
def _gelu(x: Any) -> Any:
    """x P(x) and its derivative, with P to 1e-7 (Abramowitz and Stegun 1964, 26.2.17)."""
    density = exp2(exp2_floor(x * x * (-0.5 * LOG2_E))) * _PEAK_DENSITY
    density = where(density < 1e-20, 0.0, density)  # denormal numbers are very slow
    t = 1.0 / (1.0 + 0.2316419 * magnitude(x))
    series = 0.31938153 + t * (
        -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    )
    tail = density * t * series
    below = where(x < 0.0, tail, 1.0 - tail)
    return x * below, below + x * density


@inlined
def _activate(activation: int, values: Any, slopes: Any, size: int) -> None:
    for at in range(0, size, STEP):
        x = load_like(zeros(values, STEP), values + at, STEP)
        if activation == TANH:
            y = tanh(x)
        elif activation == RELU:
            y = where(x < 0.0, 0.0, x)
        elif activation == LEAKY_RELU:
            y = where(x < 0.0, x * LEAK, x)
        elif activation == ELU:
            y = where(x < 0.0, expm1_below_zero(x), x)
        else:
            y, slope = _gelu(x)
            store(slopes + at, slope, STEP)
        _overwrite(values + at, y)


@outlined
def activate(activation: int, values: Any, slopes: Any, size: int) -> None:
    """Only GELU writes `slopes`: the others' derivatives follow from their outputs."""
    # The usual two get loops of their own, whose constants then stay in registers.
    if activation == TANH:
        _activate(TANH, values, slopes, size)
    elif activation == ELU:
        _activate(ELU, values, slopes, size)
    else:
        _activate(activation, values, slopes, size)


@outlined
def through_activation(activation: int, outputs: Any, slopes: Any, grads: Any, size: int) -> None:
    """Turn gradients by the activation's outputs into gradients by its inputs."""
    for at in range(0, size, STEP):
        y = load_like(zeros(outputs, STEP), outputs + at, STEP)
        grad = load_like(y, grads + at, STEP)
        if activation == TANH:
            grad *= 1.0 - y * y
        elif activation == RELU:
            grad = where(y > 0.0, grad, 0.0)
        elif activation == LEAKY_RELU:
            grad = where(y > 0.0, grad, grad * LEAK)
        elif activation == ELU:
            grad = where(y > 0.0, grad, grad * (y + 1.0))
        else:
            grad *= load_like(y, slopes + at, STEP)
        _overwrite(grads + at, grad)
