"""Which minibatch an update is at, and its rows as a network reads them."""

import numpy as np

from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.copying import copy, take_rows
from trustclip.backends.tensors import Array
from trustclip.policies.layers.base import Batch
from trustclip.policies.layers.network import Passes
from trustclip.ppo.minibatches import Order
from trustclip.ppo.rollout import Columns, Rollout


class Minibatch(Bundle):
    """Number `number` of epoch `epoch`, which is order[epoch, start:stop]. See `Order`."""

    rows: Columns
    order: Array
    bounds: Array
    chunks: Array
    cells: Array
    advantages: Array  # laid out like `order`
    epoch: int
    number: int
    start: int
    stop: int

    def __init__(self, rows: Columns) -> None:
        self.rows, nothing = rows, np.zeros((0, 0), np.int64)
        self.follow(Order(nothing, nothing), np.zeros((0, 0), np.float32))

    def follow(self, order: Order, advantages: Array) -> None:
        self.order, self.bounds, self.chunks, self.cells = order
        self.advantages = advantages


class Gathering(Bundle):
    """Fills a network's batch from the rollout."""

    minibatch: Minibatch
    batch: Batch
    # The network's view, in the rollout and in the batch.
    source: Array
    target: Array
    # A recurrent network gets whole chunks, each with the memory that was stored at its start.
    is_recurrent: bool
    chunk_rows: Array
    memories: Array

    def __init__(self, minibatch: Minibatch, passes: Passes, rollout: Rollout) -> None:
        self.minibatch, self.batch, view = minibatch, passes.batch, passes.network.view
        self.source, self.target = getattr(rollout.rows, view), getattr(passes.batch, view)
        self.is_recurrent, self.chunk_rows = passes.network.is_recurrent, rollout.chunk_rows
        self.memories = rollout.memories.reshape(len(rollout.chunk_rows), -1)

    @compiled
    def run(self) -> None:
        minibatch, batch, k = self.minibatch, self.batch, len(self.batch.memory)
        epoch, start, stop = minibatch.epoch, minibatch.start, minibatch.stop
        batch.n_rows = stop - start
        take_rows(batch.states, minibatch.rows.states, minibatch.order[epoch, start:stop])
        if not self.is_recurrent:
            take_rows(self.target, self.source, minibatch.order[epoch, start:stop])
            return
        chunks = minibatch.chunks[epoch, minibatch.number * k : (minibatch.number + 1) * k]
        batch.n_sequences = len(chunks)  # the last minibatch may have fewer
        copy(batch.cells, minibatch.cells[epoch, start:stop])
        take_rows(batch.memory, self.memories, chunks)
        for step in range(batch.n_steps):
            for sequence in range(len(chunks)):
                row, cell = self.chunk_rows[chunks[sequence], step], step * len(chunks) + sequence
                copy(self.target[cell], self.source[row])
                batch.starts[cell] = minibatch.rows.starts[row]
