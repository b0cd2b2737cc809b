"""Puts the critic's own view after the features that it has made of the actor's."""

from typing import Any

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.tensors import Array
from trustclip.policies.layers.base import Batch, Layer, TorchBatch, new_rows


class JoinForward(Bundle):
    """Copies both into one row."""

    inputs: Array
    states: Array
    outputs: Array

    def __init__(self, inputs: Array, states: Array) -> None:
        self.inputs, self.states = inputs, states
        self.outputs = new_rows(len(inputs), inputs.shape[1] + states.shape[1])

    @compiled
    def run(self, n_rows: int) -> None:
        for row in range(n_rows):
            copy(self.outputs[row], self.inputs[row])
            copy(self.outputs[row][self.inputs.shape[1] :], self.states[row])


class JoinBackward(Bundle):
    """Passes on the features' part of the gradient."""

    grad_inputs: Array
    grad_outputs: Array

    def __init__(self, forward: JoinForward, grad_inputs: Array) -> None:
        self.grad_inputs, self.grad_outputs = grad_inputs, new_rows(*forward.outputs.shape)

    @compiled
    def run(self, n_rows: int) -> None:
        for row in range(n_rows):
            copy(self.grad_inputs[row], self.grad_outputs[row][: self.grad_inputs.shape[1]])


class JoinStates(Layer):
    """It is never explained or exported: an observation alone gives such a critic no value."""

    def forward_pass(self, batch: Batch, inputs: Array) -> JoinForward:
        return JoinForward(inputs, batch.states)

    def backward_pass(self, forward: Any, grad_inputs: Array, gradients: Array) -> JoinBackward:
        return JoinBackward(forward, grad_inputs)

    def torch_forward(self, batch: TorchBatch, inputs: Any) -> Any:
        import torch

        return torch.cat([inputs, batch.states.to(inputs)], dim=1)
