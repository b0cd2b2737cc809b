"""A linear output layer that makes its logits a chunk of rows at a time, in one buffer.

    logits   (n, K) = hidden[rows] (n, H) @ weight.T (H, K) + bias
    by hidden[rows] = G @ weight             G is the gradient by those logits, written over them
    by weight      += G.T @ hidden[rows]
    by bias        += G.sum(0)

With a soft cap c, the buffer holds t = tanh(logits / c), and the kernels divide the temperature by
c instead. Then G = (the gradient by t) * (1 - t**2) / c.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trustclip.torch import kernels
from trustclip.torch.arguments import Options, Rows, result_type


class Chunking(NamedTuple):
    rows: int
    """Each chunk reads the whole weight, so with fewer rows the products wait for memory. A round
    number fills the product's own tiles."""
    logits: int
    """A chunk of narrow rows grows to this many logits."""
    columns: int | None
    """Products are cut into tiles of so many rows of the weight."""
    transposes: bool
    """Makes each tile of logits as weight @ hidden.T. With few rows, MKL is faster at that."""
    half_products: bool
    """Whether torch can add a half-precision product to a float32 sum on this device."""


CHUNKING = {
    "cpu": Chunking(rows=192, logits=2**21, columns=2048, transposes=True, half_products=False),
    "cuda": Chunking(rows=2048, logits=2**26, columns=None, transposes=False, half_products=True),
}
_ROWS_MOVED_AT_ONCE = 16


class Gradients(NamedTuple):
    """Sums over chunks, in float32 or float64. One that is not wanted is empty."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor


def zero_gradients(
    hidden: Tensor, weight: Tensor, precision: torch.dtype, wanted: tuple[bool, bool, bool]
) -> Gradients:
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    return Gradients._make(
        hidden.new_zeros(shape if is_wanted else 0, dtype=result_type(precision))
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )


class Chunk(NamedTuple):
    numbers: Tensor
    """Which of the layer's rows these are."""
    hidden: Tensor
    logits: Tensor
    """Valid until the next chunk is made."""


class OutputLayer:
    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        precision: torch.dtype,
        options: Options,
    ) -> None:
        chunking, width = CHUNKING[kernels.backend_name(hidden)], len(weight)
        self._dtype = precision if chunking.half_products else result_type(precision)
        self._most_rows = chunking.rows * max(1, chunking.logits // (chunking.rows * width))
        self._tile_width, self._transposes = chunking.columns or width, chunking.transposes
        self._hidden, self._bias = hidden, None if bias is None else bias.to(self._dtype)
        self._weight = weight.to(self._dtype) if self._tile_width >= width else weight
        self._is_capped = options.softcap < math.inf
        self._scale = 1 / options.softcap if self._is_capped else 1.0
        self._options = options._replace(temperature=options.temperature * self._scale)

    def chunks(self, index: Tensor) -> Iterator[Chunk]:
        """Project the rows that `index` lists, and no others."""
        if not len(index):
            return
        parts = index.split(self._most_rows)
        buffer = self._hidden.new_empty((len(parts[0]), len(self._weight)), dtype=self._dtype)
        for part in parts:
            hidden, logits = self._hidden[part].to(self._dtype), buffer[: len(part)]
            for columns, weight in self._tiles():
                self._project(hidden, weight, columns, logits[:, columns])
            yield Chunk(part, hidden, logits.tanh_() if self._is_capped else logits)

    def tabulate(self, chunk: Chunk, rows: Rows) -> tuple[Tensor, Tensor]:
        """The chunk's table and sums. `rows` are the whole layer's."""
        own = rows.select(chunk.numbers)
        return kernels.tabulate(chunk.logits, own, self._options, chunk.numbers)

    def add_gradients(
        self, sums: Gradients, chunk: Chunk, table: Tensor, by_log_probs: Tensor, by_entropy: Tensor
    ) -> None:
        """Add the chunk's share, given its table and per-row factors. This uses up its logits."""
        moves = ((by_log_probs != 0) | (by_entropy != 0)).cpu()
        if not moves.any():
            return
        gradient = kernels.differentiate(
            chunk.logits, table, by_log_probs, by_entropy, self._options, not self._is_capped
        )
        if self._is_capped:
            torch.ops.aten.tanh_backward(gradient, chunk.logits, grad_input=gradient)
        order = _move_to_front(gradient, moves)
        gradient, hidden = gradient[: len(order)], chunk.hidden[order]

        by_hidden = torch.zeros_like(hidden, dtype=sums.hidden.dtype)
        for columns, weight in self._tiles():
            tile = gradient[:, columns]
            if len(sums.hidden):
                self._add_product(by_hidden, tile, weight)
            if len(sums.weight):
                self._add_product(sums.weight[columns], tile.T, hidden)
        if len(sums.hidden):
            sums.hidden[chunk.numbers[order]] = by_hidden
        if len(sums.bias):
            sums.bias.add_(gradient.sum(0, dtype=sums.bias.dtype), alpha=self._scale)

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(self._weight), self._tile_width):
            columns = slice(start, start + self._tile_width)
            yield columns, self._weight[columns].to(self._dtype)

    def _project(self, hidden: Tensor, weight: Tensor, columns: slice, tile: Tensor) -> None:
        # With beta = 0, addmm does not read what it adds.
        bias, beta = (tile, 0.0) if self._bias is None else (self._bias[None, columns], self._scale)
        if self._transposes:
            tile.copy_(torch.addmm(bias.T, weight, hidden.T, beta=beta, alpha=self._scale).T)
        else:
            torch.addmm(bias, hidden, weight.T, beta=beta, alpha=self._scale, out=tile)

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if left.dtype == total.dtype:
            total.addmm_(left, right, alpha=self._scale)
        else:
            torch.addmm(total, left, right, total.dtype, alpha=self._scale, out=total)


def _move_to_front(rows: Tensor, wanted: Tensor) -> Tensor:
    """Fill the gaps among the first rows with wanted ones from the end. Says where each was."""
    n_wanted = int(wanted.sum())
    order = torch.arange(n_wanted, device=rows.device)
    gaps = (~wanted[:n_wanted]).nonzero()[:, 0].to(rows.device)
    order[gaps] = (wanted[n_wanted:].nonzero()[:, 0] + n_wanted).to(rows.device)
    for some in gaps.split(_ROWS_MOVED_AT_ONCE):  # indexing copies them, so not all at once
        rows[some] = rows[order[some]]
    return order
