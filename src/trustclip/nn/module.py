"""The module interface, and the flat buffers in which parameters live."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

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


class Composite(Parameterised):
    """Its parts' parameters lie end to end in its own, each at a multiple of `alignment`."""

    def __init__(self, parts: Sequence[Parameterised], alignment: int = 1) -> None:
        sizes = [-(-part.parameters.size // alignment) * alignment for part in parts]
        self._starts = list(zip(parts, accumulate(sizes, initial=0), strict=False))
        dtype = np.result_type(np.float32, *(part.parameters for part in parts))
        self.move_to(aligned_zeros(sum(sizes), dtype), aligned_zeros(sum(sizes), dtype))

    def move_to(self, parameters: Array, gradients: Array) -> None:
        for part, start in self._starts:
            span = slice(start, start + part.parameters.size)
            part.move_to(parameters[span], gradients[span])
        self.parameters, self.gradients = parameters, gradients

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copying or pickling separates views from their buffer, so join them again."""
        vars(self).update(state)
        self.move_to(self.parameters, self.gradients)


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


class Sequential(Composite, Module):
    """Modules in a row. Their parameters move into this module's flat buffer."""

    def __init__(self, *layers: Module) -> None:
        if len(set(map(id, layers))) < len(layers):
            raise ValueError("a layer remembers one forward pass, so it can appear only once")
        self.layers = layers
        super().__init__(layers)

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
