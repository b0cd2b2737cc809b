# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""The per-row formulas of the losses in Triton: those of `cpu.rules`, explained there."""

import triton
import triton.language as tl

from trustclip.backends import ops

_CISPO, _K3_RATIO = tl.constexpr(ops.CISPO), tl.constexpr(ops.K3_RATIO)
_K3_CLAMPED, _LARGEST_KL = tl.constexpr(ops.K3_CLAMPED), tl.constexpr(ops.LARGEST_CLAMPED_KL)


@triton.jit
def from_bits(bits):
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def unless_overflowing(term, gradient, largest_term, largest_gradient):
    fits = (tl.abs(term) <= from_bits(largest_term)) & (
        tl.abs(gradient) <= from_bits(largest_gradient)
    )
    return tl.where(fits, term, float("nan"))


@triton.jit
def _difference(log_prob, other, COMPUTE: tl.constexpr):
    return tl.where(log_prob.to(COMPUTE).to(tl.float64) == other, 0.0, log_prob - other)


@triton.jit
def reference_kl(log_prob, reference, ratio, estimator, COMPUTE: tl.constexpr):
    distance = 0.0 - _difference(log_prob, reference, COMPUTE)
    e = tl.exp(distance)
    kl, slope = e - 1.0 - distance, 1.0 - e
    if estimator == _K3_RATIO:
        kl, slope = ratio * kl, 0.0 - ratio * distance
    elif estimator == _K3_CLAMPED:
        held = (kl > _LARGEST_KL) & (tl.abs(distance) < float("inf"))
        kl, slope = tl.where(held, _LARGEST_KL, kl), tl.where(held, 0.0, slope)
    return kl, slope


@triton.jit
def clip_rule(log_prob, old, advantage, low, high, dual, slack, COMPUTE: tl.constexpr):
    low, high, dual, slack = from_bits(low), from_bits(high), from_bits(dual), from_bits(slack)
    log_ratio = _difference(log_prob, old, COMPUTE)
    ratio = tl.exp(log_ratio)
    above, below = ratio > high * (1.0 + slack), ratio < low * (1.0 - slack)
    held_high, held_low = (advantage >= 0.0) & above, (advantage < 0.0) & below
    held_dual = (advantage < 0.0) & (ratio > dual)
    used = tl.where(held_high, high, tl.where(held_low, low, tl.where(held_dual, dual, ratio)))
    term = 0.0 - used * advantage
    slope = tl.where(held_high | held_low | held_dual, 0.0, term)
    term = tl.where(tl.abs(old) < float("inf"), term, float("nan"))
    return term, slope, ratio - 1.0 - log_ratio, ratio, above, below


@triton.jit
def other_surrogate(log_prob, old, ratio, advantage, low, high, surrogate, positive, negative):
    if surrogate == _CISPO:
        lowest, highest = from_bits(low), from_bits(high)
        used = tl.where(ratio > highest, highest, tl.where(ratio < lowest, lowest, ratio))
        slope = 0.0 - used * advantage
        term = slope * log_prob
    else:
        t = tl.where(advantage > 0.0, from_bits(positive), from_bits(negative))
        x = t * (ratio - 1.0)
        e = tl.exp(0.0 - tl.abs(x))
        gate = 4.0 / (1.0 + e)
        term = 0.0 - advantage * gate * tl.where(x >= 0.0, 1.0, e) / t
        slope = tl.where(e == 0.0, 0.0, 0.0 - advantage * gate * (e * ratio) / (1.0 + e))
    return tl.where(tl.abs(old) < float("inf"), term, float("nan")), slope
