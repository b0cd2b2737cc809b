"""From the operators' sums over rows to the loss and statistics that the user gets."""

from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trustclip.backends.ops import APPROX_KL, CLIP_FRACTION, KEPT, MEAN_ENTROPY, REF_KL
from trustclip.backends.tensors import Array

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Denominator: TypeAlias = float | Tensor | None


class Stats(NamedTuple):
    """Unweighted means over the rows kept, on the loss's device and with no gradient."""

    approx_kl: Tensor
    """Of (ratio - 1) - log(ratio), against the old policy."""
    clip_fraction: Tensor
    """The share of ratios outside the clip range, on either side."""
    entropy: Tensor
    ref_kl: Tensor
    """Of the KL estimate against `ref_log_probs`, or 0 without them."""


def check_reduction(reduction: Reduction, denominator: Denominator) -> None:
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


def stats_from(sums: Tensor | Array, loss: Tensor) -> Stats:
    sums = torch.as_tensor(sums, device=loss.device)
    means = (sums / torch.where(sums[KEPT] > 0, sums[KEPT], 1)).to(loss.dtype)
    return Stats(means[APPROX_KL], means[CLIP_FRACTION], means[MEAN_ENTROPY], means[REF_KL])
