"""The plain backend: the row operations as torch operations. It never waits for the device."""

import math
from collections.abc import Sequence

import torch

from trustclip.backends.base import DeviceBackend
from trustclip.backends.on_device import checked_operands, gradient_for, indices, widest_float
from trustclip.backends.ops import (
    ALL_MEANS,
    EXCESS,
    LOSS,
    MEAN,
    PEAK,
    PLAIN_MEANS,
    TABLE_OPS,
    RowExtras,
    RowOp,
    RowOptions,
    RowResult,
)
from trustclip.backends.plain import softmax
from trustclip.backends.plain.rows import as_table, terms_of
from trustclip.backends.plain.rules import LogProb, unless_overflowing
from trustclip.backends.tensors import Tensor


class PlainBackend(DeviceBackend):
    """Runs the row operations in torch, on any device."""

    name = "plain"

    def _run(
        self,
        op: RowOp,
        operands: Sequence[Tensor],
        options: RowOptions,
        table: Tensor,
        spare: Tensor,
        extras: RowExtras | None,
    ) -> RowResult:
        n_means = PLAIN_MEANS if extras is None else ALL_MEANS
        extras = RowExtras() if extras is None else extras
        values, rest = checked_operands(op, operands, extras, "torch's tensors", lambda _: True)
        gradient = None
        if op is RowOp.PpoClipGrad:
            gradient, stats = _clip(values, rest, options)
        elif op in (RowOp.DqnGrad, RowOp.MseGrad):
            gradient, stats = _squared_error(values, rest)
        else:
            if op not in TABLE_OPS:
                gradient = gradient_for(values, spare is operands[0])
            table, stats = _softmax(op, values, rest, gradient, table, options, extras)
        means = stats[:n_means].sum(1) / (extras.divisor or stats.shape[1])
        return RowResult(gradient, table, means)


def _precision(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)


def _softmax(
    op: RowOp,
    logits: Tensor,
    rest: list[Tensor],
    gradient: Tensor,
    table: Tensor,
    options: RowOptions,
    extras: RowExtras,
) -> tuple[Tensor, Tensor]:
    """Gives the table and each row's statistics, and fills `gradient` if there is one."""
    temperature, softcap, actions = options.temperature, extras.softcap, indices(rest[0])
    valid = (actions >= 0) & (actions < logits.shape[-1])
    taken = softmax.taken_logits(logits, actions.where(valid, 0), softcap)
    if op is RowOp.LogProbsGrad:
        table = table.to(logits.device, widest_float(logits))
        peak, excess, mean = table[PEAK], table[EXCESS], table[MEAN]
    else:
        peak, excess, mean = softmax.summarise(logits, temperature, softcap)
    if not extras.is_slice:
        excess = excess.where(valid, math.nan)
    log_sum = excess.log1p()
    gap, gap_residue = _exact_difference(taken, peak)
    z = gap / temperature
    value, residue = _exact_difference(z, log_sum)
    log_prob = LogProb(value, residue + gap_residue / temperature, _precision(logits))

    terms = terms_of(op, log_prob, log_sum - mean, rest[1:], options, extras)
    stats, slope, by_entropy = terms
    factor = 1 / temperature / (1 if op is RowOp.LogProbsGrad else extras.divisor or len(z))
    stats[LOSS] = unless_overflowing(stats[LOSS], slope * factor, logits.dtype)
    if gradient is None:
        return as_table(value, terms, softmax.Summary(peak, excess, mean), actions), stats

    # `cpu.rows` derives these.
    silent, e = (slope == 0) & (by_entropy == 0), z.exp()
    slope, by_entropy = slope * factor / (1 + excess), by_entropy * factor / (1 + excess)
    at_action = slope * (excess - z.expm1()) - by_entropy * e * (z - mean)
    factors = softmax.Factors(
        peak, by_entropy * mean - slope, 0.0 - by_entropy, actions.where(valid, -1),
        at_action.masked_fill(taken == -math.inf, 0.0), silent,
    )  # fmt: skip
    softmax.store_gradient(logits, gradient, factors, temperature, softcap)
    return table, stats


def _exact_difference(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """a - b as it rounds, and what the rounding lost (Knuth's two-sum)."""
    difference = a - b
    moved = difference - a
    return difference, ((a - (difference - moved)) - (b + moved)).nan_to_num(0.0, 0.0, 0.0)


def _clip(log_probs: Tensor, rest: list[Tensor], options: RowOptions) -> tuple[Tensor, Tensor]:
    new = log_probs.reshape(-1).to(widest_float(log_probs))
    log_prob, no_entropy = LogProb(new, 0.0, _precision(log_probs)), torch.zeros_like(new)
    stats, slope, _ = terms_of(RowOp.PpoClipGrad, log_prob, no_entropy, rest, options, RowExtras())
    term, slope = stats[LOSS].where(new.isfinite(), math.nan), slope / len(new)
    stats[LOSS] = unless_overflowing(term, slope, log_probs.dtype)
    return slope.to(log_probs.dtype).view(log_probs.shape), stats


def _squared_error(values: Tensor, rest: list[Tensor]) -> tuple[Tensor, Tensor]:
    """DQN's loss. Without actions it is the mean squared error, each element a row of width 1."""
    *chosen, targets = rest
    rows, wide = values.reshape(len(targets), -1), widest_float(values)
    actions = indices(chosen[0]) if chosen else targets.new_zeros(len(targets), dtype=torch.int64)
    valid = (actions >= 0) & (actions < rows.shape[1]) & (rows < math.inf).all(1)
    columns = actions.where(valid, 0)[:, None]
    error = rows.gather(1, columns)[:, 0].to(wide) - targets.to(wide)
    slope = 2 * error / len(error)
    gradient = rows.new_zeros(rows.shape).scatter_(1, columns, slope[:, None].to(rows.dtype))
    term = unless_overflowing(error.square(), slope, values.dtype).where(valid, math.nan)
    stats = term.new_zeros(PLAIN_MEANS, len(term))
    stats[LOSS] = term
    return gradient.view(values.shape), stats
