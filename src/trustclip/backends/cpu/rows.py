"""The kernels of the row operations. Per-row arithmetic is float64, one lane per row.

A kernel never raises. A bad row gets a NaN term, which reaches the caller through the sums.
"""

from typing import Any

import numpy as np

from trustclip.backends.cpu import softmax
from trustclip.backends.cpu.jit import inlined, kernel
from trustclip.backends.cpu.memory import address, load, scratch, store, take_ticket, zeros
from trustclip.backends.cpu.simd import LANES, doubles, first_lanes, lane, like, total, where
from trustclip.backends.cpu.softmax import COLUMNS_SIZE, NARROW_WIDTH
from trustclip.backends.cpu.vector_math import (
    LN_2,
    LOG2_E,
    exp2,
    exp2_ceiling,
    exp2_floor,
    log1p,
    magnitude,
)
from trustclip.backends.ops import (
    BOUND_SLACK_FLOAT32,
    BOUND_SLACK_FLOAT64,
    ENTROPY,
    EXCESS,
    LOG_PROB,
    MEAN,
    PEAK,
    SLOPE,
    TERM,
    RowOp,
)
from trustclip.backends.tensors import Array

_PPO_GRAD, _PPO_TERMS = RowOp.PpoGrad.value, RowOp.PpoTerms.value
_POLICY_GRADIENT, _CROSS_ENTROPY = RowOp.PolicyGradientGrad.value, RowOp.CrossEntropyGrad.value
_LOG_PROBS, _LOG_PROBS_GRAD = RowOp.LogProbs.value, RowOp.LogProbsGrad.value
_FLOAT32_MAX, _FLOAT64_MAX = float(np.finfo(np.float32).max), float(np.finfo(np.float64).max)
# A block holds about this many logits at most, so that it stays in the cache between passes.
_BLOCK_SIZE = 65_536


@inlined
def clip_rule(log_prob: Any, old: Any, advantage: Any, options: Any, model: Any) -> Any:
    """PPO's clip. Gives each row's term, its derivative by `log_prob`, its KL and if it is outside.

    The term is -min(r A, clip(r) A) for r = exp(log_prob - old). As dr/dlog_prob = r, its
    derivative is the term itself where the ratio is free, and 0 where a bound holds it.
    `model` is a vector of the type in which the caller's log-probabilities are rounded.
    """
    low, high, dual = options[0], options[1], options[2]
    # `old` may be this very log-probability, rounded. Then the ratio is exactly 1.
    log_ratio = where(doubles(like(model, log_prob)) == old, 0.0, log_prob - old)
    ratio = exp2(exp2_ceiling(exp2_floor(log_ratio * LOG2_E)))
    is_float32 = lane(like(model, 1.0 + BOUND_SLACK_FLOAT64), 0) == 1.0
    slack = BOUND_SLACK_FLOAT32 if is_float32 else BOUND_SLACK_FLOAT64
    above, below = ratio > high * (1.0 + slack), ratio < low * (1.0 - slack)
    held_high, held_low = (advantage >= 0.0) & above, (advantage < 0.0) & below
    held_dual = (advantage < 0.0) & (ratio > dual)
    used = where(held_high, high, where(held_low, low, where(held_dual, dual, ratio)))
    term = 0.0 - used * advantage
    slope = where(held_high | held_low | held_dual, 0.0, term)
    term = where(magnitude(old) < np.inf, term, np.nan)
    return term, slope, ratio - 1.0 - log_ratio, where(above | below, 1.0, 0.0)


@inlined
def _unless_overflowing(term: Any, gradient: Any, largest_gradient: float) -> Any:
    largest_term = _FLOAT64_MAX if largest_gradient > _FLOAT32_MAX else _FLOAT32_MAX
    fits = (magnitude(term) <= largest_term) & (magnitude(gradient) <= largest_gradient)
    return where(fits, term, np.nan)


@kernel
def softmax_rows(
    op: int,
    logits: Array,
    actions: Array,
    first: Array,
    second: Array,
    gradient: Array,
    table: Array,
    means: Array,
    tickets: Array,
    options: Any,
    largest_gradient: float,
) -> None:
    """Every operation that takes a softmax. One body, so all agree on log-probabilities to the bit.

    Threads take chunks of blocks by ticket. Each chunk has its own row of `means`, so the result
    does not depend on which thread took it.
    """
    n_groups, group_rows, width = logits.shape
    group_stride, stride = (
        logits.strides[0] // logits.itemsize,
        logits.strides[1] // logits.itemsize,
    )
    block_rows = min(LANES, _BLOCK_SIZE // width + 1)
    n_rows, group_blocks = n_groups * group_rows, -(-group_rows // block_rows)
    n_blocks = n_groups * group_blocks
    chunk_blocks = -(-n_blocks // len(means))
    narrow, share = width <= NARROW_WIDTH, 1.0 / n_rows
    entropy_coef, inverse_temperature = options[3], 1.0 / options[4]
    scale = like(zeros(address(logits), LANES), inverse_temperature * LOG2_E)
    columns = scratch(address(logits), COLUMNS_SIZE)

    for turn in range(len(means)):
        chunk = take_ticket(address(tickets)) if len(tickets) else turn
        if chunk >= len(means):
            return
        terms = entropies = divergences = clipped = doubles(0.0)
        for block in range(chunk * chunk_blocks, min((chunk + 1) * chunk_blocks, n_blocks)):
            group = block // group_blocks if n_groups > 1 else 0
            offset = (block - group * group_blocks) * block_rows
            row, rows = group * group_rows + offset, min(block_rows, group_rows - offset)
            source = address(logits) + (group * group_stride + offset * stride)
            saved = address(table) + row

            action = doubles(load(address(actions) + row, rows))
            valid = (action >= 0.0) & (action < width)
            action = where(valid, action, 0.0)

            if narrow:
                softmax.to_columns(source, stride, rows, width, columns, LANES)
                peak, excess, moment, taken = softmax.narrow_summary(
                    columns, width, action, scale, source + 2 * LANES * stride
                )
            elif op == _LOG_PROBS_GRAD:
                peak, excess = (
                    load(saved + PEAK * n_rows, rows),
                    load(saved + EXCESS * n_rows, rows),
                )
                moment = load(saved + MEAN * n_rows, rows) * (1.0 + excess) * LOG2_E
                taken = softmax.wide_taken(source, stride, rows, action)
            else:
                peak, excess, moment, taken = softmax.wide_summary(
                    source, stride, rows, width, action, scale
                )
            excess = where(valid, excess, np.nan)
            log_sum, inverse_sum = log1p(excess), 1.0 / (1.0 + excess)
            z, mean = (taken - peak) * inverse_temperature, moment * inverse_sum * LN_2
            log_prob, entropy = z - log_sum, log_sum - mean

            # `slope` and `by_entropy` are the term's derivatives by log_prob and by entropy.
            live = first_lanes(rows)
            one = doubles(load(address(first) + row, rows))
            two = doubles(load(address(second) + row, rows))
            by_entropy, weight = doubles(0.0), share * inverse_temperature
            if op == _PPO_GRAD or op == _PPO_TERMS:  # noqa: SIM109 - Numba compiles `in` slowly
                term, slope, divergence, outside = clip_rule(log_prob, one, two, options, scale)
                term, by_entropy = term - entropy_coef * entropy, doubles(-entropy_coef)
                divergences += where(live, divergence, 0.0)
                clipped += where(live, outside, 0.0)
            elif op == _POLICY_GRADIENT:
                term, slope = 0.0 - one * log_prob, 0.0 - one
            elif op == _CROSS_ENTROPY:
                term, slope = 0.0 - log_prob, doubles(-1.0)
            elif op == _LOG_PROBS_GRAD:
                term, slope, by_entropy, weight = entropy, one, two, inverse_temperature
            else:
                term, slope = entropy, doubles(0.0)
            term = _unless_overflowing(term, slope * weight, largest_gradient)
            terms += where(live, term * share, 0.0)
            entropies += where(live, entropy, 0.0)

            if op == _LOG_PROBS or op == _PPO_TERMS:  # noqa: SIM109
                store(saved + LOG_PROB * n_rows, log_prob, rows)
                store(saved + ENTROPY * n_rows, entropy, rows)
                store(saved + TERM * n_rows, term, rows)
                store(saved + SLOPE * n_rows, slope, rows)
                store(saved + PEAK * n_rows, peak, rows)
                store(saved + EXCESS * n_rows, excess, rows)
                store(saved + MEAN * n_rows, mean, rows)
                continue

            # dlog_prob/dz[k] = 1{k == action} - p[k] and dentropy/dz[k] = -p[k] * (z[k] - mean).
            silent = (slope == 0.0) & (by_entropy == 0.0)
            slope, by_entropy = slope * weight * inverse_sum, by_entropy * weight * inverse_sum
            floored = exp2_floor(like(scale, z * LOG2_E))
            e = doubles(exp2(floored))
            at_action = slope * (excess + (1.0 - e)) - by_entropy * e * (
                doubles(floored) * LN_2 - mean
            )
            at_action = where(taken == -np.inf, 0.0, at_action)
            shape = (peak, by_entropy * mean - slope, by_entropy * -LN_2, at_action)
            target = address(gradient) + row * width
            if narrow:
                softmax.narrow_gradient(columns, target, rows, width, action, scale, shape, silent)
            else:
                softmax.wide_gradient(
                    source, stride, target, rows, width, action, scale, shape, silent
                )
        means[chunk, 0], means[chunk, 1] = total(terms), total(entropies) * share
        means[chunk, 2], means[chunk, 3] = total(divergences) * share, total(clipped) / n_rows


@kernel
def ppo_clip_rows(
    log_probs: Array,
    old_log_probs: Array,
    advantages: Array,
    gradient: Array,
    means: Array,
    options: Any,
    largest_gradient: float,
) -> None:
    n_rows = len(log_probs)
    terms = divergences = clipped = doubles(0.0)
    for row in range(0, n_rows, LANES):
        rows = n_rows - row
        new = load(address(log_probs) + row, rows)
        old = doubles(load(address(old_log_probs) + row, rows))
        advantage = doubles(load(address(advantages) + row, rows))
        term, slope, divergence, outside = clip_rule(doubles(new), old, advantage, options, new)
        term = where(magnitude(new) < np.inf, term, np.nan)
        # Lanes past the end hold zeros, and add nothing.
        terms += _unless_overflowing(term, slope / n_rows, largest_gradient) / n_rows
        divergences += divergence
        clipped += outside
        store(address(gradient) + row, slope / n_rows, rows)
    means[0], means[2], means[3] = (
        total(terms),
        total(divergences) / n_rows,
        total(clipped) / n_rows,
    )


@kernel
def mse_rows(predictions: Array, targets: Array, gradient: Array, largest_gradient: float) -> float:
    size = len(predictions)
    terms, share = doubles(0.0), 1.0 / size
    for start in range(0, size, LANES):
        error = doubles(load(address(predictions) + start, size - start))
        error -= doubles(load(address(targets) + start, size - start))
        terms += _unless_overflowing(error * error, error * (2 * share), largest_gradient) * share
        store(address(gradient) + start, error * (2 * share), size - start)
    return np.float64(total(terms))


@kernel
def dqn_rows(
    q_values: Array, actions: Array, targets: Array, gradient: Array, largest_gradient: float
) -> float:
    n_rows, width = q_values.shape
    terms, share = doubles(0.0), 1.0 / n_rows
    for row in range(n_rows):
        if not 0 <= actions[row] < width:
            return np.nan
        source, target = address(q_values) + row * width, address(gradient) + row * width
        error = doubles(load(source + actions[row], 1)) - doubles(load(address(targets) + row, 1))
        terms += _unless_overflowing(error * error, error * (2 * share), largest_gradient) * share
        for column in range(0, width, LANES):
            terms = where(load(source + column, width - column) < np.inf, terms, np.nan)
            store(target + column, zeros(source, LANES), width - column)
        store(target + actions[row], error * (2 * share), 1)
    return np.float64(total(terms))
