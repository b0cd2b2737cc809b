"""Attention over sets of rows.

    plain entries -> context --+-> a token of its own -+
                               |                       +-> self-attention -> pooled -> heads
    each set's rows -> embedded + -> a token each -----+         |             |
                                                                 +-> pointer <-+

No weight belongs to a row's place, so neither their order nor their number matters. The context's
token is always there, so an empty set still has something to attend to and to pool.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trustclip.backends.cpu.moments import LIMIT

WIDTH, _N_HEADS = 48, 3
_SHARPNESS = 4.0  # picking one row among many takes large logits, and Adam's steps are small
_ABSENT = -1e6


class Rows(NamedTuple):
    """A batch of one set."""

    values: Tensor
    """(batch, rows, entries)."""
    is_present: Tensor


class Seen(NamedTuple):
    """A batch of what one network is shown."""

    plain: Tensor
    sets: Sequence[Rows]


class Scaler(nn.Module):
    """A normaliser's statistics, as they were at the end of the last iteration."""

    mean: Tensor
    scale: Tensor
    is_fitted: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("is_fitted", torch.tensor(False))

    def forward(self, values: Tensor) -> Tensor:
        deviations = ((values - self.mean) * self.scale).clamp(-LIMIT, LIMIT)
        # Until there are statistics, any units are squeezed to about 1.
        return torch.where(self.is_fitted, deviations, values.asinh() / 4)


def _log_count(is_present: Tensor) -> Tensor:
    return is_present.sum(1, keepdim=True).float().log1p()


def _gated(hidden: Tensor) -> Tensor:
    """ReGLU (arXiv 2002.05202). Its products learn distances and ratios sooner than ReLU does."""
    gates, values = hidden.chunk(2, dim=-1)
    return gates.relu() * values


class _Block(nn.Module):
    """A transformer's layer. There is only one, so it needs no LayerNorm."""

    def __init__(self) -> None:
        super().__init__()
        self.queries_keys_values = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.widen = nn.Linear(WIDTH, 2 * WIDTH)
        self.narrow = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor, is_present: Tensor) -> Tensor:
        by_head = self.queries_keys_values(tokens).unflatten(2, (3 * _N_HEADS, -1)).transpose(1, 2)
        queries, keys, values = by_head.chunk(3, dim=1)
        # Among more rows a softmax is flatter, so its logits grow with the log of their number.
        queries = queries * _log_count(is_present)[..., None, None]
        # A mask of the keys alone is broadcast, so nothing of rows x rows is ever held.
        mask = is_present[:, None, None]
        read = functional.scaled_dot_product_attention(queries, keys, values, mask)
        tokens = tokens + self.mix(read.transpose(1, 2).flatten(2))
        result: Tensor = tokens + self.narrow(_gated(self.widen(tokens)))
        return result


class SetReader(nn.Module):
    """`Seen` to features, and the tokens of each set."""

    def __init__(self, n_plain: int, row_sizes: Sequence[int], normalises: bool) -> None:
        super().__init__()
        sizes = n_plain, *row_sizes
        self.scalers = nn.ModuleList(Scaler(n) if normalises else nn.Identity() for n in sizes)
        self.n_pooled = n_plain + 2 * WIDTH * bool(row_sizes)
        self.n_features = self.n_pooled + len(row_sizes) + WIDTH * bool(row_sizes)
        """The others grow with the rows, as averages do not: each set's count, and a sum."""
        if row_sizes:
            self.context = nn.Linear(n_plain + 1, WIDTH, bias=False)
            self.embeddings = nn.ModuleList(nn.Linear(size, WIDTH) for size in row_sizes)
            self.block = _Block()

    def forward(self, seen: Seen) -> tuple[Tensor, Sequence[Tensor]]:
        plain = self.scalers[0](seen.plain)
        if not seen.sets:
            return plain, []
        counts = [_log_count(rows.is_present) for rows in seen.sets]
        ones = torch.ones_like(counts[0])  # for a bias, since a layer needs at least one input
        context = self.context(torch.cat([plain, ones], dim=1))[:, None]
        embedded = [
            self.embeddings[at](self.scalers[at + 1](rows.values)) + context
            for at, rows in enumerate(seen.sets)
        ]
        tokens = torch.cat([context, *embedded], dim=1)
        is_present = torch.cat([ones.bool(), *(rows.is_present for rows in seen.sets)], dim=1)
        tokens = self.block(tokens, is_present)
        weights = is_present.to(tokens)
        total, n_tokens = (weights[:, None] @ tokens)[:, 0], weights.sum(1, keepdim=True)
        own, *of_sets = tokens.split([1, *(each.shape[1] for each in embedded)], dim=1)
        pooled = plain, own[:, 0], total / n_tokens
        return torch.cat([*pooled, *counts, total / (4 * n_tokens.sqrt())], dim=1), of_sets


class PointerHead(nn.Module):
    """A logit for each row, from its token and the pooled features.

    It is not shown those that grow with the rows, which would mislead it on sets of other sizes.
    """

    def __init__(self, n_pooled: int) -> None:
        super().__init__()
        self.of_row = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.of_all = nn.Linear(n_pooled, 2 * WIDTH)
        self.logit = nn.Linear(WIDTH, 1, bias=False)
        nn.init.orthogonal_(self.logit.weight, 0.01)

    def forward(self, tokens: Tensor, is_present: Tensor, features: Tensor, width: int) -> Tensor:
        """There are `width` logits, however many tokens there are."""
        pooled = features[:, None, : self.of_all.in_features]
        hidden = _gated(self.of_row(tokens) + self.of_all(pooled))
        extra = 0, width - tokens.shape[1]
        logits = (_SHARPNESS * self.logit(hidden)[..., 0]).clamp(min=_ABSENT / 2)
        logits = functional.pad(logits, extra)
        # Finite and falling: with no row to pick, the first legal action is certain.
        absent = _ABSENT * torch.arange(1, width + 1, device=logits.device)
        return torch.where(functional.pad(is_present, extra), logits, absent)
