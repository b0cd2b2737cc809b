"""Dense layers and activations."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from trustclip.backends.cpu import dense
from trustclip.backends.cpu.partner import BoundKernel
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.module import Module
from trustclip.nn.relevance import Rule

_NO_FORWARD = "this needs a forward() before it"


class MLP(Module):
    """Linear layers with an activation between them, as one kernel call each way.

    Weights start orthogonal, with gain sqrt(2), or `output_gain` in the last layer. With
    `input_gradient=False`, `backward` skips that product and gives an empty array.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Literal["tanh", "relu"] = "tanh",
        *,
        output_gain: float = 1.0,
        input_gradient: bool = True,
        rng: np.random.Generator | int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(f"sizes must be two or more positive widths, not {sizes}")
        if activation not in ("tanh", "relu") or np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError("activation must be 'tanh' or 'relu', and dtype float32 or float64")
        self.sizes, self.activation = tuple(map(int, sizes)), activation
        self._sizes = np.array(self.sizes, np.int64)
        self._activation = dense.TANH if activation == "tanh" else dense.RELU
        self._input_gradient, self._hidden_width = input_gradient, sum(self.sizes[1:-1])
        self._input: Array | None = None
        size = sum((n_in + 1) * n_out for n_in, n_out in pairwise(self.sizes))
        self.move_to(aligned_zeros(size, dtype), aligned_zeros(size, dtype))
        rng, layers = np.random.default_rng(rng), self.layers()
        for index, (weight, _) in enumerate(layers, start=1):
            gain = output_gain if index == len(layers) else math.sqrt(2)
            weight[...] = gain * _orthogonal(len(weight), weight.shape[1], rng)

    def move_to(self, parameters: Array, gradients: Array) -> None:
        if self.parameters.size:
            parameters[:] = self.parameters
        self.parameters, self.gradients, self._input = parameters, gradients, None
        self._hidden = np.empty(0, parameters.dtype)
        self._workspace = aligned_zeros(dense.workspace_size(self.sizes), parameters.dtype)

    def layers(self, flat: Array | None = None) -> list[tuple[Array, Array]]:
        """Views of each (inputs, outputs) weight and its bias, in `parameters` or in `flat`."""
        flat, views = self.parameters if flat is None else flat, []
        for n_in, n_out in pairwise(self.sizes):
            both, flat = np.split(flat, [(n_in + 1) * n_out])
            views.append((both[:-n_out].reshape(n_in, n_out), both[-n_out:]))
        return views

    def forward(self, x: Array) -> Array:
        dtype = self.parameters.dtype
        x = np.ascontiguousarray(x, dtype)
        if x.ndim != 2 or x.shape[1] != self.sizes[0] or not len(x):
            raise ValueError(f"x must have shape (N, {self.sizes[0]}), not {x.shape}")
        if self._hidden.size < len(x) * self._hidden_width:
            self._hidden = aligned_zeros(len(x) * self._hidden_width, dtype)
        self._input, output = x, np.empty((len(x), self.sizes[-1]), dtype)
        dense.mlp_forward(self.parameters, self._sizes, self._activation, x, self._hidden, output)
        return output

    def backward(self, grad: Array) -> Array:
        x, grad = self._last_input(grad), np.ascontiguousarray(grad, self.parameters.dtype)
        grad_input = np.empty(x.shape if self._input_gradient else (0, 0), x.dtype)
        dense.mlp_backward(
            self.parameters,
            self._sizes,
            self._activation,
            x,
            self._hidden,
            grad,
            self.gradients,
            grad_input,
            self._workspace,
        )
        return grad_input

    def bound_passes(
        self, inputs: Array, outputs: Array, grad_outputs: Array
    ) -> tuple[BoundKernel, BoundKernel]:
        """The forward and backward kernels, bound to these arrays, for another thread to call."""
        hidden = aligned_zeros(len(inputs) * self._hidden_width, inputs.dtype)
        shared = (self.parameters, self._sizes, self._activation, inputs, hidden)
        results = (self.gradients, np.empty((0, 0), inputs.dtype), self._workspace)
        return (dense.mlp_forward, (*shared, outputs)), (
            dense.mlp_backward,
            (*shared, grad_outputs, *results),
        )

    def layer_inputs(self) -> list[Array]:
        """What each linear layer was given in the last `forward`."""
        if self._input is None:
            raise RuntimeError(_NO_FORWARD)
        n_rows = len(self._input)
        pieces = np.split(self._hidden, np.cumsum(self._sizes[1:-1]) * n_rows)[:-1]
        return [self._input, *(piece.reshape(n_rows, -1) for piece in pieces)]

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
        return self.layers()[0][0]

    @property
    def bias(self) -> Array:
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
    def forward(self, x: Array) -> Array:
        output: Array = np.tanh(x)
        self._slope = 1 - output * output
        return output


class ReLU(_Activation):
    def forward(self, x: Array) -> Array:
        output: Array = np.maximum(x, 0)
        self._slope = output > 0
        return output


def _orthogonal(n_in: int, n_out: int, rng: np.random.Generator) -> Array:
    """A uniformly random orthogonal matrix, by Gram-Schmidt.

    LAPACK's QR would round differently with the number of BLAS threads, and so change a seed's run.
    """
    basis = rng.standard_normal((min(n_in, n_out), max(n_in, n_out)))
    for index, vector in enumerate(basis):
        earlier = basis[:index]
        vector -= np.einsum("i,ij->j", np.einsum("ij,j->i", earlier, vector), earlier)
        vector /= math.sqrt(np.square(vector).sum())
    return basis if n_in <= n_out else basis.T
