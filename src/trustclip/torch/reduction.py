"""From the operators' sums over rows to the loss and statistics that the user gets."""

from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trustclip.backends.ops import (
    APPROX_KL,
    CLIP_FRACTION,
    CLIPPED_HIGH,
    CLIPPED_LOW,
    ENTROPY,
    KEPT,
    LOG_PROB,
    MEAN_ENTROPY,
    REF_KL,
)
from trustclip.backends.tensors import Array

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Denominator: TypeAlias = float | Tensor | None
WhichStats: TypeAlias = bool | Literal["all"]


class Stats(NamedTuple):
    """Unweighted means over the rows kept, on the loss's device and with no gradient."""

    approx_kl: Tensor
    """Of (ratio - 1) - log(ratio), against the old policy."""
    clip_fraction: Tensor
    """The share of ratios outside the clip range, on either side."""
    entropy: Tensor
    ref_kl: Tensor
    """Of the KL estimate against `ref_log_probs`, or 0 without them."""


class AllStats(NamedTuple):
    """`Stats`, and four more."""

    approx_kl: Tensor
    clip_fraction: Tensor
    entropy: Tensor
    ref_kl: Tensor
    clip_fraction_low: Tensor
    """The share of rows whose ratio is below the range, and whose advantage is negative."""
    clip_fraction_high: Tensor
    """The share of rows whose ratio is above the range, and whose advantage is positive."""
    log_probs: Tensor
    """One for each row, and 0 in a dropped row. So are `entropies`."""
    entropies: Tensor


def check_reduction(reduction: Reduction, denominator: Denominator, stats: WhichStats) -> None:
    if isinstance(stats, str) and stats != "all":
        raise ValueError(f"return_stats must be False, True or 'all', not {stats!r}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if denominator is None:
        return
    if reduction != "mean":
        raise ValueError(f"denominator applies to reduction='mean', not {reduction!r}")
    if not isinstance(denominator, Tensor) and not denominator > 0:
        raise ValueError(f"denominator must be positive, not {denominator}")


def reduce(terms: Tensor, sums: Tensor, reduction: Reduction, denominator: Denominator) -> Tensor:
    """The loss, from its terms or from their sum. With no row kept it is 0."""
    if reduction == "none":
        return terms
    total = terms.sum()
    if reduction == "sum":
        return total
    if denominator is None:
        return total / sums[KEPT].clamp(min=1)
    if isinstance(denominator, Tensor):
        denominator = torch.where(sums[KEPT] > 0, denominator, 1)
    return total / denominator


def with_stats(
    loss: Tensor, which: WhichStats, sums: Tensor | Array, table: Any, shape: torch.Size
) -> Any:
    """What a loss function returns. Only "all" reads the table."""
    if not which:
        return loss
    sums = torch.as_tensor(sums, device=loss.device)
    means = (sums / torch.where(sums[KEPT] > 0, sums[KEPT], 1)).to(loss.dtype)
    stats = Stats(means[APPROX_KL], means[CLIP_FRACTION], means[MEAN_ENTROPY], means[REF_KL])
    if which != "all":
        return loss, stats
    rows = [table[field].to(loss.dtype, copy=True).view(shape) for field in (LOG_PROB, ENTROPY)]
    return loss, AllStats(*stats, means[CLIPPED_LOW], means[CLIPPED_HIGH], *rows)
