# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""The per-row formulas of the losses in Triton: those of `cpu.rules`, explained there."""

import triton
import triton.language as tl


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
def reference_kl(log_prob, reference, COMPUTE: tl.constexpr):
    distance = 0.0 - _difference(log_prob, reference, COMPUTE)
    ratio = tl.exp(distance)
    return ratio - 1.0 - distance, 1.0 - ratio


@triton.jit
def clip_rule(log_prob, old, advantage, low, high, dual, slack, COMPUTE: tl.constexpr):
    """PPO's clip. Gives a row's term, its derivative by `log_prob`, its KL, and if it is out."""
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
    return term, slope, ratio - 1.0 - log_ratio, (above | below).to(tl.float64)
