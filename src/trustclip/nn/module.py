"""The module interface, and the flat buffers in which parameters live."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.relevance import Rule


class Module(ABC):
    """A function of (N, features) arrays. `backward` and relevance refer to the last `forward`."""

    parameters: Array = np.zeros(0, np.float32)
    gradients: Array = parameters

    def move_to(self, parameters: Array, gradients: Array) -> None:
        """Keep the current values, but in these flat arrays from now on."""
        parameters[:] = self.parameters
        if self.gradients.shape == gradients.shape:
            gradients[:] = self.gradients
        self.parameters, self.gradients = parameters, gradients

    @abstractmethod
    def forward(self, x: Array) -> Array:
        """The output. `x` is kept by reference: leave it unchanged until after `backward`."""

    @abstractmethod
    def backward(self, grad: Array) -> Array:
        """Overwrite `gradients`, given the gradient by the output. Gives that by the input."""

    @abstractmethod
    def propagate_relevance(self, relevance: Array, rule: Rule) -> Array:
        """Share the output's relevance among the inputs (Bach et al. 2015)."""


def fitted(name: str, given: Array, current: Array) -> Array:
    """`given` as an array that kernels can use in place of `current`. They check no bounds."""
    if np.shape(given) != current.shape:
        raise ValueError(f"{name} must have shape {current.shape}, not {np.shape(given)}")
    return np.require(given, current.dtype, ["C", "A"])


class Sequential(Module):
    """Modules in a row. Their parameters move into this module's flat buffer."""

    def __init__(self, *layers: Module) -> None:
        if len(set(map(id, layers))) < len(layers):
            raise ValueError("a layer remembers one forward pass, so it can appear only once")
        self.layers = layers
        self._make_buffers()

    def _make_buffers(self) -> None:
        arrays = [layer.parameters for layer in self.layers]
        size, dtype = sum(array.size for array in arrays), np.result_type(np.float32, *arrays)
        self.move_to(aligned_zeros(size, dtype), aligned_zeros(size, dtype))

    def move_to(self, parameters: Array, gradients: Array) -> None:
        self._parameters, self._gradients, self._homes = parameters, gradients, []
        start = 0
        for layer in self.layers:
            span = slice(start, start := start + layer.parameters.size)
            self._homes.append((layer, parameters[span], gradients[span]))
        self._gather()

    def _gather(self) -> None:
        """Bring back any layer that the user, or a `Sequential` that shares it, has moved out."""
        for layer, parameters, gradients in self._homes:
            if layer.parameters is not parameters or layer.gradients is not gradients:
                layer.move_to(parameters, gradients)

    @property
    def parameters(self) -> Array:
        """All the weights and biases, as one flat array."""
        self._gather()
        return self._parameters

    @parameters.setter
    def parameters(self, given: Array) -> None:
        self.parameters[:] = fitted("parameters", given, self._parameters)

    @property
    def gradients(self) -> Array:
        """The gradient from the last `backward`, laid out like `parameters`."""
        self._gather()
        return self._gradients

    @gradients.setter
    def gradients(self, given: Array) -> None:
        self.gradients[:] = fitted("gradients", given, self._gradients)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copying or pickling separates views from their buffer, so join them again."""
        vars(self).update(state)
        self._make_buffers()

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
