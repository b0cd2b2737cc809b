"""The per-row formulas of the losses, on float64 vectors with one lane per row."""

from typing import Any

import numpy as np

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.vectors.simd import doubles, lane, like, where
from trustclip.backends.cpu.vectors.vector_math import (
    LOG2_E,
    exp2,
    exp2_ceiling,
    exp2_floor,
    magnitude,
)
from trustclip.backends.ops import (
    BOUND_SLACK_FLOAT32,
    BOUND_SLACK_FLOAT64,
    CISPO,
    K3_CLAMPED,
    K3_RATIO,
    LARGEST_CLAMPED_KL,
)

_FLOAT32_MAX, _FLOAT64_MAX = float(np.finfo(np.float32).max), float(np.finfo(np.float64).max)


@inlined
def _difference(log_prob: Any, other: Any, precision: Any) -> Any:
    """`other` may be this very log-probability, rounded. Then the difference is exactly 0."""
    return where(doubles(like(precision, log_prob)) == other, 0.0, log_prob - other)


@inlined
def _exp(x: Any) -> Any:
    return exp2(exp2_ceiling(exp2_floor(x * LOG2_E)))


@inlined
def clip_rule(log_prob: Any, old: Any, advantage: Any, options: Any, precision: Any) -> Any:
    """PPO's clip. Gives each row's term, its derivative by `log_prob`, its KL, its ratio, and
    whether that is above or below the range.

    The term is -min(r A, clip(r) A) for r = exp(log_prob - old). As dr/dlog_prob = r, its
    derivative is the term itself where the ratio is free, and 0 where a bound holds it.
    `precision` is a vector of the type in which the caller's log-probabilities are rounded.
    """
    low, high, dual, _, _ = options
    log_ratio = _difference(log_prob, old, precision)
    ratio = _exp(log_ratio)
    is_float32 = lane(like(precision, 1.0 + BOUND_SLACK_FLOAT64), 0) == 1.0
    slack = BOUND_SLACK_FLOAT32 if is_float32 else BOUND_SLACK_FLOAT64
    above, below = ratio > high * (1.0 + slack), ratio < low * (1.0 - slack)
    held_high, held_low = (advantage >= 0.0) & above, (advantage < 0.0) & below
    held_dual = (advantage < 0.0) & (ratio > dual)
    used = where(held_high, high, where(held_low, low, where(held_dual, dual, ratio)))
    term = 0.0 - used * advantage
    slope = where(held_high | held_low | held_dual, 0.0, term)
    term = where(magnitude(old) < np.inf, term, np.nan)
    return term, slope, ratio - 1.0 - log_ratio, ratio, above, below


@inlined
def other_surrogate(
    log_prob: Any, old: Any, ratio: Any, advantage: Any, options: Any, extras: Any
) -> Any:
    """CISPO's or SAPO's term, and its derivative by `log_prob`.

    CISPO's is -clip(r) A log_prob, with clip(r) taken as a constant (arXiv:2506.13585).
    SAPO's is -A (4 / t) s for s = sigmoid(t (r - 1)), and ds/dr = t s (1 - s) (arXiv:2511.20347).
    """
    low, high, _, _, _ = options
    if extras.surrogate == CISPO:
        slope = 0.0 - where(ratio > high, high, where(ratio < low, low, ratio)) * advantage
        term = slope * log_prob
    else:
        t = where(advantage > 0.0, doubles(extras.sapo_positive), extras.sapo_negative)
        x = t * (ratio - 1.0)
        e = _exp(0.0 - magnitude(x))
        gate = 4.0 / (1.0 + e)
        term = 0.0 - advantage * gate * where(x >= 0.0, 1.0, e) / t
        slope = where(e == 0.0, 0.0, 0.0 - advantage * gate * (e * ratio) / (1.0 + e))
    return where(magnitude(old) < np.inf, term, np.nan), slope


@inlined
def reference_kl(log_prob: Any, reference: Any, ratio: Any, estimator: int, precision: Any) -> Any:
    """k3 = exp(d) - d - 1 for d = reference - log_prob (Shao et al. 2024), and its derivative.

    TRL multiplies k3 by the ratio r, which makes the derivative r k3 + r (1 - exp(d)) = -r d.
    verl holds it at 10. Its clamp of d to +-20 then changes nothing.
    """
    distance = 0.0 - _difference(log_prob, reference, precision)
    e = _exp(distance)
    kl, slope = e - 1.0 - distance, 1.0 - e
    if estimator == K3_RATIO:
        kl, slope = ratio * kl, 0.0 - ratio * distance
    elif estimator == K3_CLAMPED:
        held = (kl > LARGEST_CLAMPED_KL) & (magnitude(distance) < np.inf)
        kl, slope = where(held, LARGEST_CLAMPED_KL, kl), where(held, 0.0, slope)
    return kl, slope


@inlined
def unless_overflowing(term: Any, gradient: Any, largest_gradient: float) -> Any:
    largest_term = _FLOAT64_MAX if largest_gradient > _FLOAT32_MAX else _FLOAT32_MAX
    fits = (magnitude(term) <= largest_term) & (magnitude(gradient) <= largest_gradient)
    return where(fits, term, np.nan)
