"""An elementwise activation. Between two dense layers, their `DenseStack` runs it."""

from typing import Any

import numpy as np
from numba.core import types

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import ROWS, Routine
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.cpu.networks import activations
from trustclip.backends.cpu.networks.activations import ACTIVATIONS, LEAK, STEP
from trustclip.backends.cpu.vectors.memory import address
from trustclip.backends.tensors import Array
from trustclip.policies.layers.base import Batch, Layer, new_rows

_TORCH_NAMES = dict(zip(ACTIVATIONS, ["Tanh", "ReLU", "LeakyReLU", "ELU", "GELU"], strict=True))


@kernel
def _activate(function: int, values: Array, slopes: Array) -> None:
    activations.activate(function, address(values), address(slopes), values.size)


@kernel
def _through(function: int, outputs: Array, slopes: Array, grads: Array) -> None:
    addresses = address(outputs), address(slopes), address(grads)
    activations.through_activation(function, *addresses, grads.size)


def _padded_like(rows: Array) -> Array:
    """The kernels work in whole steps, so they need room past the last row."""
    return new_rows(len(rows) + STEP, rows.shape[1])[: len(rows)]


class ActivationForward(Bundle):
    """Activates a copy of its inputs."""

    function: int
    inputs: Array
    outputs: Array
    slopes: Array
    activate: Routine

    def __init__(self, function: str, inputs: Array) -> None:
        self.function = ACTIVATIONS.index(function)
        self.inputs = inputs
        self.outputs, self.slopes = _padded_like(inputs), _padded_like(inputs)
        self.activate = Routine.of(_activate, types.int64, ROWS, ROWS)

    @compiled
    def run(self, n_rows: int) -> None:
        copy(self.outputs, self.inputs[:n_rows])
        self.activate(self.function, self.outputs[:n_rows], self.slopes)


class ActivationBackward(Bundle):
    """Multiplies the gradient by the activation's slopes."""

    forward: ActivationForward
    grad_inputs: Array
    grad_outputs: Array
    through: Routine

    def __init__(self, forward: ActivationForward, grad_inputs: Array) -> None:
        self.forward = forward
        self.grad_inputs, self.grad_outputs = grad_inputs, _padded_like(grad_inputs)
        self.through = Routine.of(_through, types.int64, ROWS, ROWS, ROWS)

    @compiled
    def run(self, n_rows: int) -> None:
        forward, grads = self.forward, self.grad_outputs[:n_rows]
        self.through(forward.function, forward.outputs, forward.slopes, grads)
        copy(self.grad_inputs, grads)


class Activation(Layer):
    """One of `ACTIVATIONS`. Relevance passes through it unchanged."""

    def __init__(self, name: str, function: str) -> None:
        self.name = name
        self.function = function

    def forward_pass(self, batch: Batch, inputs: Array) -> ActivationForward:
        return ActivationForward(self.function, inputs)

    def backward_pass(self, forward: Any, grad_inputs: Array, gradients: Array) -> Any:
        return ActivationBackward(forward, grad_inputs)

    def torch_module(self, nn: Any) -> Any:
        return getattr(nn, _TORCH_NAMES[self.function])()

    def relevance(self, forward: Any, relevance: Array, rule: Any) -> Array:
        return relevance

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        if self.function == "leaky_relu":
            return [graph.op("LeakyRelu", inputs, alpha=LEAK)]
        if self.function != "gelu":
            return [graph.op(self.function.capitalize(), inputs)]
        erf = graph.op("Erf", graph.op("Mul", inputs, np.float32(0.5**0.5)))
        half = graph.op("Mul", inputs, np.float32(0.5))
        return [graph.op("Mul", half, graph.op("Add", erf, np.float32(1)))]
