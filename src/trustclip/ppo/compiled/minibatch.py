"""One network's part in a minibatch: its rows, its two passes and its step of Adam."""

from collections.abc import Sequence

import numpy as np
from numba.core import types

from trustclip.backends.cpu import adam, dense, lstm
from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import FLAT, ROWS, Routine, Task
from trustclip.backends.cpu.copying import copy, take_rows
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.layers import MLP
from trustclip.nn.lstm import LSTM
from trustclip.policies.compiled import MlpPolicy
from trustclip.policies.network import LSTM_TYPES, NETWORK_TYPES, Network, Recurrence, new_rows
from trustclip.ppo.order import Order, chunks_in_a_minibatch
from trustclip.ppo.rollout import Rollout, Rows

_ADAM_SETTINGS = types.UniTuple(types.float64, 5)


class Minibatch(Bundle):
    """Number `number` of epoch `epoch`, which is order[epoch, start:stop]. See `Order`."""

    rows: Rows
    order: Array
    bounds: Array
    chunks: Array
    cells: Array
    advantages: Array  # in `order`
    epoch: int
    number: int
    start: int
    stop: int
    # What Adam needs for its step.
    adam_step: int
    norm: float
    adam_settings: tuple[float, ...]

    def __init__(self, rows: Rows) -> None:
        self.rows, self.adam_settings = rows, (0.0,) * 5
        nothing = np.zeros((0, 0), np.int64)
        self.follow(Order(nothing, nothing), np.zeros((0, 0), np.float32))

    def follow(self, order: Order, advantages: Array) -> None:
        self.order, self.bounds, self.chunks, self.cells = order
        self.advantages = advantages


class Gathering(Bundle):
    """The minibatch's observations."""

    batch: Minibatch
    outputs: Array

    @compiled
    def forward(self) -> None:
        batch = self.batch
        take_rows(
            self.outputs, batch.rows.inputs, batch.order[batch.epoch, batch.start : batch.stop]
        )


class DensePasses(Bundle):
    """An MLP, after the stage that feeds it."""

    batch: Minibatch
    feed: Task
    network: Network
    grad_outputs: Array
    gradients: Array
    workspace: Array
    mlp_backward: Routine
    # Both are empty unless that stage learns.
    grad_inputs: Array
    feed_back: list[Task]

    def __init__(
        self, mlp: MLP, batch: Minibatch, stage: "Stage", trains_stage: bool = False
    ) -> None:
        self.batch, self.feed, self.network = batch, stage.forward, Network(mlp, stage.outputs)
        self.grad_outputs = new_rows(len(self.network.inputs), mlp.sizes[-1])
        self.gradients, self.workspace = mlp.gradients, dense.new_workspace(mlp.sizes, np.float32)
        self.mlp_backward = Routine.of(dense.mlp_backward, *NETWORK_TYPES, FLAT, ROWS, FLAT)
        self.grad_inputs, self.feed_back = new_rows(0, 0), []
        if trains_stage and not isinstance(stage, Gathering):
            self.grad_inputs, self.feed_back = stage.grad_outputs, [stage.backward]
        self.outputs: Array = self.network.outputs

    @compiled
    def forward(self) -> None:
        self.feed()
        self.network.forward(0, self.batch.stop - self.batch.start)

    @compiled
    def backward(self) -> None:
        network, n_rows = self.network, self.batch.stop - self.batch.start
        self.mlp_backward(
            network.parameters,
            network.widths,
            network.activation,
            network.inputs[:n_rows],
            network.hidden,
            self.grad_outputs,
            self.gradients,
            self.grad_inputs,
            self.workspace,
        )
        for stage in range(len(self.feed_back)):
            self.feed_back[stage]()


class LstmPasses(Bundle):
    """An LSTM over the minibatch's chunks, each from the memory that was stored at its start."""

    batch: Minibatch
    recurrence: Recurrence
    chunk_rows: Array
    memories: Array
    # The last minibatch may have fewer chunks, and so a grid of its own.
    is_short: bool
    short_starts: Array
    # A row for each of the minibatch's rows, and for each cell of its grid.
    outputs: Array
    grad_outputs: Array
    grad_cells: Array
    gradients: Array
    workspace: Array
    lstm_backward: Routine

    def __init__(
        self, layer: LSTM, first_column: int, batch: Minibatch, rollout: Rollout, k: int
    ) -> None:
        n_chunks, length = rollout.chunk_rows.shape
        self.batch, self.chunk_rows = batch, rollout.chunk_rows
        self.recurrence = Recurrence(
            layer, first_column, new_rows(length * k, layer.n_inputs), length
        )
        self.memories = rollout.memories.reshape(n_chunks, -1)
        self.short_starts = np.zeros((length, n_chunks % k), bool)
        self.outputs, self.grad_outputs, self.grad_cells = (
            new_rows(length * k, layer.size) for _ in range(3)
        )
        self.gradients = layer.gradients
        self.workspace = aligned_zeros(lstm.workspace_size(length, k, layer.size), np.float32)
        self.lstm_backward = Routine.of(lstm.lstm_backward, *LSTM_TYPES, FLAT, FLAT)

    @compiled
    def forward(self) -> None:
        batch, own, k = self.batch, self.recurrence, self.recurrence.starts.shape[1]
        chunks = batch.chunks[batch.epoch, batch.number * k : (batch.number + 1) * k]
        self.is_short = len(chunks) < k
        starts = self.short_starts if self.is_short else own.starts
        for column in range(len(chunks)):
            memory = self.memories[chunks[column]][own.first_column :]
            copy(own.state[column], memory[: own.state.shape[1]])
            for step in range(len(starts)):
                row = self.chunk_rows[chunks[column], step]
                copy(own.inputs[step * len(chunks) + column], batch.rows.inputs[row])
                starts[step, column] = batch.rows.starts[row]
        own.lstm_forward(own.parameters, own.inputs, starts, own.state, own.kept, own.outputs)
        take_rows(self.outputs, own.outputs, batch.cells[batch.epoch, batch.start : batch.stop])

    @compiled
    def backward(self) -> None:
        batch, own, grads = self.batch, self.recurrence, self.grad_cells
        for cell in range(len(grads)):
            for unit in range(grads.shape[1]):
                grads[cell, unit] = 0.0
        for row in range(batch.stop - batch.start):
            copy(grads[batch.cells[batch.epoch, batch.start + row]], self.grad_outputs[row])
        starts = self.short_starts if self.is_short else own.starts
        self.lstm_backward(
            own.parameters, own.inputs, starts, own.kept, grads, self.gradients, self.workspace
        )


class StatePasses(Bundle):
    """Puts each row's state after what the stage before gives for it."""

    batch: Minibatch
    feed: Task
    features: Array
    outputs: Array
    # These are empty unless that stage learns.
    grad_outputs: Array
    grad_features: Array
    feed_back: list[Task]

    def __init__(self, batch: Minibatch, stage: "Stage") -> None:
        self.batch, self.feed, self.features = batch, stage.forward, stage.outputs
        n_rows, width = len(stage.outputs), stage.outputs.shape[1] + batch.rows.states.shape[1]
        self.outputs = new_rows(n_rows, width)
        self.grad_outputs, self.grad_features, self.feed_back = new_rows(0, 0), new_rows(0, 0), []
        if not isinstance(stage, Gathering):
            self.grad_outputs = new_rows(n_rows, width)
            self.grad_features, self.feed_back = stage.grad_outputs, [stage.backward]

    @compiled
    def forward(self) -> None:
        batch = self.batch
        self.feed()
        for row in range(batch.stop - batch.start):
            state = batch.rows.states[batch.order[batch.epoch, batch.start + row]]
            copy(self.outputs[row], self.features[row])
            copy(self.outputs[row][self.features.shape[1] :], state)

    @compiled
    def backward(self) -> None:
        for row in range(len(self.grad_features)):
            copy(self.grad_features[row], self.grad_outputs[row][: self.features.shape[1]])
        for stage in range(len(self.feed_back)):
            self.feed_back[stage]()


Stage = Gathering | DensePasses | LstmPasses | StatePasses


def passes_of(policy: MlpPolicy, network: MLP, rollout: Rollout, batch: Minibatch) -> DensePasses:
    """The actor's or the critic's stages, from the rollout's rows to its outputs."""
    front, first_column = policy.front_of(network)
    k = chunks_in_a_minibatch(rollout, policy.config)
    stage: Stage
    if isinstance(front, LSTM):
        stage = LstmPasses(front, first_column, batch, rollout, k)
    else:
        stage = Gathering()
        stage.batch = batch
        stage.outputs = new_rows(k * rollout.chunk_rows.shape[1], policy.input_size)
        stage = DensePasses(front, batch, stage) if front else stage
    if network is policy.critic and policy.state_size:
        stage = StatePasses(batch, stage)
    return DensePasses(network, batch, stage, policy.trains_its_front(network))


class Descent(Bundle):
    """Adam on one core's share of the flat buffers."""

    batch: Minibatch
    parameters: Array
    gradients: Array
    mean: Array
    square: Array
    squares: float  # of its gradients
    squared_norm: Routine
    adam_step: Routine

    def __init__(self, flat: Sequence[Array], batch: Minibatch) -> None:
        self.batch, (self.parameters, self.gradients, self.mean, self.square) = batch, flat
        self.squared_norm = Routine.of(adam.squared_norm, FLAT)
        self.adam_step = Routine.of(
            adam.adam_step, FLAT, FLAT, FLAT, FLAT, types.int64, types.float64, _ADAM_SETTINGS
        )

    @compiled
    def measure(self) -> None:
        self.squares = self.squared_norm(self.gradients)

    @compiled
    def step(self) -> None:
        batch = self.batch
        self.adam_step(
            self.parameters,
            self.gradients,
            self.mean,
            self.square,
            batch.adam_step,
            batch.norm,
            batch.adam_settings,
        )
