"""From each row's log-probability and entropy to its term of the loss, as in `cpu.rows`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trustclip.backends.on_device import flat
from trustclip.backends.ops import (
    ALL_MEANS,
    APPROX_KL,
    CLIP_FRACTION,
    CLIPPED_HIGH,
    CLIPPED_LOW,
    KEPT,
    LOSS,
    MEAN_ENTROPY,
    REF_KL,
    RowExtras,
    RowOp,
    RowOptions,
)
from trustclip.backends.plain.rules import LogProb, ratio_of, reference_kl, surrogate_rule
from trustclip.backends.plain.softmax import Summary

_WITH_A_RATIO = (RowOp.PpoGrad, RowOp.PpoTerms, RowOp.PpoClipGrad)


class Terms(NamedTuple):
    """Each row's term of the loss, and its derivatives by log-probability and by entropy."""

    stats: Tensor
    """(ALL_MEANS, N): each row's share of every mean. Its term is at LOSS."""
    slope: Tensor
    by_entropy: Tensor


def terms_of(
    op: RowOp,
    log_prob: LogProb,
    entropy: Tensor,
    operands: list[Tensor],
    options: RowOptions,
    extras: RowExtras,
) -> Terms:
    """`operands` are those after the actions. A dropped row has zeros throughout."""
    dtype, nothing = entropy.dtype, torch.zeros_like(entropy)
    operands = [each.to(dtype) for each in operands]
    stats, by_entropy = entropy.new_zeros(ALL_MEANS, len(entropy)), nothing
    if op in _WITH_A_RATIO:
        old, advantage = operands
        old = log_prob.value if extras.on_policy else old
        ratio = ratio_of(log_prob, old, options)
        term, slope = surrogate_rule(log_prob.value, ratio, advantage, options, extras)
        term = term.where(old.isfinite(), math.nan) - options.entropy_coef * entropy
        by_entropy = nothing - options.entropy_coef
        stats[APPROX_KL], stats[CLIP_FRACTION] = ratio.divergence, ratio.above | ratio.below
        stats[CLIPPED_LOW] = ratio.below & (advantage < 0)
        stats[CLIPPED_HIGH] = ratio.above & (advantage > 0)
        if extras.ref_log_probs is not None:
            reference = flat(extras.ref_log_probs).to(dtype)
            kl, kl_slope = reference_kl(log_prob, reference, ratio.value, extras.kl_estimator)
            term, slope = term + extras.kl_coef * kl, slope + extras.kl_coef * kl_slope
            stats[REF_KL] = kl
    elif op is RowOp.PolicyGradientGrad:
        term, slope = 0.0 - operands[0] * log_prob.value, 0.0 - operands[0]
    elif op is RowOp.CrossEntropyGrad:
        term, slope = 0.0 - log_prob.value, nothing - 1
    elif op is RowOp.LogProbsGrad:
        term, (slope, by_entropy) = entropy, operands
    else:
        term, slope, by_entropy = entropy, nothing, nothing + 1

    if extras.weights is not None:
        weights = flat(extras.weights).to(dtype)
        term, slope, by_entropy = term * weights, slope * weights, by_entropy * weights
    stats[LOSS], stats[MEAN_ENTROPY], stats[KEPT] = term, entropy, nothing + 1
    if extras.mask is None:
        return Terms(stats, slope, by_entropy)
    kept = flat(extras.mask).bool()
    return Terms._make(each.where(kept, 0.0) for each in (stats, slope, by_entropy))


def as_table(log_prob: Tensor, terms: Terms, summary: Summary, actions: Tensor) -> Tensor:
    stats, *slopes = terms
    first = log_prob.where(stats[KEPT] > 0, 0.0), stats[MEAN_ENTROPY], stats[LOSS]
    return torch.stack([*first, *slopes, *summary, actions.to(log_prob.dtype)])
