"""One LSTM layer, as `torch.nn.LSTM`, whose memory can be cleared at any step of any sequence."""

import copy as copying
from typing import Any, Self

import numpy as np
from numba.core import types

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import FLAT, ROWS, Routine
from trustclip.backends.cpu.loops.copying import copy, spread_rows, take_rows
from trustclip.backends.cpu.networks import lstm
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.relevance import STABILISER, Rule
from trustclip.policies.layers.base import Batch, Layer, TorchBatch, new_rows

# Of the arguments that `lstm_forward` and `lstm_backward` start with.
_TYPES = (FLAT, ROWS, types.boolean[::1], types.int64, ROWS, ROWS)


class LstmForward(Bundle):
    """Steps through the batch's grid, and keeps the gates of every cell."""

    batch: Batch
    parameters: Array
    inputs: Array
    first_column: int  # of its part of the batch's memory
    writes_memory: bool
    state: Array
    kept: Array
    cell_outputs: Array
    outputs: Array
    lstm_forward: Routine

    def __init__(self, layer: "LSTM", batch: Batch, inputs: Array) -> None:
        self.batch, self.parameters, self.inputs = batch, layer.parameters, inputs
        self.first_column, self.writes_memory = layer.first_column, layer.memory_size > 0
        self.state = new_rows(len(batch.memory), 2 * layer.n_units)
        self.kept = new_rows(len(inputs), lstm.KEPT_BLOCKS * layer.n_units)
        self.cell_outputs, self.outputs = (new_rows(len(inputs), layer.n_units) for _ in range(2))
        self.lstm_forward = Routine.of(lstm.lstm_forward, *_TYPES, ROWS)

    @compiled
    def run(self, n_rows: int) -> None:
        batch, state, first = self.batch, self.state, self.first_column
        n_sequences, outputs = batch.n_sequences, self.cell_outputs
        for sequence in range(n_sequences):
            copy(state[sequence], batch.memory[sequence][first : first + state.shape[1]])
        inputs = self.inputs[: batch.n_steps * n_sequences]
        self.lstm_forward(
            self.parameters, inputs, batch.starts, n_sequences, state, self.kept, outputs
        )
        take_rows(self.outputs, outputs, batch.cells[:n_rows])
        if self.writes_memory:
            for sequence in range(n_sequences):
                copy(batch.next_memory[sequence][first:], state[sequence])


class LstmBackward(Bundle):
    """Backpropagation through time, as far as the start of the grid."""

    forward: LstmForward
    grad_outputs: Array
    grad_cells: Array
    gradients: Array
    grad_inputs: Array
    workspace: Array
    lstm_backward: Routine

    def __init__(self, forward: LstmForward, grad_inputs: Array, gradients: Array) -> None:
        batch, shape = forward.batch, forward.outputs.shape
        self.forward, self.grad_inputs, self.gradients = forward, grad_inputs, gradients
        self.grad_outputs, self.grad_cells = new_rows(*shape), new_rows(*shape)
        size = lstm.workspace_size(batch.n_steps, len(batch.memory), shape[1], grad_inputs.shape[1])
        self.workspace = aligned_zeros(size, np.float32)
        self.lstm_backward = Routine.of(lstm.lstm_backward, *_TYPES, FLAT, ROWS, FLAT)

    @compiled
    def run(self, n_rows: int) -> None:
        forward, batch, grads = self.forward, self.forward.batch, self.grad_cells
        spread_rows(grads, self.grad_outputs, batch.cells[:n_rows])
        self.lstm_backward(
            forward.parameters,
            forward.inputs[: batch.n_steps * batch.n_sequences],
            batch.starts,
            batch.n_sequences,
            forward.kept,
            grads,
            self.gradients,
            self.grad_inputs,
            self.workspace,
        )


class LSTM(Layer):
    """Its memory is its output and then its cell state."""

    is_recurrent = True

    def __init__(self, name: str, n_inputs: int, n_units: int, first_column: int = 0) -> None:
        """Its memory is the policy's from `first_column` on."""
        self.name = name
        self.n_inputs, self.n_units = n_inputs, n_units
        self.size = (n_inputs + n_units + 2) * 4 * n_units
        self.bytes_per_row = 64 * n_units
        self.first_column, self.memory_size = first_column, 2 * n_units

    def shared(self) -> Self:
        """The same layer for a second network, which neither trains it nor writes its memory."""
        twin = copying.copy(self)
        twin.size, twin.memory_size, twin.is_borrowed = 0, 0, True
        return twin

    def layers(self, flat: Array | None = None) -> list[tuple[Array, Array]]:
        """Views of the (weight, bias) for the inputs, and of those for the memory."""
        rows = (self.parameters if flat is None else flat).reshape(-1, 4 * self.n_units)
        return [(part[:-1], part[-1]) for part in np.split(rows, [self.n_inputs + 1])]

    def tensors(self, flat: Array) -> dict[str, Array]:
        (wx, bx), (wh, bh) = self.layers(flat)
        return {"weight_ih": wx.T, "bias_ih": bx, "weight_hh": wh.T, "bias_hh": bh}

    def initialise(self, rng: np.random.Generator) -> None:
        self.parameters[:] = rng.uniform(-(self.n_units**-0.5), self.n_units**-0.5, self.size)

    def forward_pass(self, batch: Batch, inputs: Array) -> LstmForward:
        return LstmForward(self, batch, inputs)

    def backward_pass(self, forward: Any, grad_inputs: Array, gradients: Array) -> LstmBackward:
        return LstmBackward(forward, grad_inputs, gradients)

    def torch_module(self, nn: Any) -> Any:
        return nn.LSTMCell(self.n_inputs, self.n_units)

    def torch_forward(self, batch: TorchBatch, inputs: Any) -> Any:
        import torch

        if self.is_borrowed:
            return batch.lent[self.name].detach()
        cell, starts, outputs = batch.modules[self.name], batch.starts, []
        state = batch.memory[:, self.first_column :][:, : self.memory_size].chunk(2, dim=1)
        for step, rows in enumerate([inputs] if starts is None else inputs.chunk(len(starts))):
            if starts is not None:
                state = [each.masked_fill(starts[step, :, None], 0) for each in state]
            state = cell(rows, tuple(state))
            outputs.append(state[0])
        batch.next_memory += state
        batch.lent[self.name] = torch.cat(outputs)
        return batch.lent[self.name]

    def relevance(self, forward: Any, relevance: Array, rule: Rule) -> Array:
        """From the last step of one sequence to the inputs of all its steps.

        As in Arras et al. 2017 (arXiv:1706.07206), a gate takes none: it all goes to the signal.
        """
        x = forward.inputs[: forward.batch.n_steps]
        kept = forward.kept.reshape(-1, lstm.KEPT_BLOCKS, 1, self.n_units).astype(float)
        (wx, bx), (wh, bh) = self.layers()
        signal = slice(lstm.CELL * self.n_units, (lstm.CELL + 1) * self.n_units)
        weight, bias = np.vstack([wx, wh])[:, signal], (bx + bh)[signal]
        by_step = np.zeros(x.shape)
        for step in reversed(range(len(x))):
            i, f, g, _, old_h, old_c, _ = kept[step]
            c = f * old_c + i * g
            rate = relevance / (c + np.where(c >= 0, STABILISER, -STABILISER))
            shared = rule(np.hstack([x[[step]], old_h]), weight, bias, rate * i * g)
            by_step[step] = shared[0, : self.n_inputs]
            relevance = shared[:, self.n_inputs :] + rate * f * old_c
        return by_step

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        size, (for_inputs, for_memory) = self.n_units, self.layers()
        old_h, old_c = (graph.span(memory, self.first_column + at, size) for at in (0, size))
        from_memory = graph.op("Gemm", old_h, *for_memory)
        gates = graph.op("Add", graph.op("Gemm", inputs, *for_inputs), from_memory)
        i, f, g, o = (
            graph.op(squash, graph.span(gates, block * size, size))
            for block, squash in enumerate(["Sigmoid", "Sigmoid", "Tanh", "Sigmoid"])
        )
        c = graph.op("Add", graph.op("Mul", f, old_c), graph.op("Mul", i, g))
        h = graph.op("Mul", o, graph.op("Tanh", c))
        return [h, h, c] if self.memory_size else [h]
