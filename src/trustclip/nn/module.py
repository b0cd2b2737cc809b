"""The module interface, and the flat buffers in which parameters live."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.relevance import Rule


class Parameterised:
    """Anything whose parameters, and their gradients, are two flat arrays."""

    parameters: Array = np.zeros(0, np.float32)
    gradients: Array = parameters

    def move_to(self, parameters: Array, gradients: Array) -> None:
        """Keep the current values, but in these arrays from now on."""
        parameters[:] = self.parameters
        self.parameters, self.gradients = parameters, gradients


def move_parts(
    parts: Sequence[Parameterised], parameters: Array, gradients: Array, alignment: int = 1
) -> None:
    """Lay the parts end to end in these buffers, each starting at a multiple of `alignment`."""
    start = 0
    for part in parts:
        span = slice(start, start + part.parameters.size)
        part.move_to(parameters[span], gradients[span])
        start += _padded_size(part, alignment)


def share_buffers(parts: Sequence[Parameterised], alignment: int = 1) -> tuple[Array, Array]:
    """Move the parts into a new parameter buffer and a new gradient buffer."""
    size = sum(_padded_size(part, alignment) for part in parts)
    dtype = np.result_type(np.float32, *(part.parameters for part in parts))
    parameters, gradients = aligned_zeros(size, dtype), aligned_zeros(size, dtype)
    move_parts(parts, parameters, gradients, alignment)
    return parameters, gradients


def _padded_size(part: Parameterised, alignment: int) -> int:
    return -(-part.parameters.size // alignment) * alignment


class Module(Parameterised, ABC):
    """A function of (N, features) arrays. `backward` and relevance refer to the last `forward`."""

    @abstractmethod
    def forward(self, x: Array) -> Array:
        """The output. `x` is kept by reference: leave it unchanged until after `backward`."""

    @abstractmethod
    def backward(self, grad: Array) -> Array:
        """Overwrite `gradients`, given the gradient by the output. Gives that by the input."""

    @abstractmethod
    def propagate_relevance(self, relevance: Array, rule: Rule) -> Array:
        """Share the output's relevance among the inputs (Bach et al. 2015)."""


class Sequential(Module):
    """Modules in a row. Their parameters move into this module's flat buffer."""

    def __init__(self, *layers: Module) -> None:
        if len(set(map(id, layers))) < len(layers):
            raise ValueError("a layer remembers one forward pass, so it can appear only once")
        self.layers = layers
        self.parameters, self.gradients = share_buffers(layers)

    def move_to(self, parameters: Array, gradients: Array) -> None:
        move_parts(self.layers, parameters, gradients)
        self.parameters, self.gradients = parameters, gradients

    def forward(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer.forward(x)
        return x

    def backward(self, grad: Array) -> Array:
        for layer in reversed(self.layers):
            grad = layer.backward(grad)
        return grad

    def propagate_relevance(self, relevance: Array, rule: Rule) -> Array:
        for layer in reversed(self.layers):
            relevance = layer.propagate_relevance(relevance, rule)
        return relevance
