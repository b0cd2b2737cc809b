# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""The Triton kernels of the row operations: the same mathematics as `cpu.rows`, explained there.

Triton would round a Python float argument to float32, so float64 scalars arrive as their 64 bits.
Those are annotated, or the bits of 0.0 would be typed int32 and get a binary of their own.
"""

import triton
import triton.language as tl

from trustclip.backends import ops
from trustclip.backends.cuda.rules import (
    clip_rule,
    from_bits,
    other_surrogate,
    reference_kl,
    unless_overflowing,
)
from trustclip.backends.cuda.softmax import (
    capped,
    floored,
    load_tile,
    online_softmax,
    store_gradient,
)

_PPO_GRAD = tl.constexpr(ops.RowOp.PpoGrad.value)
_PPO_TERMS = tl.constexpr(ops.RowOp.PpoTerms.value)
_POLICY_GRADIENT = tl.constexpr(ops.RowOp.PolicyGradientGrad.value)
_CROSS_ENTROPY = tl.constexpr(ops.RowOp.CrossEntropyGrad.value)
_LOG_PROBS = tl.constexpr(ops.RowOp.LogProbs.value)
_LOG_PROBS_GRAD = tl.constexpr(ops.RowOp.LogProbsGrad.value)
_LOG_PROB, _ENTROPY = tl.constexpr(ops.LOG_PROB), tl.constexpr(ops.ENTROPY)
_TERM, _SLOPE = tl.constexpr(ops.TERM), tl.constexpr(ops.SLOPE)
_PEAK, _EXCESS, _MEAN = tl.constexpr(ops.PEAK), tl.constexpr(ops.EXCESS), tl.constexpr(ops.MEAN)
_ENTROPY_SLOPE, _ACTION = tl.constexpr(ops.ENTROPY_SLOPE), tl.constexpr(ops.ACTION)
_LOSS, _MEAN_ENTROPY = tl.constexpr(ops.LOSS), tl.constexpr(ops.MEAN_ENTROPY)
_APPROX_KL, _CLIP_FRACTION = tl.constexpr(ops.APPROX_KL), tl.constexpr(ops.CLIP_FRACTION)
_REF_KL, _KEPT = tl.constexpr(ops.REF_KL), tl.constexpr(ops.KEPT)
_CLIPPED_LOW, _CLIPPED_HIGH = tl.constexpr(ops.CLIPPED_LOW), tl.constexpr(ops.CLIPPED_HIGH)
_CLIP_SURROGATE = tl.constexpr(ops.CLIP)

_LIMITS = ["largest_term", "largest_gradient"]
_CLIP = ["low", "high", "dual", "slack"]
_EXTRAS = [
    "has_mask", "has_weights", "has_reference", "on_policy", "is_slice", "surrogate",
    "kl_estimator", "kl_coef", "divisor", "sapo_positive", "sapo_negative", "softcap",
]  # fmt: skip


# `op` is a run-time value: one binary serves every operation, so all agree on log-probabilities.
@triton.jit(
    do_not_specialize=[
        "op", "n_rows", "group_rows", "entropy_coef", "temperature", *_EXTRAS, *_CLIP, *_LIMITS
    ]
)  # fmt: skip
def softmax_rows(
    logits, actions, first, second, gradient, table, stats,
    op, n_rows, group_rows, width, group_stride, row_stride, column_stride, gradient_stride,
    mask, weights, ref_log_probs, has_mask, has_weights, has_reference, on_policy, is_slice,
    surrogate, kl_estimator, kl_coef: tl.int64, divisor: tl.int64,
    sapo_positive: tl.int64, sapo_negative: tl.int64, softcap: tl.int64,
    entropy_coef: tl.int64, temperature: tl.int64,
    low: tl.int64, high: tl.int64, dual: tl.int64, slack: tl.int64,
    largest_term: tl.int64, largest_gradient: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, COMPUTE: tl.constexpr,
    CAPPED: tl.constexpr,
):  # fmt: skip
    n_rows = n_rows.to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < n_rows
    kept = live
    if has_mask != 0:
        kept = tl.load(mask + row, mask=live, other=0) != 0
    starts = logits + (row // group_rows) * group_stride + (row % group_rows) * row_stride
    inverse_temperature = 1.0 / from_bits(temperature)
    scale, cap = inverse_temperature.to(COMPUTE), from_bits(softcap).to(COMPUTE)

    action = tl.load(actions + row, mask=live, other=0)
    valid = (action >= 0) & (action < width)
    taken = tl.load(starts + action * column_stride, mask=live & valid, other=0.0)
    taken, taken_by_logit = capped(taken.to(COMPUTE), cap, CAPPED)
    taken = taken.to(tl.float64)
    if op == _LOG_PROBS_GRAD:
        peak = tl.load(table + _PEAK * n_rows + row, mask=live, other=0.0)
        excess = tl.load(table + _EXCESS * n_rows + row, mask=live, other=0.0)
        mean = tl.load(table + _MEAN * n_rows + row, mask=live, other=0.0)
    else:
        peak, excess, mean = online_softmax(
            starts, kept, width, column_stride, scale, cap, ROWS, COLUMNS, SPAN, COMPUTE, CAPPED
        )
    excess = tl.where(valid | (is_slice != 0), excess, float("nan"))
    total = 1.0 + excess
    log_sum = tl.log(total) + (excess - (total - 1.0)) / total
    z = (taken - peak) * inverse_temperature
    log_prob, entropy = z - log_sum, log_sum - mean

    first_operand = tl.load(first + row, mask=live, other=0.0).to(tl.float64)
    second_operand = tl.load(second + row, mask=live, other=0.0).to(tl.float64)
    nothing = tl.zeros([ROWS], tl.float64)
    term, slope, by_entropy, divergence, outside = entropy, nothing, nothing, nothing, nothing
    ratio, clipped_low, clipped_high = nothing, nothing, nothing
    factor = inverse_temperature / from_bits(divisor)
    if (op == _PPO_GRAD) | (op == _PPO_TERMS):
        old = first_operand
        if on_policy != 0:
            old = log_prob
        term, slope, divergence, ratio, above, below = clip_rule(
            log_prob, old, second_operand, low, high, dual, slack, COMPUTE
        )
        outside = (above | below).to(tl.float64)
        clipped_low = (kept & below & (second_operand < 0.0)).to(tl.float64)
        clipped_high = (kept & above & (second_operand > 0.0)).to(tl.float64)
        if surrogate != _CLIP_SURROGATE:
            term, slope = other_surrogate(
                log_prob, old, ratio, second_operand, low, high,
                surrogate, sapo_positive, sapo_negative,
            )  # fmt: skip
        by_entropy = nothing - from_bits(entropy_coef)
        term += by_entropy * entropy
    elif op == _POLICY_GRADIENT:
        term, slope = 0.0 - first_operand * log_prob, 0.0 - first_operand
    elif op == _CROSS_ENTROPY:
        term, slope = 0.0 - log_prob, nothing - 1.0
    elif op == _LOG_PROBS_GRAD:
        slope, by_entropy, factor = first_operand, second_operand, inverse_temperature
    else:
        by_entropy = nothing + 1.0

    ref_kl = nothing
    if has_reference != 0:
        reference = tl.load(ref_log_probs + row, mask=live, other=0.0)
        ref_kl, ref_slope = reference_kl(log_prob, reference, ratio, kl_estimator, COMPUTE)
        term += from_bits(kl_coef) * ref_kl
        slope += from_bits(kl_coef) * ref_slope
    weight = nothing + 1.0
    if has_weights != 0:
        weight = tl.load(weights + row, mask=live, other=0.0)
    term, slope = tl.where(kept, term * weight, 0.0), tl.where(kept, slope * weight, 0.0)
    by_entropy, entropy = tl.where(kept, by_entropy * weight, 0.0), tl.where(kept, entropy, 0.0)
    term = unless_overflowing(term, slope * factor, largest_term, largest_gradient)
    tl.store(stats + _LOSS * n_rows + row, term, mask=live)
    tl.store(stats + _MEAN_ENTROPY * n_rows + row, entropy, mask=live)
    tl.store(stats + _APPROX_KL * n_rows + row, tl.where(kept, divergence, 0.0), mask=live)
    tl.store(stats + _CLIP_FRACTION * n_rows + row, tl.where(kept, outside, 0.0), mask=live)
    tl.store(stats + _REF_KL * n_rows + row, tl.where(kept, ref_kl, 0.0), mask=live)
    tl.store(stats + _KEPT * n_rows + row, kept.to(tl.float64), mask=live)
    tl.store(stats + _CLIPPED_LOW * n_rows + row, clipped_low, mask=live)
    tl.store(stats + _CLIPPED_HIGH * n_rows + row, clipped_high, mask=live)

    if (op == _LOG_PROBS) | (op == _PPO_TERMS):
        tl.store(table + _LOG_PROB * n_rows + row, tl.where(kept, log_prob, 0.0), mask=live)
        tl.store(table + _ENTROPY * n_rows + row, entropy, mask=live)
        tl.store(table + _TERM * n_rows + row, term, mask=live)
        tl.store(table + _SLOPE * n_rows + row, slope, mask=live)
        tl.store(table + _PEAK * n_rows + row, peak, mask=live)
        tl.store(table + _EXCESS * n_rows + row, excess, mask=live)
        tl.store(table + _MEAN * n_rows + row, mean, mask=live)
        tl.store(table + _ENTROPY_SLOPE * n_rows + row, by_entropy, mask=live)
        tl.store(table + _ACTION * n_rows + row, action.to(tl.float64), mask=live)
    else:
        tl.debug_barrier()  # the gradient may overwrite the logits: every warp has read `taken`
        silent = (slope == 0.0) & (by_entropy == 0.0)
        slope, by_entropy = slope * factor / total, by_entropy * factor / total
        e = tl.exp(z)
        at_action = slope * (excess + (1.0 - e)) - by_entropy * e * (floored(z) - mean)
        at_action = tl.where(taken == float("-inf"), 0.0, at_action).to(COMPUTE) * taken_by_logit
        base, tilt = (by_entropy * mean - slope).to(COMPUTE), (0.0 - by_entropy).to(COMPUTE)
        chosen = tl.where(valid, action, -1).to(tl.int32)
        store_gradient(
            starts, gradient + row * gradient_stride, live, silent, width, column_stride,
            scale, cap, peak.to(COMPUTE), base, tilt, chosen, at_action,
            COLUMNS, SPAN, COMPUTE, CAPPED,
        )  # fmt: skip


@triton.jit(do_not_specialize=["n_rows", *_CLIP, *_LIMITS])
def ppo_clip_rows(
    log_probs, old_log_probs, advantages, gradient, stats,
    n_rows, low: tl.int64, high: tl.int64, dual: tl.int64, slack: tl.int64,
    largest_term: tl.int64, largest_gradient: tl.int64,
    ROWS: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    n_rows = n_rows.to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < n_rows
    new = tl.load(log_probs + row, mask=live, other=0.0).to(COMPUTE).to(tl.float64)
    old = tl.load(old_log_probs + row, mask=live, other=0.0).to(tl.float64)
    advantage = tl.load(advantages + row, mask=live, other=0.0).to(tl.float64)
    term, slope, divergence, _, above, below = clip_rule(
        new, old, advantage, low, high, dual, slack, COMPUTE
    )
    slope = slope / n_rows.to(tl.float64)
    term = tl.where(tl.abs(new) < float("inf"), term, float("nan"))
    tl.store(
        stats + row, unless_overflowing(term, slope, largest_term, largest_gradient), mask=live
    )
    tl.store(stats + _APPROX_KL * n_rows + row, divergence, mask=live)
    tl.store(stats + _CLIP_FRACTION * n_rows + row, (above | below).to(tl.float64), mask=live)
    tl.store(gradient + row, slope.to(COMPUTE).to(gradient.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["n_rows", "group_rows", *_LIMITS])
def squared_error_rows(
    values, actions, targets, gradient, stats,
    n_rows, group_rows, width, group_stride, row_stride, column_stride,
    largest_term: tl.int64, largest_gradient: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, COMPUTE: tl.constexpr,
    HAS_ACTIONS: tl.constexpr,
):  # fmt: skip
    """DQN's loss. Without actions it is the mean squared error, each element a row of width 1."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < n_rows
    starts = values + (row // group_rows) * group_stride + (row % group_rows) * row_stride
    action = tl.zeros([ROWS], tl.int64)
    if HAS_ACTIONS:
        action = tl.load(actions + row, mask=live, other=0)
    valid = (action >= 0) & (action < width)
    taken = tl.load(starts + action * column_stride, mask=live & valid, other=0.0)
    error = taken.to(COMPUTE).to(tl.float64) - tl.load(targets + row, mask=live, other=0.0).to(
        tl.float64
    )
    slope = 2.0 * error / n_rows.to(tl.float64)
    for start in range(0, SPAN, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        tile, inside = load_tile(starts, column, live, width, column_stride, COMPUTE, True)
        valid = valid & (tl.min((tile < float("inf")).to(tl.int32), axis=1) == 1)
        result = tl.where(column[None, :] == action[:, None], slope.to(COMPUTE)[:, None], 0.0)
        target = gradient + row[:, None] * width + column[None, :]
        tl.store(target, result.to(gradient.dtype.element_ty), mask=inside)
    term = unless_overflowing(error * error, slope, largest_term, largest_gradient)
    tl.store(stats + row, tl.where(valid, term, float("nan")), mask=live)
