"""Dense layers with an activation between them."""

from typing import Any

import numpy as np
from numba.core import types

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import FLAT, ROWS, Routine
from trustclip.backends.cpu.networks import dense
from trustclip.backends.cpu.networks.activations import ACTIVATIONS, LEAK
from trustclip.backends.tensors import Array
from trustclip.nn.layers import MLP, n_parameters
from trustclip.nn.relevance import Rule
from trustclip.policies.layers.base import Batch, Layer, named_pairs, new_rows

# Of the arguments that `mlp_forward` and `mlp_backward` start with.
_TYPES = (FLAT, types.int64[::1], types.int64, ROWS, types.float32[:, :, ::1], ROWS)


class DenseForward(Bundle):
    parameters: Array
    widths: Array
    activation: int
    inputs: Array
    hidden: Array
    outputs: Array
    mlp_forward: Routine

    def __init__(self, mlp: MLP, inputs: Array) -> None:
        self.parameters, self.widths = mlp.parameters, np.array(mlp.sizes, np.int64)
        self.activation, self.inputs = ACTIVATIONS.index(mlp.activation), inputs
        self.hidden = dense.new_hidden(mlp.sizes, self.activation, len(inputs), np.float32)
        self.outputs = new_rows(len(inputs), mlp.sizes[-1])
        self.mlp_forward = Routine.of(dense.mlp_forward, *_TYPES)

    def layer_inputs(self) -> list[Array]:
        """What each linear layer is given."""
        hidden = dense.hidden_outputs(self.widths.tolist(), self.hidden)
        return [self.inputs, *(each[: len(self.inputs)] for each in hidden)]

    @compiled
    def run(self, n_rows: int) -> None:
        inputs = self.inputs[:n_rows]
        self.mlp_forward(
            self.parameters, self.widths, self.activation, inputs, self.hidden, self.outputs
        )


class DenseBackward(Bundle):
    forward: DenseForward
    grad_outputs: Array
    gradients: Array
    grad_inputs: Array
    workspace: Array
    mlp_backward: Routine

    def __init__(self, forward: DenseForward, grad_inputs: Array, gradients: Array) -> None:
        self.forward, self.grad_inputs, self.gradients = forward, grad_inputs, gradients
        self.grad_outputs = new_rows(*forward.outputs.shape)
        self.workspace = dense.new_workspace(forward.widths.tolist(), np.float32)
        self.mlp_backward = Routine.of(dense.mlp_backward, *_TYPES, FLAT, ROWS, FLAT)

    @compiled
    def run(self, n_rows: int) -> None:
        forward = self.forward
        self.mlp_backward(
            forward.parameters,
            forward.widths,
            forward.activation,
            forward.inputs[:n_rows],
            forward.hidden,
            self.grad_outputs,
            self.gradients,
            self.grad_inputs,
            self.workspace,
        )


class Dense(MLP, Layer):
    def __init__(self, name: str, sizes: list[int], activation: str, gain: float | None) -> None:
        """Weights start orthogonal, with `gain` in the last layer, or with None as torch's do."""
        super().__init__(sizes, activation, _is_blank=True)
        self.name, self._gain = name, gain
        self.size, self.bytes_per_row = n_parameters(sizes), 4 * sum(sizes[1:-1])

    def attach(self, parameters: Array) -> None:
        self._parameters = parameters

    def named(self, flat: Array) -> dict[str, Array]:
        return named_pairs(self.name, self.layers(flat))

    def initialise(self, rng: np.random.Generator) -> None:
        if self._gain is not None:
            self.start_orthogonal(self._gain, rng)
            return
        for weight, bias in self.layers():
            for array in weight, bias:
                array[...] = rng.uniform(-(len(weight) ** -0.5), len(weight) ** -0.5, array.shape)

    def forward_pass(self, batch: Batch, inputs: Array) -> DenseForward:
        return DenseForward(self, inputs)

    def backward_pass(self, forward: Any, grad_inputs: Array, gradients: Array) -> DenseBackward:
        return DenseBackward(forward, grad_inputs, gradients)

    def relevance(
        self, forward: Any, relevance: Array, rule: Rule, contrast: Array | None = None
    ) -> Array:
        """With a `contrast`, the relevance is that of this weighted sum of the outputs."""
        layers = self.layers()
        if contrast is not None:  # folded in, so that every rule ignores a shift of all logits
            weight, bias = layers.pop()
            layers.append((weight @ contrast[:, None], bias @ contrast[:, None]))
        for x, layer in zip(forward.layer_inputs()[::-1], layers[::-1], strict=True):
            relevance = rule(x[:1], *layer, relevance)
        return relevance

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        first, *others = self.layers()
        value = graph.op("Gemm", inputs, *first)
        for weight, bias in others:
            value = graph.op("Gemm", _activated(graph, self.activation, value), weight, bias)
        return [value]


def _activated(graph: Any, activation: str, value: str) -> Any:
    if activation == "leaky_relu":
        return graph.op("LeakyRelu", value, alpha=LEAK)
    if activation != "gelu":
        return graph.op(activation.capitalize(), value)
    erf = graph.op("Erf", graph.op("Mul", value, np.float32(0.5**0.5)))
    half = graph.op("Mul", value, np.float32(0.5))
    return graph.op("Mul", half, graph.op("Add", erf, np.float32(1)))
