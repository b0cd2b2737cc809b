"""The per-row formulas of the losses in torch: those of `cpu.rules`, explained there."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trustclip.backends.ops import (
    BOUND_SLACK_FLOAT32,
    BOUND_SLACK_FLOAT64,
    CISPO,
    CLIP,
    K3_CLAMPED,
    K3_RATIO,
    LARGEST_CLAMPED_KL,
    RowExtras,
    RowOptions,
)

_ROUNDINGS_IN_A_RATIO = 4


class LogProb(NamedTuple):
    """Each row's log-probability, with the digits that its type could not hold."""

    value: Tensor
    residue: Tensor | float
    """What rounding took from `value`. Without float64, a ratio would otherwise lose as many
    digits as the log-probability has before its point."""
    precision: torch.dtype
    """The type in which the caller's log-probabilities are rounded."""

    def less(self, other: Tensor) -> Tensor:
        is_own = (self.value.to(self.precision) == other) | (self.value == other)
        return torch.where(is_own, 0.0, (self.value - other) + self.residue)


class Ratio(NamedTuple):
    """Each row's ratio, its estimate of the KL, and whether it is outside the clip range."""

    value: Tensor
    divergence: Tensor
    above: Tensor
    below: Tensor


def ratio_of(log_prob: LogProb, old: Tensor, options: RowOptions) -> Ratio:
    log_ratio = log_prob.less(old)
    ratio = log_ratio.exp()
    slack = BOUND_SLACK_FLOAT64 if log_prob.precision == torch.float64 else BOUND_SLACK_FLOAT32
    if ratio.dtype == torch.float32:
        slack *= _ROUNDINGS_IN_A_RATIO
    above, below = ratio > options.clip_high * (1 + slack), ratio < options.clip_low * (1 - slack)
    return Ratio(ratio, log_ratio.expm1() - log_ratio, above, below)


def surrogate_rule(
    log_prob: Tensor, ratio: Ratio, advantage: Tensor, options: RowOptions, extras: RowExtras
) -> tuple[Tensor, Tensor]:
    """Each row's term, and its derivative by `log_prob`."""
    if extras.surrogate == CLIP:
        return _clip(ratio, advantage, options)
    if extras.surrogate == CISPO:
        slope = 0.0 - ratio.value.clamp(options.clip_low, options.clip_high) * advantage
        return slope * log_prob, slope
    t = torch.full_like(advantage, extras.sapo_negative)
    t = t.masked_fill(advantage > 0, extras.sapo_positive)
    x = t * (ratio.value - 1)
    gate, shut = x.sigmoid(), (-x).sigmoid()
    slope = torch.where(shut == 0, 0.0, -4 * advantage * gate * (shut * ratio.value))
    return -4 * advantage * gate / t, slope


def _clip(ratio: Ratio, advantage: Tensor, options: RowOptions) -> tuple[Tensor, Tensor]:
    held_high, held_low = (advantage >= 0) & ratio.above, (advantage < 0) & ratio.below
    held_dual = (advantage < 0) & (ratio.value > options.dual_clip)
    used = ratio.value.masked_fill(held_high, options.clip_high)
    used = used.masked_fill(held_low, options.clip_low).masked_fill(held_dual, options.dual_clip)
    term = 0.0 - used * advantage
    return term, term.masked_fill(held_high | held_low | held_dual, 0.0)


def reference_kl(
    log_prob: LogProb, reference: Tensor, ratio: Tensor, estimator: int
) -> tuple[Tensor, Tensor]:
    distance = 0.0 - log_prob.less(reference)
    kl, slope = distance.expm1() - distance, 0.0 - distance.expm1()
    if estimator == K3_RATIO:
        return ratio * kl, 0.0 - ratio * distance
    if estimator == K3_CLAMPED:
        held = (kl > LARGEST_CLAMPED_KL) & distance.isfinite()
        return kl.masked_fill(held, LARGEST_CLAMPED_KL), slope.masked_fill(held, 0.0)
    return kl, slope


def unless_overflowing(term: Tensor, gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of the first operand, and so of its gradient."""
    largest_term = torch.finfo(torch.promote_types(dtype, torch.float32)).max
    fits = (term.abs() <= largest_term) & (gradient.abs() <= torch.finfo(dtype).max)
    return term.where(fits, math.nan)
