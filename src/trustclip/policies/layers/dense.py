"""A dense layer. The compiled engine runs a row of them, with their activations, as one pass."""

from itertools import accumulate
from typing import Any

import numpy as np
from numba.core import types

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import FLAT, ROWS, Routine
from trustclip.backends.cpu.networks import dense
from trustclip.backends.cpu.networks.activations import ACTIVATIONS
from trustclip.backends.tensors import Array
from trustclip.nn.initial import orthogonal
from trustclip.nn.relevance import Rule
from trustclip.policies.layers.activation import Activation
from trustclip.policies.layers.base import Batch, Layer, new_rows

# Of the arguments that `mlp_forward` and `mlp_backward` start with.
_TYPES = (FLAT, types.int64[::1], types.int64, ROWS, types.float32[:, :, ::1], ROWS)


class DenseForward(Bundle):
    """A stack's forward pass, which keeps its hidden outputs."""

    parameters: Array
    widths: Array
    activation: int
    inputs: Array
    hidden: Array
    outputs: Array
    mlp_forward: Routine

    def __init__(self, stack: "DenseStack", inputs: Array) -> None:
        self.parameters = stack.parameters
        self.widths = np.array(stack.sizes, np.int64)
        self.activation = ACTIVATIONS.index(stack.activation)
        self.inputs = inputs
        self.hidden = dense.new_hidden(stack.sizes, self.activation, len(inputs), np.float32)
        self.outputs = new_rows(len(inputs), stack.sizes[-1])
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
    """A stack's backward pass."""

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


class Dense(Layer):
    """x @ weight + bias. Its compiled passes and its relevance are those of its `DenseStack`."""

    def __init__(self, name: str, n_inputs: int, n_outputs: int, gain: float | None) -> None:
        """The weight starts orthogonal, times `gain`. With None it starts as torch's does."""
        self.name = name
        self.n_inputs, self.n_outputs = n_inputs, n_outputs
        self.size = (n_inputs + 1) * n_outputs
        self._gain = gain

    def weight_and_bias(self, flat: Array) -> tuple[Array, Array]:
        rows = flat.reshape(-1, self.n_outputs)
        return rows[:-1], rows[-1]

    def tensors(self, flat: Array) -> dict[str, Array]:
        weight, bias = self.weight_and_bias(flat)
        return {"weight": weight.T, "bias": bias}

    def initialise(self, rng: np.random.Generator) -> None:
        if self._gain is None:
            self.parameters[:] = rng.uniform(-(self.n_inputs**-0.5), self.n_inputs**-0.5, self.size)
        else:
            weight, _ = self.weight_and_bias(self.parameters)
            weight[...] = self._gain * orthogonal(self.n_inputs, self.n_outputs, rng)

    def torch_module(self, nn: Any) -> Any:
        return nn.Linear(self.n_inputs, self.n_outputs)

    def torch_initialise(self, nn: Any, module: Any) -> None:
        if self._gain is not None:
            nn.init.orthogonal_(module.weight, self._gain)
            nn.init.zeros_(module.bias)

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        return [graph.op("Gemm", inputs, *self.weight_and_bias(self.parameters))]


class DenseStack(Layer):
    """Dense layers with one activation between them, as one kernel call each way.

    That saves calls, which count in a small network, and keeps blocks of rows in the cache.
    """

    def __init__(self, denses: list[Dense], activation: str = ACTIVATIONS[0]) -> None:
        self.denses = denses
        self.activation = activation
        self.name = denses[0].name
        self.sizes = [denses[0].n_inputs, *(each.n_outputs for each in denses)]
        self.size = sum(each.size for each in denses)
        self.bytes_per_row = 4 * sum(self.sizes[1:-1])

    def parts(self, flat: Array) -> list[tuple[Layer, Array]]:
        ends = accumulate(each.size for each in self.denses)
        pairs = zip(self.denses, ends, strict=True)
        return [(each, flat[end - each.size : end]) for each, end in pairs]

    def layers(self) -> list[tuple[Array, Array]]:
        """Views of each (inputs, outputs) weight and its bias."""
        return [each.weight_and_bias(each.parameters) for each in self.denses]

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


def stacked(layers: list[Layer]) -> list[Layer]:
    """The layers as the compiled engine runs them: each dense one is in a `DenseStack`."""
    stages: list[Layer] = []
    for layer in layers:
        match [*stages[-2:], layer]:
            case [DenseStack() as stack, Activation(function=function), Dense() as last] if (
                len(stack.denses) == 1 or function == stack.activation
            ):
                stages[-2:] = [DenseStack([*stack.denses, last], function)]
            case _:
                stages.append(DenseStack([layer]) if isinstance(layer, Dense) else layer)
    return stages
