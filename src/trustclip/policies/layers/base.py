"""What a kind of layer provides, and the arrays that a network's layers share."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.nn.relevance import Rule


def new_rows(n_rows: int, width: int, dtype: Any = np.float32) -> Array:
    return aligned_zeros(n_rows * width, dtype).reshape(n_rows, width)


class Batch(Bundle):
    """What a network is run on. Only the first `n_rows` rows count.

    A layer with memory reads a grid of `n_steps` by `n_sequences` cells instead, step after step.
    Its output has a row for each of `cells`, and the other cells only carry the memory along.
    """

    inputs: Array  # the actor's view, which the critic may share
    states: Array  # the view that only the critic has
    n_rows: int
    n_steps: int
    n_sequences: int
    cells: Array
    starts: Array  # for each cell, whether an episode begins there
    memory: Array  # of each sequence, before its first step and after its last
    next_memory: Array

    def __init__(self, policy: Any, n_sequences: int, n_steps: int = 1) -> None:
        self.n_steps, self.n_sequences, self.n_rows = n_steps, n_sequences, n_steps * n_sequences
        self.inputs = new_rows(self.n_rows, policy.input_size, policy.encoder.dtype)
        self.states = new_rows(self.n_rows, policy.state_size)
        self.cells, self.starts = np.arange(self.n_rows), np.zeros(self.n_rows, bool)
        self.memory = new_rows(n_sequences, policy.memory_size)
        self.next_memory = new_rows(n_sequences, policy.memory_size)


@dataclass
class TorchBatch:
    """What layers read and leave in one pass on torch. Its rows are a grid's cells, if any."""

    modules: dict[str, Any]
    """Each layer's `torch_module`, by its name."""
    states: Any
    memory: Any = None
    starts: Any = None
    """(steps, sequences): where to clear the memory first. None stands for one step."""
    next_memory: list[Any] = field(default_factory=list)
    lent: dict[str, Any] = field(default_factory=dict)
    """The outputs of layers that another network may borrow."""


class Layer:
    """A kind of layer: its compiled passes, its torch form, its relevance and its export.

    A compiled pass is a bundle with a `run(n_rows)`. Acting binds only forward passes, so it
    never compiles a backward one.
    """

    name = ""
    """Its place in torch's module. A layer with no name has no module and no parameters."""
    size = 0
    """The number of parameters that it trains."""
    memory_size = 0
    bytes_per_row = 0
    """What its passes keep for each row."""
    is_recurrent = False
    """Whether it reads a batch's grid. Only a network's first layer may."""
    is_borrowed = False
    """Whether it is another network's. No gradient goes through it."""

    def parts(self, flat: Array) -> list[tuple["Layer", Array]]:
        """The layers that it runs, each with its part of an array laid out like its parameters."""
        return [(self, flat)]

    def attach(self, parameters: Array) -> None:
        """Take its part of the compiled policy's flat buffer."""
        self.parameters = parameters

    def tensors(self, flat: Array) -> dict[str, Array]:
        """An array that is laid out like its parameters, in its torch module's names and shapes."""
        return {}

    def initialise(self, rng: np.random.Generator) -> None:
        """Draw the first weights."""

    def forward_pass(self, batch: Batch, inputs: Array) -> Any:
        """A pass from `inputs` to its `outputs`."""
        raise NotImplementedError

    def backward_pass(self, forward: Any, grad_inputs: Array, gradients: Array) -> Any:
        """A pass from its `grad_outputs` to `gradients`, and to `grad_inputs` if that has rows."""
        raise NotImplementedError

    def torch_module(self, nn: Any) -> Any:
        """A module with its parameters. `nn` is `torch.nn`, which the compiled engine lacks."""
        raise NotImplementedError

    def torch_initialise(self, nn: Any, module: Any) -> None:
        """Draw the module's first weights, where torch's own are not wanted."""

    def torch_forward(self, batch: TorchBatch, inputs: Any) -> Any:
        return batch.modules[self.name](inputs)

    def relevance(self, forward: Any, relevance: Array, rule: Rule) -> Array:
        """Share the relevance of the first row of a forward pass among that pass's inputs."""
        raise NotImplementedError

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        """Add one step to an ONNX graph. Gives the output, then the pieces of its next memory."""
        raise NotImplementedError
