"""Which minibatch an update is at, its shards, and a shard's rows as a network reads them.

The cut follows from the shapes alone. So it is the same for any number of threads.
"""

import math
from collections.abc import Sequence

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.loops.copying import copy, take_rows
from trustclip.backends.tensors import Array
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.layers.base import Batch
from trustclip.policies.layers.join import JoinStates
from trustclip.policies.layers.network import Passes
from trustclip.ppo.learner import Losses
from trustclip.ppo.rollout import Columns, Order, Rollout, chunks_in_a_minibatch

# Each shard's gradient is written out and read back. That costs little once the shard has used
# each weight this many times.
_USES_OF_A_WEIGHT = 256
_FEWEST_ROWS = 32
_FEWEST_CHUNKS = 16  # an LSTM's step is a product with a row for each
_MOST_SHARDS = 64
# Below this many rows, a CNN has more tickets in its own jobs than there would be shards. From here
# on, shards keep its activations in the cache.
_FEWEST_CNN_ROWS = 1024
_MOST_GRADIENTS = 1 << 26  # of all the shards together: 256 MB


def count_shards(policy: CompiledPolicy, n_chunks: int, length: int) -> int:
    """For a minibatch of this grid. It is a power of two, as most counts of cores are."""
    if policy.splits_passes and n_chunks * length < _FEWEST_CNN_ROWS:
        return 1
    size = policy.parameters.size
    fewest_rows = max(_FEWEST_ROWS, _USES_OF_A_WEIGHT * size // policy.work)
    by_rows = min(n_chunks * length // fewest_rows, n_chunks // _FEWEST_CHUNKS)
    return 1 << max(1, min(by_rows, _MOST_SHARDS, _MOST_GRADIENTS // size)).bit_length() - 1


class Minibatch(Bundle):
    """Number `number` of epoch `epoch`. See `Order`. Without memory, a chunk is one row.

    Its shard s is order[epoch, edges[s]:edges[s + 1]]. A short minibatch leaves some shards empty.
    """

    rows: Columns
    order: Array
    bounds: Array
    chunks: Array
    cells: Array
    advantages: Array  # laid out like `order`
    capacity: int  # the most rows that the networks' arrays were made for
    most_chunks: int
    chunks_in_a_shard: int
    epoch: int
    number: int
    n_chunks: int
    edges: Array
    # For each shard: its share of the rows, its mean `Losses`, and with `desired_kl` its mean KL.
    shares: Array
    losses: Array
    divergences: Array

    def __init__(self, policy: CompiledPolicy, rollout: Rollout) -> None:
        self.most_chunks = chunks_in_a_minibatch(rollout, policy.config)
        self.capacity = self.most_chunks * rollout.chunk_rows.shape[1]
        n_shards = count_shards(policy, self.most_chunks, rollout.chunk_rows.shape[1])
        self.chunks_in_a_shard = math.ceil(self.most_chunks / n_shards)
        self.edges, self.shares = np.zeros(n_shards + 1, np.int64), np.zeros(n_shards)
        self.losses = np.zeros((n_shards, len(Losses._fields)))
        self.divergences = np.zeros(n_shards)
        self.rows, nothing = rollout.rows, np.zeros((0, 0), np.int64)
        self.order = self.bounds = self.chunks = self.cells = nothing
        self.advantages = np.zeros((0, 0), np.float32)

    def set_order(self, order: Order, advantages: Array) -> None:
        names = "order", "bounds", "chunks", "cells", "advantages"
        for name, array in zip(names, (*order, advantages), strict=True):
            # Filling a field's array takes less time than giving it another.
            if (kept := getattr(self, name)).shape == array.shape:
                kept[...] = array
            else:
                setattr(self, name, array.copy())

    @compiled
    def move_to(self, epoch: int, number: int) -> None:
        self.epoch, self.number = epoch, number
        start, stop = self.bounds[epoch, number], self.bounds[epoch, number + 1]
        if stop - start > self.capacity:
            raise ValueError("a minibatch is larger than the arrays that were made for it")
        self.n_chunks = min(self.most_chunks, self.chunks.shape[1] - number * self.most_chunks)
        self.edges[0] = edge = start
        for shard in range(len(self.shares)):
            next_chunk = (shard + 1) * self.chunks_in_a_shard
            if len(self.chunks):  # rows come chunk by chunk, and a chunk is a column of cells
                while edge < stop and self.cells[epoch, edge] % self.n_chunks < next_chunk:
                    edge += 1
            else:
                edge = min(stop, start + next_chunk)
            self.edges[shard + 1] = edge
            self.shares[shard] = (edge - self.edges[shard]) / (stop - start)


class Shard(Bundle):
    """The shard that one thread is at: order[epoch, start:stop]."""

    minibatch: Minibatch
    number: int
    start: int
    stop: int

    def __init__(self, minibatch: Minibatch) -> None:
        self.minibatch = minibatch


class ShardPasses(Bundle):
    """Takes any shard from its rows to its gradient by one span of the parameters."""

    shard: Shard
    steps: list[Task]
    gradients: Array  # the span that the steps write
    # Where a minibatch has several shards, a row for each, in which the span starts at `first`.
    kept: Array
    first: int

    def __init__(
        self, shard: Shard, steps: Sequence[Task], gradients: Array, kept: Array, span: slice
    ) -> None:
        self.shard, self.steps, self.gradients = shard, list(steps), gradients[span]
        self.kept, self.first = kept, span.start

    @compiled
    def run(self, number: int) -> None:
        shard, edges = self.shard, self.shard.minibatch.edges
        shard.number, shard.start, shard.stop = number, edges[number], edges[number + 1]
        if shard.start < shard.stop:
            for step in range(len(self.steps)):
                self.steps[step]()
            if len(self.kept):
                copy(self.kept[number][self.first :], self.gradients)


class Gathering(Bundle):
    """Fills a network's batch from the rollout."""

    shard: Shard
    batch: Batch
    # The network's view, in the rollout and in the batch, and the rollout's rows that it gets.
    # A trunk reads those where they lie, so then the target has no rows.
    source: Array
    target: Array
    rows: Array
    reads_states: bool  # besides, or for a critic that shares its batch
    # A recurrent network gets whole chunks, each with the memory that was stored at its start.
    is_recurrent: bool
    chunk_rows: Array
    memories: Array

    def __init__(self, shard: Shard, passes: Passes, rollout: Rollout) -> None:
        self.shard, self.batch, view = shard, passes.batch, passes.network.view
        self.source, self.target = getattr(rollout.rows, view), getattr(passes.batch, view)
        self.rows = np.zeros(len(self.target), np.int64)
        is_joined = any(isinstance(layer, JoinStates) for layer in passes.network.layers)
        self.reads_states = is_joined or passes.trunk is not None
        if passes.trunk:
            self.rows, self.target = passes.trunk.rows, self.target[:0]
        self.is_recurrent, self.chunk_rows = passes.network.is_recurrent, rollout.chunk_rows
        self.memories = rollout.memories.reshape(len(rollout.chunk_rows), -1)

    @compiled
    def run(self) -> None:
        shard, minibatch, batch = self.shard, self.shard.minibatch, self.batch
        chosen = minibatch.order[minibatch.epoch, shard.start : shard.stop]
        batch.n_rows = len(chosen)
        if self.reads_states:
            take_rows(batch.states, minibatch.rows.states, chosen)
        if not self.is_recurrent:
            copy(self.rows, chosen)
            take_rows(self.target, self.source, chosen[: len(self.target)])
            return
        # The shard's grid is some columns of the minibatch's, from `first` on.
        first, n_columns = shard.number * minibatch.chunks_in_a_shard, minibatch.n_chunks
        batch.n_sequences = width = min(minibatch.chunks_in_a_shard, n_columns - first)
        for row in range(len(chosen)):
            cell = minibatch.cells[minibatch.epoch, shard.start + row]
            batch.cells[row] = cell // n_columns * width + cell % n_columns - first
        first += minibatch.number * minibatch.most_chunks
        chunks = minibatch.chunks[minibatch.epoch, first : first + width]
        take_rows(batch.memory, self.memories, chunks)
        for step in range(batch.n_steps):
            for sequence in range(width):
                row, cell = self.chunk_rows[chunks[sequence], step], step * width + sequence
                self.rows[cell], batch.starts[cell] = row, minibatch.rows.starts[row]
        n_copied = min(len(self.target), batch.n_steps * width)
        take_rows(self.target, self.source, self.rows[:n_copied])
