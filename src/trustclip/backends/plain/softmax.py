"""The passes over the logits, a block of rows at a time, so that temporaries stay small."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trustclip.backends.on_device import widest_float

_BLOCK_SIZE = 2**24
_FLOOR = -1024.0  # exp of this is 0, and 0 times this is not NaN


class Summary(NamedTuple):
    """For each row, the table's PEAK, EXCESS and MEAN."""

    peak: Tensor
    excess: Tensor
    mean: Tensor


class Factors(NamedTuple):
    """A row's gradient is exp(z) * (base + tilt * z), but `at_action` in the column `chosen`."""

    peak: Tensor
    base: Tensor
    tilt: Tensor
    chosen: Tensor
    at_action: Tensor
    silent: Tensor


def _blocks(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Views of (N, K) or (B, T, K) logits, and which of the N rows each holds."""
    start, most_rows = 0, max(1, _BLOCK_SIZE // logits.shape[-1])
    for group in [logits.flatten(0, -2)] if logits.ndim == 2 or logits.is_contiguous() else logits:
        for block in group.split(most_rows):
            yield slice(start, start + len(block)), block
            start += len(block)


def _read(block: Tensor, softcap: float) -> Tensor:
    block = block.to(torch.promote_types(block.dtype, torch.float32))
    return (block / softcap).tanh_().mul_(softcap) if softcap else block


def _shifted(block: Tensor, peak: Tensor, temperature: float) -> Tensor:
    return (block - peak).div_(temperature).clamp_(min=_FLOOR)


def taken_logits(logits: Tensor, actions: Tensor, softcap: float) -> Tensor:
    """`actions` must lie within the rows."""
    taken = logits.gather(-1, actions.view(*logits.shape[:-1], 1))
    return _read(taken, softcap).view(-1).to(widest_float(logits))


def summarise(logits: Tensor, temperature: float, softcap: float) -> Summary:
    parts = []
    for _, raw in _blocks(logits):
        block = _read(raw, softcap)
        peak, column = block.max(1, keepdim=True)
        z = _shifted(block, peak, temperature)
        # The peak is left out: adding its 1 would round away the small probabilities.
        e = z.exp().scatter_(1, column, 0.0)
        parts.append(torch.stack([peak[:, 0], e.sum(1), z.mul_(e).sum(1)]))
    peak, excess, moment = torch.cat(parts, dim=1).to(widest_float(logits))
    excess = excess.where(peak.isfinite(), math.nan)
    return Summary(peak, excess, moment / (1 + excess))


def store_gradient(
    logits: Tensor, gradient: Tensor, factors: Factors, temperature: float, softcap: float
) -> None:
    """`gradient` may be `logits`. A row whose `chosen` is -1 has no such column."""
    targets = gradient.flatten(0, -2)
    for rows, raw in _blocks(logits):
        block = _read(raw, softcap)
        peak, base, tilt, chosen, at_action, silent = (
            each[rows, None].to(block.dtype) if each.is_floating_point() else each[rows, None]
            for each in factors
        )
        z = _shifted(block, peak, temperature)
        result = z.exp()
        result *= z.mul_(tilt).add_(base)
        column = chosen.clamp(min=0)
        result.scatter_(1, column, at_action.where(chosen >= 0, result.gather(1, column)))
        if softcap:
            result *= 1 - block.div_(softcap).square_()
        targets[rows] = result.masked_fill_(silent, 0.0)
