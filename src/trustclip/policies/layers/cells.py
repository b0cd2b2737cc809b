"""Picks a batch's rows out of its grid, for a network without memory beside one that has it."""

from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.copying import spread_rows, take_rows
from trustclip.backends.tensors import Array
from trustclip.nn.relevance import Rule
from trustclip.policies.layers.base import Batch, Layer, TorchBatch, new_rows


class CellsForward(Bundle):
    """Takes the rows from the cells."""

    batch: Batch
    inputs: Array
    outputs: Array

    def __init__(self, batch: Batch, inputs: Array) -> None:
        self.batch, self.inputs, self.outputs = batch, inputs, new_rows(*inputs.shape)

    @compiled
    def run(self, n_rows: int) -> None:
        take_rows(self.outputs, self.inputs, self.batch.cells[:n_rows])


class CellsBackward(Bundle):
    """Gives the other cells no gradient."""

    batch: Batch
    grad_inputs: Array
    grad_outputs: Array

    def __init__(self, batch: Batch, grad_inputs: Array) -> None:
        self.batch, self.grad_inputs = batch, grad_inputs
        self.grad_outputs = new_rows(*grad_inputs.shape)

    @compiled
    def run(self, n_rows: int) -> None:
        spread_rows(self.grad_inputs, self.grad_outputs, self.batch.cells[:n_rows])


class TakeCells(Layer):
    """A trunk that feeds an LSTM gives features for every cell, to both networks."""

    is_recurrent = True

    def forward_pass(self, batch: Batch, inputs: Array) -> CellsForward:
        return CellsForward(batch, inputs)

    def backward_pass(self, forward: Any, grad_inputs: Array, gradients: Array) -> CellsBackward:
        return CellsBackward(forward.batch, grad_inputs)

    def torch_forward(self, batch: TorchBatch, inputs: Any) -> Any:
        return inputs  # on torch, the learner picks its rows from the networks' results

    def relevance(self, forward: Any, relevance: Array, rule: Rule) -> Array:
        """All of it belongs to the last step."""
        return np.pad(relevance, [(forward.batch.n_steps - 1, 0), (0, 0)])

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        return [inputs]
