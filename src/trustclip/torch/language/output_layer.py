"""A linear output layer that makes its logits a chunk of rows at a time, in one buffer.

    logits   (n, K) = hidden[rows] (n, H) @ weight.T (H, K) + bias
    by hidden[rows] = G @ weight             G is the gradient by those logits, written over them
    by weight      += G.T @ hidden[rows]
    by bias        += G.sum(0)

The CPU's kernels have no soft cap. For a cap c, the buffer there holds t = tanh(logits / c), and
they divide the temperature by c instead. Then G = (the gradient by t) * (1 - t**2) / c.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trustclip.torch import kernels
from trustclip.torch.arguments import Options, Rows, result_type
from trustclip.torch.language.vocabulary import SplitVocabulary


class Chunking(NamedTuple):
    """How a kind of device cuts the logits into chunks."""

    rows: int
    """Each chunk reads the whole weight and rewrites its whole gradient, so with fewer rows the
    products wait for memory. A round number fills the product's own tiles."""
    logits: int
    """A chunk of narrow rows grows to this many logits."""
    columns: int | None
    """A weight of another type than the products is converted so many of its rows at a time."""
    alignment: int = 1
    """Rows of logits start a multiple of this apart, which lets a GPU load them as vectors."""
    half_products: bool = False
    """Whether torch can add a half-precision product to a float32 sum on this device."""


CHUNKING = {
    "cpu": Chunking(rows=416, logits=2**21, columns=4096),
    "cuda": Chunking(rows=8192, logits=2**26, columns=None, alignment=64, half_products=True),
    "plain": Chunking(rows=1024, logits=2**24, columns=16_384),
}
_ROWS_MOVED_AT_ONCE = 16


class Layer(NamedTuple):
    """What every operator starts with. `precision` is the type that torch would multiply in."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    precision: torch.dtype
    chunk_rows: int | None
    group_name: str | None

    def chunking(self) -> Chunking:
        """The device's, with this layer's number of rows."""
        found = CHUNKING["cuda" if self.hidden.is_cuda else kernels.backend_name(self.hidden)]
        if self.group_name is not None:  # slices may differ in width, and chunks must not
            return found._replace(rows=self.chunk_rows or found.rows)
        growth = max(1, found.logits // (found.rows * self.weight.shape[0]))
        return found._replace(rows=self.chunk_rows or found.rows * growth)


class Gradients(NamedTuple):
    """Sums over chunks. One that is not wanted is empty."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor


def new_gradients(layer: Layer, wanted: tuple[bool, bool, bool]) -> Gradients:
    """The weight's is left unset, for the first chunk to write."""
    hidden, weight, chunking = layer.hidden, layer.weight, layer.chunking()
    dtype = weight_dtype = result_type(layer.precision)
    is_one_product = chunking.half_products and hidden.shape[0] <= chunking.rows
    if is_one_product and weight.dtype == layer.precision:  # which adds up in float32 itself
        weight_dtype = weight.dtype
    wants_hidden, wants_weight, wants_bias = wanted
    return Gradients(
        hidden.new_zeros(hidden.shape if wants_hidden else 0, dtype=dtype),
        hidden.new_empty(weight.shape if wants_weight else 0, dtype=weight_dtype),
        hidden.new_zeros(weight.shape[:1] if wants_bias else 0, dtype=dtype),
    )


class Chunk(NamedTuple):
    """Some rows of the layer, and their logits."""

    numbers: Tensor
    """Which of the layer's rows these are."""
    hidden: Tensor
    logits: Tensor
    """Valid until the next chunk is made."""


class OutputLayer:
    """Projects and differentiates chunks. Off the CPU, no method waits for the device."""

    def __init__(self, layer: Layer, options: Options) -> None:
        hidden, weight, bias, precision, _, group_name = layer
        self._chunking = chunking = layer.chunking()
        self._dtype = precision if chunking.half_products else result_type(precision)
        self._tile_width = (weight.dtype != self._dtype and chunking.columns) or len(weight)
        self._hidden, self._bias = hidden, None if bias is None else bias.to(self._dtype)
        self._weight = weight.to(self._dtype) if self._tile_width >= len(weight) else weight
        self._split = None if group_name is None else SplitVocabulary(group_name, weight)
        self._is_on_host, self._has_added = kernels.backend_name(hidden) == "cpu", False
        self._takes_tanh = self._is_on_host and options.softcap < math.inf
        self._scale, self._options = 1.0, options
        if self._takes_tanh:
            self._scale = 1 / options.softcap
            temperature = options.temperature * self._scale
            self._options = options._replace(temperature=temperature, softcap=math.inf)

    def chunks(self, index: Tensor) -> Iterator[Chunk]:
        """Project the rows that `index` lists, and no others."""
        if not len(index):
            return
        parts, width = index.split(self._chunking.rows), len(self._weight)
        stride = width + -width % self._chunking.alignment
        buffer = self._hidden.new_empty((len(parts[0]), stride), dtype=self._dtype)
        for part in parts:
            hidden, logits = self._hidden[part].to(self._dtype), buffer[: len(part), :width]
            for columns, weight in self._tiles():
                self._project(hidden, weight, columns, logits[:, columns])
            yield Chunk(part, hidden, logits.tanh_() if self._takes_tanh else logits)

    def tabulate(self, chunk: Chunk, rows: Rows) -> tuple[Tensor, Tensor]:
        """The chunk's table and sums. `rows` are the whole layer's."""
        tabulate = kernels.tabulate if self._split is None else self._split.tabulate
        return tabulate(chunk.logits, rows.select(chunk.numbers), self._options, chunk.numbers)

    def add_gradients(
        self, sums: Gradients, chunk: Chunk, table: Tensor, by_log_probs: Tensor, by_entropy: Tensor
    ) -> None:
        """Add the chunk's share, given its table and per-row factors. This uses up its logits."""
        moves = (by_log_probs != 0) | (by_entropy != 0) if self._is_on_host else None
        if moves is not None and not moves.any():
            return
        gradient = kernels.differentiate(
            chunk.logits, table, by_log_probs, by_entropy, self._options, not self._takes_tanh,
            None if self._split is None else self._split.first_column,
        )  # fmt: skip
        if self._takes_tanh:
            torch.ops.aten.tanh_backward(gradient, chunk.logits, grad_input=gradient)
        numbers, hidden = chunk.numbers, chunk.hidden
        if moves is not None:
            order = _move_to_front(gradient, moves)
            gradient, numbers, hidden = gradient[: len(order)], numbers[order], hidden[order]

        by_hidden = torch.empty_like(hidden, dtype=sums.hidden.dtype)
        for columns, weight in self._tiles():
            tile = gradient[:, columns]
            if len(sums.hidden):
                self._multiply(by_hidden, tile, weight, adds=columns.start > 0)
            if len(sums.weight):
                self._multiply(sums.weight[columns], tile.T, hidden, adds=self._has_added)
        self._has_added = True
        if len(sums.hidden):
            sums.hidden[numbers] = by_hidden
        if len(sums.bias):
            sums.bias.add_(gradient.sum(0, dtype=sums.bias.dtype), alpha=self._scale)

    def finish(self, sums: Gradients) -> None:
        """Call this after the last chunk."""
        if not self._has_added:
            sums.weight.zero_()
        if self._split is not None and len(sums.hidden):
            self._split.add_up(sums.hidden)

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(self._weight), self._tile_width):
            columns = slice(start, start + self._tile_width)
            yield columns, self._weight[columns].to(self._dtype)

    # Both products are given `out`, which keeps autocast from lowering their precision.

    def _project(self, hidden: Tensor, weight: Tensor, columns: slice, tile: Tensor) -> None:
        # With beta = 0, addmm does not read what it adds.
        bias, beta = (tile, 0.0) if self._bias is None else (self._bias[columns], self._scale)
        torch.addmm(bias, hidden, weight.T, beta=beta, alpha=self._scale, out=tile)

    def _multiply(self, total: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
        beta, alpha = float(adds), self._scale
        if left.dtype == total.dtype:
            torch.addmm(total, left, right, beta=beta, alpha=alpha, out=total)
        else:
            torch.addmm(total, left, right, total.dtype, beta=beta, alpha=alpha, out=total)


def _move_to_front(rows: Tensor, wanted: Tensor) -> Tensor:
    """Fill the gaps among the first rows with wanted ones from the end. Says where each was."""
    n_wanted = int(wanted.sum())
    order = torch.arange(n_wanted, device=rows.device)
    gaps = (~wanted[:n_wanted]).nonzero()[:, 0]
    order[gaps] = wanted[n_wanted:].nonzero()[:, 0] + n_wanted
    for some in gaps.split(_ROWS_MOVED_AT_ONCE):  # indexing copies them, so not all at once
        rows[some] = rows[order[some]]
    return order
