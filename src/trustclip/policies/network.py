"""The built-in layers, bound to arrays so that kernels can run them."""

import numpy as np
from numba.core import types

from trustclip.backends.cpu import dense, lstm
from trustclip.backends.cpu.activations import ACTIVATIONS
from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import FLAT, ROWS, Routine, Task
from trustclip.backends.cpu.copying import copy
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.layers import MLP
from trustclip.nn.lstm import LSTM

NETWORK_TYPES = (FLAT, types.int64[::1], types.int64, ROWS, types.float32[:, :, ::1], ROWS)
"""Of the arguments that `mlp_forward` and `mlp_backward` start with."""
LSTM_TYPES = (FLAT, ROWS, types.boolean[:, ::1], ROWS, ROWS)
"""The same for `lstm_forward` and `lstm_backward`."""


def new_rows(n_rows: int, width: int) -> Array:
    return aligned_zeros(n_rows * width, np.float32).reshape(n_rows, width)


class Network(Bundle):
    """An MLP on a batch of rows."""

    parameters: Array
    widths: Array
    activation: int
    inputs: Array
    hidden: Array
    outputs: Array
    mlp_forward: Routine
    feeders: list[Task]  # what fills all of `inputs`, if they are not observations
    wanted: Array

    def __init__(self, mlp: MLP, inputs: Array, feeder: Task | None = None) -> None:
        self.parameters, self.widths = mlp.parameters, np.array(mlp.sizes, np.int64)
        self.activation, self.inputs = ACTIVATIONS.index(mlp.activation), inputs
        self.hidden = dense.new_hidden(mlp.sizes, self.activation, len(inputs), np.float32)
        self.outputs = new_rows(len(inputs), mlp.sizes[-1])
        self.mlp_forward = Routine.of(dense.mlp_forward, *NETWORK_TYPES)
        self.feeders, self.wanted = [feeder] if feeder else [], np.ones(len(inputs), bool)

    def features(self) -> Array:
        """What the last layer is given."""
        layers = [self.inputs, *dense.hidden_outputs(self.widths.tolist(), self.hidden)]
        return layers[-1][: len(self.inputs)]

    @compiled
    def forward(self, start: int, stop: int) -> None:
        inputs, outputs = self.inputs[start:stop], self.outputs[start:stop]
        self.mlp_forward(
            self.parameters, self.widths, self.activation, inputs, self.hidden, outputs
        )

    @compiled
    def run(self) -> None:
        """Forward on the `wanted` rows."""
        for feeder in range(len(self.feeders)):
            self.feeders[feeder]()
        start = 0
        for row in range(len(self.wanted) + 1):
            if row == len(self.wanted) or not self.wanted[row]:
                self.forward(start, row)
                start = row + 1


class WithState(Bundle):
    """The critic's inputs where it is shown a game's state: its features, and then that."""

    features: Array
    states: Array
    outputs: Array
    feeders: list[Task]

    def __init__(self, features: Array, states: Array, feeder: Task | None = None) -> None:
        self.features, self.states, self.feeders = features, states, [feeder] if feeder else []
        self.outputs = new_rows(len(features), features.shape[1] + states.shape[1])

    @compiled
    def run(self) -> None:
        for feeder in range(len(self.feeders)):
            self.feeders[feeder]()
        for row in range(len(self.outputs)):
            copy(self.outputs[row], self.features[row])
            copy(self.outputs[row][self.features.shape[1] :], self.states[row])


class Recurrence(Bundle):
    """An LSTM on up to (n_steps, n_rows) inputs. Its memory is some columns of a policy's."""

    parameters: Array
    inputs: Array
    starts: Array
    state: Array
    kept: Array
    outputs: Array
    lstm_forward: Routine
    first_column: int
    # For `step`. With no rows in `next_memory`, the step leaves no trace.
    memory: Array
    next_memory: Array

    def __init__(self, layer: LSTM, first_column: int, inputs: Array, n_steps: int = 1) -> None:
        n_rows = len(inputs) // n_steps
        self.parameters, self.inputs, self.first_column = layer.parameters, inputs, first_column
        self.starts, self.state = (
            np.zeros((n_steps, n_rows), bool),
            new_rows(n_rows, 2 * layer.size),
        )
        self.kept = new_rows(len(inputs), lstm.KEPT_BLOCKS * layer.size)
        self.outputs = new_rows(len(inputs), layer.size)
        self.lstm_forward = Routine.of(lstm.lstm_forward, *LSTM_TYPES, ROWS)
        self.memory = self.next_memory = new_rows(0, 0)

    @compiled
    def step(self) -> None:
        state, first = self.state, self.first_column
        for row in range(len(state)):
            copy(state[row], self.memory[row][first : first + state.shape[1]])
        self.lstm_forward(self.parameters, self.inputs, self.starts, state, self.kept, self.outputs)
        for row in range(len(self.next_memory)):
            copy(self.next_memory[row][first:], state[row])
