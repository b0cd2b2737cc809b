# mypy: disable-error-code="no-untyped-def, no-untyped-call"
"""The Triton kernels of the row operations: the same mathematics as `cpu.rows`, explained there.

Triton reads annotations as argument types, so only compile-time constants carry one. It would
round a Python float argument to float32, so float64 scalars arrive as their 64 bits.
"""

import triton
import triton.language as tl

from trustclip.backends import ops

_PPO_GRAD = tl.constexpr(ops.RowOp.PpoGrad.value)
_PPO_TERMS = tl.constexpr(ops.RowOp.PpoTerms.value)
_POLICY_GRADIENT = tl.constexpr(ops.RowOp.PolicyGradientGrad.value)
_CROSS_ENTROPY = tl.constexpr(ops.RowOp.CrossEntropyGrad.value)
_LOG_PROBS = tl.constexpr(ops.RowOp.LogProbs.value)
_LOG_PROBS_GRAD = tl.constexpr(ops.RowOp.LogProbsGrad.value)
_LOG_PROB, _ENTROPY = tl.constexpr(ops.LOG_PROB), tl.constexpr(ops.ENTROPY)
_TERM, _SLOPE = tl.constexpr(ops.TERM), tl.constexpr(ops.SLOPE)
_PEAK, _EXCESS, _MEAN = tl.constexpr(ops.PEAK), tl.constexpr(ops.EXCESS), tl.constexpr(ops.MEAN)
_FLOOR = tl.constexpr(-1024.0)  # exp of this is 0, and 0 times this is not NaN

_LIMITS = ["largest_term", "largest_gradient"]
_CLIP = ["low", "high", "dual", "slack"]


@triton.jit
def _double(bits):
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _floored(z):
    return tl.where(z < _FLOOR, _FLOOR, z)


@triton.jit
def _unless_overflowing(term, gradient, largest_term, largest_gradient):
    fits = (tl.abs(term) <= _double(largest_term)) & (tl.abs(gradient) <= _double(largest_gradient))
    return tl.where(fits, term, float("nan"))


@triton.jit
def _clip_rule(log_prob, old, advantage, low, high, dual, slack, COMPUTE: tl.constexpr):
    """PPO's clip. Gives a row's term, its derivative by `log_prob`, its KL, and if it is out."""
    low, high, dual, slack = _double(low), _double(high), _double(dual), _double(slack)
    log_ratio = tl.where(log_prob.to(COMPUTE).to(tl.float64) == old, 0.0, log_prob - old)
    ratio = tl.exp(log_ratio)
    above, below = ratio > high * (1.0 + slack), ratio < low * (1.0 - slack)
    held_high, held_low = (advantage >= 0.0) & above, (advantage < 0.0) & below
    held_dual = (advantage < 0.0) & (ratio > dual)
    used = tl.where(held_high, high, tl.where(held_low, low, tl.where(held_dual, dual, ratio)))
    term = 0.0 - used * advantage
    slope = tl.where(held_high | held_low | held_dual, 0.0, term)
    term = tl.where(tl.abs(old) < float("inf"), term, float("nan"))
    return term, slope, ratio - 1.0 - log_ratio, (above | below).to(tl.float64)


@triton.jit
def _load_tile(starts, column, live, width, column_stride, COMPUTE: tl.constexpr):
    inside = live[:, None] & (column < width)[None, :]
    pointers = starts[:, None] + column[None, :].to(tl.int64) * column_stride
    return tl.load(pointers, mask=inside, other=float("-inf")).to(COMPUTE), inside


@triton.jit
def _online_softmax(
    starts, live, width, column_stride, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    """One pass over the rows. When a tile raises a row's peak, its sums so far are rescaled."""
    peak = tl.full([ROWS], float("-inf"), COMPUTE)
    ties, rest, moment = (
        tl.zeros([ROWS], COMPUTE),
        tl.zeros([ROWS], COMPUTE),
        tl.zeros([ROWS], COMPUTE),
    )
    for start in range(0, SPAN, COLUMNS):
        tile, _ = _load_tile(
            starts, start + tl.arange(0, COLUMNS), live, width, column_stride, COMPUTE
        )
        raised = tl.maximum(peak, tl.max(tile, axis=1))
        origin = tl.where(raised == float("-inf"), 0.0, raised)
        shift = _floored((peak - origin) * scale)
        shrink = tl.exp(shift)
        moment = shrink * (moment + shift * (ties + rest))
        rest = tl.where(shift == 0.0, rest, shrink * (ties + rest))
        ties = tl.where(shift == 0.0, ties, 0.0)

        z = _floored((tile - origin[:, None]) * scale)
        e = tl.exp(z)
        ties += tl.sum((z == 0.0).to(COMPUTE), axis=1)
        rest += tl.sum(tl.where(z == 0.0, 0.0, e), axis=1)
        moment += tl.sum(e * z, axis=1)
        peak = raised
    excess = (ties.to(tl.float64) - 1.0) + rest.to(tl.float64)
    excess = tl.where(ties > 0.0, excess, float("nan"))
    return peak.to(tl.float64), excess, moment.to(tl.float64) / (1.0 + excess)


# `op` is a run-time value: one binary serves every operation, so all agree on log-probabilities.
@triton.jit(
    do_not_specialize=[
        "op",
        "n_rows",
        "group_rows",
        "entropy_coef",
        "temperature",
        *_CLIP,
        *_LIMITS,
    ]
)
def softmax_rows(
    logits, actions, first, second, gradient, table, stats,
    op, n_rows, group_rows, width, group_stride, row_stride, column_stride,
    entropy_coef, temperature, low, high, dual, slack, largest_term, largest_gradient,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    n_rows = n_rows.to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < n_rows
    starts = logits + (row // group_rows) * group_stride + (row % group_rows) * row_stride
    inverse_temperature = 1.0 / _double(temperature)
    scale = inverse_temperature.to(COMPUTE)

    action = tl.load(actions + row, mask=live, other=0)
    valid = (action >= 0) & (action < width)
    taken = tl.load(starts + action * column_stride, mask=live & valid, other=0.0)
    taken = taken.to(COMPUTE).to(tl.float64)
    if op == _LOG_PROBS_GRAD:
        peak = tl.load(table + _PEAK * n_rows + row, mask=live, other=0.0)
        excess = tl.load(table + _EXCESS * n_rows + row, mask=live, other=0.0)
        mean = tl.load(table + _MEAN * n_rows + row, mask=live, other=0.0)
    else:
        peak, excess, mean = _online_softmax(
            starts, live, width, column_stride, scale, ROWS, COLUMNS, SPAN, COMPUTE
        )
    excess = tl.where(valid, excess, float("nan"))
    total = 1.0 + excess
    log_sum = tl.log(total) + (excess - (total - 1.0)) / total
    z = (taken - peak) * inverse_temperature
    log_prob, entropy = z - log_sum, log_sum - mean

    one = tl.load(first + row, mask=live, other=0.0).to(tl.float64)
    two = tl.load(second + row, mask=live, other=0.0).to(tl.float64)
    nothing = tl.zeros([ROWS], tl.float64)
    term, slope, by_entropy, divergence, outside = entropy, nothing, nothing, nothing, nothing
    weight = inverse_temperature / n_rows.to(tl.float64)
    if (op == _PPO_GRAD) | (op == _PPO_TERMS):
        term, slope, divergence, outside = _clip_rule(
            log_prob, one, two, low, high, dual, slack, COMPUTE
        )
        by_entropy = nothing - _double(entropy_coef)
        term += by_entropy * entropy
    elif op == _POLICY_GRADIENT:
        term, slope = 0.0 - one * log_prob, 0.0 - one
    elif op == _CROSS_ENTROPY:
        term, slope = 0.0 - log_prob, nothing - 1.0
    elif op == _LOG_PROBS_GRAD:
        slope, by_entropy, weight = one, two, inverse_temperature
    term = _unless_overflowing(term, slope * weight, largest_term, largest_gradient)
    tl.store(stats + row, term, mask=live)
    tl.store(stats + n_rows + row, entropy, mask=live)
    tl.store(stats + 2 * n_rows + row, divergence, mask=live)
    tl.store(stats + 3 * n_rows + row, outside, mask=live)

    if (op == _LOG_PROBS) | (op == _PPO_TERMS):
        tl.store(table + _LOG_PROB * n_rows + row, log_prob, mask=live)
        tl.store(table + _ENTROPY * n_rows + row, entropy, mask=live)
        tl.store(table + _TERM * n_rows + row, term, mask=live)
        tl.store(table + _SLOPE * n_rows + row, slope, mask=live)
        tl.store(table + _PEAK * n_rows + row, peak, mask=live)
        tl.store(table + _EXCESS * n_rows + row, excess, mask=live)
        tl.store(table + _MEAN * n_rows + row, mean, mask=live)
    else:
        silent = (slope == 0.0) & (by_entropy == 0.0)
        slope, by_entropy = slope * weight / total, by_entropy * weight / total
        e = tl.exp(z)
        at_action = slope * (excess + (1.0 - e)) - by_entropy * e * (_floored(z) - mean)
        at_action = tl.where(taken == float("-inf"), 0.0, at_action).to(COMPUTE)
        base, tilt = (by_entropy * mean - slope).to(COMPUTE), (0.0 - by_entropy).to(COMPUTE)
        chosen = tl.where(valid, action, -1).to(tl.int32)
        for start in range(0, SPAN, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            # A silent row is never read: its gradient is zero whatever it holds.
            tile, _ = _load_tile(starts, column, live & ~silent, width, column_stride, COMPUTE)
            shifted = _floored((tile - peak.to(COMPUTE)[:, None]) * scale)
            result = tl.exp(shifted) * (base[:, None] + tilt[:, None] * shifted)
            result = tl.where(column[None, :] == chosen[:, None], at_action[:, None], result)
            tl.store(
                gradient + row[:, None] * width + column[None, :],
                tl.where(silent[:, None], 0.0, result).to(gradient.dtype.element_ty),
                mask=live[:, None] & (column < width)[None, :],
            )


@triton.jit(do_not_specialize=["n_rows", *_CLIP, *_LIMITS])
def ppo_clip_rows(
    log_probs, old_log_probs, advantages, gradient, stats,
    n_rows, low, high, dual, slack, largest_term, largest_gradient,
    ROWS: tl.constexpr, COMPUTE: tl.constexpr,
):  # fmt: skip
    n_rows = n_rows.to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < n_rows
    new = tl.load(log_probs + row, mask=live, other=0.0).to(COMPUTE).to(tl.float64)
    old = tl.load(old_log_probs + row, mask=live, other=0.0).to(tl.float64)
    advantage = tl.load(advantages + row, mask=live, other=0.0).to(tl.float64)
    term, slope, divergence, outside = _clip_rule(
        new, old, advantage, low, high, dual, slack, COMPUTE
    )
    slope = slope / n_rows.to(tl.float64)
    term = tl.where(tl.abs(new) < float("inf"), term, float("nan"))
    tl.store(
        stats + row, _unless_overflowing(term, slope, largest_term, largest_gradient), mask=live
    )
    tl.store(stats + 2 * n_rows + row, divergence, mask=live)
    tl.store(stats + 3 * n_rows + row, outside, mask=live)
    tl.store(gradient + row, slope.to(COMPUTE).to(gradient.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["n_rows", "group_rows", *_LIMITS])
def squared_error_rows(
    values, actions, targets, gradient, stats,
    n_rows, group_rows, width, group_stride, row_stride, column_stride,
    largest_term, largest_gradient,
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
        tile, inside = _load_tile(starts, column, live, width, column_stride, COMPUTE)
        valid = valid & (tl.min((tile < float("inf")).to(tl.int32), axis=1) == 1)
        result = tl.where(column[None, :] == action[:, None], slope.to(COMPUTE)[:, None], 0.0)
        target = gradient + row[:, None] * width + column[None, :]
        tl.store(target, result.to(gradient.dtype.element_ty), mask=inside)
    term = _unless_overflowing(error * error, slope, largest_term, largest_gradient)
    tl.store(stats + row, tl.where(valid, term, float("nan")), mask=live)
