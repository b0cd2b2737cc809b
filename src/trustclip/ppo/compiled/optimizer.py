"""The sum of the shards' gradients, its norm, and Adam's step, each in pieces for a team."""

import math
from collections.abc import Sequence

import numpy as np
from numba.core import types

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import FLAT, Routine
from trustclip.backends.cpu.networks import adam
from trustclip.backends.cpu.networks.sums import RUN, weighted_sum_routine
from trustclip.backends.tensors import Array
from trustclip.ppo.learner import ADAM_BETAS, ADAM_EPSILON

_SMALLEST_PIECE, _MOST_PIECES = 1024, 64
_BETA1, _BETA2 = ADAM_BETAS
_APART = 8  # a cache line, between two pieces' sums of squares


def even_pieces(size: int) -> list[int]:
    """The edges of pieces that each start a cache line."""
    step = max(_SMALLEST_PIECE, math.ceil(size / _MOST_PIECES / RUN) * RUN)
    return [*range(0, size, step), size]


class Optimizer(Bundle):
    """Piece p of each flat array is edges[p]:edges[p + 1]. Its methods are a `Job`'s tasks."""

    parameters: Array
    gradients: Array
    mean: Array
    square: Array
    edges: Array
    # A row of gradients for each shard, and its share of the minibatch. A lone shard has no row.
    of_shards: Array
    shares: Array
    squares: Array  # of each piece's gradients
    norm: float  # of the whole gradient
    steps: int
    learning_rate: float
    max_norm: float
    n_held: int  # this many of the first parameters stay as they are
    weighted_sum: Routine
    squared_norm: Routine
    adam_step: Routine

    def __init__(
        self, flat: Sequence[Array], edges: list[int], of_shards: Array, shares: Array
    ) -> None:
        self.parameters, self.gradients, self.mean, self.square = flat
        self.edges, self.of_shards, self.shares = np.array(edges, np.int64), of_shards, shares
        self.squares = np.zeros((len(edges) - 1, _APART))
        self.weighted_sum = weighted_sum_routine()
        self.squared_norm = Routine.of(adam.squared_norm, FLAT)
        numbers = types.int64, types.float64, types.UniTuple(types.float64, 5)
        self.adam_step = Routine.of(adam.adam_step, FLAT, FLAT, FLAT, FLAT, *numbers)

    @compiled
    def add_up(self, piece: int, thread: int) -> None:
        gradients = self.gradients[self.edges[piece] : self.edges[piece + 1]]
        if len(self.of_shards):
            self.weighted_sum(gradients, self.of_shards, self.edges[piece], self.shares)
        self.squares[piece, 0] = self.squared_norm(gradients)

    def measure_again(self) -> None:
        """After something else has changed the gradients."""
        self.squares[:, 0] = [*map(self.squared_norm, np.split(self.gradients, self.edges[1:-1]))]

    @compiled
    def step(self, piece: int, thread: int) -> None:
        start, stop = self.edges[piece], self.edges[piece + 1]
        first_moved = min(max(start, self.n_held), stop)
        if start < first_moved:
            _step_span(self, start, first_moved, 0.0)
        if first_moved < stop:
            _step_span(self, first_moved, stop, self.learning_rate)


@inlined
def _step_span(optimizer: Optimizer, start: int, stop: int, learning_rate: float) -> None:
    optimizer.adam_step(
        optimizer.parameters[start:stop],
        optimizer.gradients[start:],
        optimizer.mean[start:],
        optimizer.square[start:],
        optimizer.steps,
        optimizer.norm,
        (learning_rate, _BETA1, _BETA2, ADAM_EPSILON, optimizer.max_norm),
    )
