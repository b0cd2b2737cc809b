"""The kernels of the row operations. Per-row arithmetic is float64, one lane per row.

A kernel never raises. A bad row gets a NaN term, which reaches the caller through the sums.
"""

from typing import Any

import numpy as np

from trustclip.backends.cpu import softmax
from trustclip.backends.cpu.jit import inlined, kernel
from trustclip.backends.cpu.loops.atomics import add
from trustclip.backends.cpu.rules import (
    clip_rule,
    other_surrogate,
    reference_kl,
    unless_overflowing,
)
from trustclip.backends.cpu.softmax import COLUMNS_SIZE, NARROW_WIDTH
from trustclip.backends.cpu.vectors.memory import address, load, scratch, store, zeros
from trustclip.backends.cpu.vectors.simd import LANES, doubles, first_lanes, like, total, where
from trustclip.backends.cpu.vectors.vector_math import (
    LN_2,
    LOG2_E,
    exp2,
    exp2_floor,
    log1p,
    magnitude,
)
from trustclip.backends.ops import (
    ACTION,
    APPROX_KL,
    CLIP,
    CLIP_FRACTION,
    CLIPPED_HIGH,
    CLIPPED_LOW,
    ENTROPY,
    ENTROPY_SLOPE,
    EXCESS,
    KEPT,
    LOG_PROB,
    LOSS,
    MEAN,
    MEAN_ENTROPY,
    PEAK,
    REF_KL,
    SLOPE,
    TERM,
    RowOp,
)
from trustclip.backends.tensors import Array

_PPO_GRAD, _PPO_TERMS = RowOp.PpoGrad.value, RowOp.PpoTerms.value
_POLICY_GRADIENT, _CROSS_ENTROPY = RowOp.PolicyGradientGrad.value, RowOp.CrossEntropyGrad.value
_LOG_PROBS, _LOG_PROBS_GRAD = RowOp.LogProbs.value, RowOp.LogProbsGrad.value
# A block holds about this many logits at most, so that it stays in the cache between passes.
_BLOCK_SIZE = 65_536


@inlined
def _given_or_ones(values: Array, row: int, rows: int) -> Any:
    return doubles(load(address(values) + row, rows)) if len(values) else doubles(1.0)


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
    extras: Any = None,
) -> None:
    """Every operation that takes a softmax. One body, so all agree on log-probabilities to the bit.

    `first` and `second` are the operands after the actions. `extras` is a `RowExtras` with empty
    arrays for those not given; without it, its branches are not compiled.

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
    divisor, keeps_exps = np.float64(n_rows), False
    _, _, _, entropy_coef, temperature = options
    if extras is not None:
        divisor = extras.divisor if extras.divisor else divisor
        # Without an entropy term, a wide gradient is a multiple of the first pass's exponentials.
        # Half precision would round them twice.
        keeps_exps = op == _PPO_GRAD and entropy_coef == 0.0 and logits.itemsize > 2
    narrow, share = width <= NARROW_WIDTH, 1.0 / divisor
    inverse_temperature = 1.0 / temperature
    gives_table = (op == _LOG_PROBS) | (op == _PPO_TERMS)
    scale = like(zeros(address(logits), LANES), inverse_temperature * LOG2_E)
    columns = scratch(address(logits), COLUMNS_SIZE)

    for turn in range(len(means)):
        chunk = add(address(tickets), 1) if len(tickets) else turn
        if chunk >= len(means):
            return
        terms = entropies = divergences = clipped = ref_kls = n_kept = doubles(0.0)
        n_low = n_high = doubles(0.0)
        for block in range(chunk * chunk_blocks, min((chunk + 1) * chunk_blocks, n_blocks)):
            group = block // group_blocks if n_groups > 1 else 0
            offset = (block - group * group_blocks) * block_rows
            row, rows = group * group_rows + offset, min(block_rows, group_rows - offset)
            source = address(logits) + (group * group_stride + offset * stride)
            saved, target = address(table) + row, address(gradient) + row * width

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
                    source, stride, target, rows, width, action, scale, keeps_exps
                )
            excess = where(valid, excess, np.nan)
            if extras is not None:  # noqa: SIM102 - Numba prunes only a test that stands alone
                if extras.is_slice:
                    peak = load(saved + PEAK * n_rows, rows)
                    excess = load(saved + EXCESS * n_rows, rows)
                    moment = load(saved + MEAN * n_rows, rows) * (1.0 + excess) * LOG2_E
            log_sum, inverse_sum = log1p(excess), 1.0 / (1.0 + excess)
            z, mean = (taken - peak) * inverse_temperature, moment * inverse_sum * LN_2
            log_prob, entropy = z - log_sum, log_sum - mean

            # `slope` and `by_entropy` are the term's derivatives by log_prob and by entropy.
            first_operand = doubles(load(address(first) + row, rows))
            second_operand = doubles(load(address(second) + row, rows))
            by_entropy = divergence = outside = low = high = ratio = doubles(0.0)
            factor = share * inverse_temperature
            if op == _PPO_GRAD or op == _PPO_TERMS:  # noqa: SIM109 - Numba compiles `in` slowly
                old, advantage = first_operand, second_operand
                if extras is not None:
                    old = log_prob if extras.on_policy else old
                term, slope, divergence, ratio, above, below = clip_rule(
                    log_prob, old, advantage, options, scale
                )
                outside = where(above | below, 1.0, 0.0)
                if extras is not None:
                    low = where(below & (advantage < 0.0), 1.0, 0.0)
                    high = where(above & (advantage > 0.0), 1.0, 0.0)
                    if extras.surrogate != CLIP:
                        term, slope = other_surrogate(
                            log_prob, old, ratio, advantage, options, extras
                        )
                term, by_entropy = term - entropy_coef * entropy, doubles(-entropy_coef)
            elif op == _POLICY_GRADIENT:
                term, slope = 0.0 - first_operand * log_prob, 0.0 - first_operand
            elif op == _CROSS_ENTROPY:
                term, slope = 0.0 - log_prob, doubles(-1.0)
            elif op == _LOG_PROBS_GRAD:
                term, slope, by_entropy = entropy, first_operand, second_operand
                factor = inverse_temperature
            else:
                term, slope, by_entropy = entropy, doubles(0.0), doubles(1.0)

            kept = first_lanes(rows)
            if extras is not None:
                kept = kept & (_given_or_ones(extras.mask, row, rows) > 0.0)
                n_kept += where(kept, 1.0, 0.0)
                n_low += where(kept, low, 0.0)
                n_high += where(kept, high, 0.0)
                if len(extras.ref_log_probs):
                    reference = doubles(load(address(extras.ref_log_probs) + row, rows))
                    ref_kl, ref_slope = reference_kl(
                        log_prob, reference, ratio, extras.kl_estimator, scale
                    )
                    term += extras.kl_coef * ref_kl
                    slope += extras.kl_coef * ref_slope
                    ref_kls += where(kept, ref_kl, 0.0)
                weight = _given_or_ones(extras.weights, row, rows)
                term, slope = where(kept, term * weight, 0.0), where(kept, slope * weight, 0.0)
                by_entropy = where(kept, by_entropy * weight, 0.0)
            term = unless_overflowing(term, slope * factor, largest_gradient)
            entropy = where(kept, entropy, 0.0)
            terms += where(kept, term * share, 0.0)
            entropies += entropy
            divergences += where(kept, divergence, 0.0)
            clipped += where(kept, outside, 0.0)

            if gives_table:
                store(saved + LOG_PROB * n_rows, where(kept, log_prob, 0.0), rows)
                store(saved + ENTROPY * n_rows, entropy, rows)
                store(saved + TERM * n_rows, term, rows)
                store(saved + SLOPE * n_rows, slope, rows)
                store(saved + PEAK * n_rows, peak, rows)
                store(saved + EXCESS * n_rows, excess, rows)
                store(saved + MEAN * n_rows, mean, rows)
                if extras is not None:
                    store(saved + ENTROPY_SLOPE * n_rows, by_entropy, rows)
                    store(saved + ACTION * n_rows, action, rows)
                continue

            # dlog_prob/dz[k] = 1{k == action} - p[k] and dentropy/dz[k] = -p[k] * (z[k] - mean).
            silent = (slope == 0.0) & (by_entropy == 0.0)
            slope, by_entropy = slope * factor * inverse_sum, by_entropy * factor * inverse_sum
            floored = exp2_floor(like(scale, z * LOG2_E))
            e = doubles(exp2(floored))
            others = excess + (1.0 - e)
            if extras is not None:
                # For an action in another slice, column 0 stands in, as one that was not taken.
                others = where(valid, others, 0.0 - e)
            at_action = slope * others - by_entropy * e * (doubles(floored) * LN_2 - mean)
            at_action = where(taken == -np.inf, 0.0, at_action)
            base, tilt = by_entropy * mean - slope, by_entropy * -LN_2
            coefficients = (peak, base, tilt, at_action, silent)
            if narrow:
                softmax.narrow_gradient(columns, target, rows, width, action, scale, coefficients)
            else:
                softmax.wide_gradient(
                    source, stride, target, rows, width, action, scale, coefficients, keeps_exps
                )
        means[chunk, LOSS], means[chunk, MEAN_ENTROPY] = total(terms), total(entropies) * share
        means[chunk, APPROX_KL] = total(divergences) * share
        means[chunk, CLIP_FRACTION] = total(clipped) / divisor
        if extras is not None:
            means[chunk, REF_KL] = total(ref_kls) * share
            means[chunk, KEPT] = total(n_kept) / divisor
            means[chunk, CLIPPED_LOW] = total(n_low) / divisor
            means[chunk, CLIPPED_HIGH] = total(n_high) / divisor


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
        term, slope, divergence, _, above, below = clip_rule(
            doubles(new), old, advantage, options, new
        )
        term = where(magnitude(new) < np.inf, term, np.nan)
        # Lanes past the end hold zeros, and add nothing.
        terms += unless_overflowing(term, slope / n_rows, largest_gradient) / n_rows
        divergences += divergence
        clipped += where(above | below, 1.0, 0.0)
        store(address(gradient) + row, slope / n_rows, rows)
    means[LOSS], means[APPROX_KL] = total(terms), total(divergences) / n_rows
    means[CLIP_FRACTION] = total(clipped) / n_rows


@kernel
def mse_rows(predictions: Array, targets: Array, gradient: Array, largest_gradient: float) -> float:
    size = len(predictions)
    terms, share = doubles(0.0), 1.0 / size
    for start in range(0, size, LANES):
        error = doubles(load(address(predictions) + start, size - start))
        error -= doubles(load(address(targets) + start, size - start))
        terms += unless_overflowing(error * error, error * (2 * share), largest_gradient) * share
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
        terms += unless_overflowing(error * error, error * (2 * share), largest_gradient) * share
        for column in range(0, width, LANES):
            terms = where(load(source + column, width - column) < np.inf, terms, np.nan)
            store(target + column, zeros(source, LANES), width - column)
        store(target + actions[row], error * (2 * share), 1)
    return np.float64(total(terms))
