"""Dense layers and activations."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trustclip.backends.cpu.networks import dense
from trustclip.backends.cpu.networks.activations import ACTIVATIONS
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.initial import orthogonal
from trustclip.nn.module import Module, fitted
from trustclip.nn.relevance import Rule

_NO_FORWARD = "this needs a forward() before it"


class MLP(Module):
    """Linear layers with an activation between them, as one kernel call each way.

    Weights start orthogonal, with gain sqrt(2), or `output_gain` in the last layer. With
    `input_gradient=False`, `backward` skips that product and gives an empty array. The activation
    is tanh, relu, leaky_relu, elu or gelu; gelu is good to 1e-7, in float64 too.

    Args:
        sizes: the widths of the input, of each hidden layer and of the output.
        rng: a generator or a seed, for the first weights.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "tanh",
        *,
        output_gain: float = 1.0,
        input_gradient: bool = True,
        rng: np.random.Generator | int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(f"sizes must be two or more positive widths, not {sizes}")
        if activation not in ACTIVATIONS or np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(
                f"activation must be one of {ACTIVATIONS}, and dtype float32 or float64"
            )
        self.sizes, self.activation = tuple(map(int, sizes)), activation
        self._widths = np.array(self.sizes, np.int64)
        self._activation, self._input_gradient = ACTIVATIONS.index(activation), input_gradient
        self._input: Array | None = None
        self._hidden = self._workspace = np.zeros((0, 0, 0), dtype)
        size = sum((n_in + 1) * n_out for n_in, n_out in pairwise(self.sizes))
        self._parameters, self._gradients = aligned_zeros(size, dtype), aligned_zeros(size, dtype)
        rng = np.random.default_rng(rng)
        for index, (weight, _) in enumerate(self.layers(), start=2):
            gain = output_gain if index == len(self.sizes) else math.sqrt(2)
            weight[...] = gain * orthogonal(len(weight), weight.shape[1], rng)

    @property
    def parameters(self) -> Array:
        """All the weights and biases, as one flat array."""
        return self._parameters

    @parameters.setter
    def parameters(self, given: Array) -> None:
        self._parameters = fitted("parameters", given, self._parameters)

    @property
    def gradients(self) -> Array:
        """The gradient from the last `backward`, laid out like `parameters`."""
        return self._gradients

    @gradients.setter
    def gradients(self, given: Array) -> None:
        self._gradients = fitted("gradients", given, self._gradients)

    def move_to(self, parameters: Array, gradients: Array) -> None:
        parameters[:], gradients[:] = self._parameters, self._gradients
        if parameters.dtype != self._parameters.dtype:
            self._input = None
            self._hidden = self._workspace = np.zeros((0, 0, 0), parameters.dtype)
        self._parameters, self._gradients = parameters, gradients

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copied array starts anywhere, and the kernels are faster from a cache line's start."""
        vars(self).update(state)
        size, dtype = self._parameters.size, self._parameters.dtype
        self.move_to(aligned_zeros(size, dtype), aligned_zeros(size, dtype))

    def layers(self, flat: Array | None = None) -> list[tuple[Array, Array]]:
        """Views of each (inputs, outputs) weight and its bias, in `parameters` or in `flat`."""
        flat, views = self.parameters if flat is None else flat, []
        for n_in, n_out in pairwise(self.sizes):
            both, flat = np.split(flat, [(n_in + 1) * n_out])
            views.append((both[:-n_out].reshape(n_in, n_out), both[-n_out:]))
        return views

    def forward(self, x: Array) -> Array:
        dtype = self._parameters.dtype
        x = np.ascontiguousarray(x, dtype)
        if x.ndim != 2 or x.shape[1] != self.sizes[0] or not len(x):
            raise ValueError(f"x must have shape (N, {self.sizes[0]}), not {x.shape}")
        if self._hidden.shape[1] < len(x):
            self._hidden = dense.new_hidden(self.sizes, self._activation, len(x), dtype)
        self._input, output = x, np.empty((len(x), self.sizes[-1]), dtype)
        dense.mlp_forward(self._parameters, self._widths, self._activation, x, self._hidden, output)
        return output

    def backward(self, grad: Array) -> Array:
        x, grad = self._last_input(grad), np.ascontiguousarray(grad, self._parameters.dtype)
        grad_input = np.empty(x.shape if self._input_gradient else (0, 0), x.dtype)
        if not self._workspace.size:
            self._workspace = dense.new_workspace(self.sizes, x.dtype)
        dense.mlp_backward(
            self._parameters,
            self._widths,
            self._activation,
            x,
            self._hidden,
            grad,
            self._gradients,
            grad_input,
            self._workspace,
        )
        return grad_input

    def layer_inputs(self) -> list[Array]:
        """What each linear layer was given in the last `forward`."""
        if self._input is None:
            raise RuntimeError(_NO_FORWARD)
        hidden = dense.hidden_outputs(self.sizes, self._hidden)
        return [self._input, *(outputs[: len(self._input)] for outputs in hidden)]

    def propagate_relevance(self, relevance: Array, rule: Rule) -> Array:
        self._last_input(relevance)
        for x, layer in reversed(list(zip(self.layer_inputs(), self.layers(), strict=True))):
            relevance = rule(x, *layer, relevance)
        return relevance

    def _last_input(self, like_output: Array) -> Array:
        if self._input is None:
            raise RuntimeError(_NO_FORWARD)
        expected = (len(self._input), self.sizes[-1])
        if np.shape(like_output) != expected:
            raise ValueError(f"expected the output's shape {expected}, not {np.shape(like_output)}")
        return self._input


class Linear(MLP):
    """x @ weight + bias, with an (in_features, out_features) weight that starts orthogonal."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        gain: float = 1.0,
        rng: np.random.Generator | int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__([in_features, out_features], output_gain=gain, rng=rng, dtype=dtype)

    @property
    def weight(self) -> Array:
        """An (in_features, out_features) view of `parameters`."""
        return self.layers()[0][0]

    @property
    def bias(self) -> Array:
        """An (out_features,) view of `parameters`."""
        return self.layers()[0][1]


class _Activation(Module):
    """An elementwise function. Relevance passes through it unchanged."""

    _slope: Array | None = None

    def backward(self, grad: Array) -> Array:
        if self._slope is None:
            raise RuntimeError(_NO_FORWARD)
        if np.shape(grad) != self._slope.shape:
            raise ValueError(
                f"expected the output's shape {self._slope.shape}, not {np.shape(grad)}"
            )
        grad_input: Array = grad * self._slope
        return grad_input

    def propagate_relevance(self, relevance: Array, rule: Rule) -> Array:
        return relevance


class Tanh(_Activation):
    """The activation tanh(x), as a layer."""

    def forward(self, x: Array) -> Array:
        output: Array = np.tanh(x)
        self._slope = 1 - output * output
        return output


class ReLU(_Activation):
    """The activation max(x, 0), as a layer."""

    def forward(self, x: Array) -> Array:
        output: Array = np.maximum(x, 0)
        self._slope = output > 0
        return output
