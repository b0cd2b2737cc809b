"""What a kind of layer provides, and the arrays that a network's layers share."""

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


class Layer:
    """A kind of layer. Its passes are bundles with a compiled `run(n_rows)`.

    Acting binds only forward passes, so it never compiles a backward one.
    """

    size = 0
    """The number of parameters that it trains."""
    memory_size = 0
    bytes_per_row = 0
    """What its passes keep for each row."""
    is_recurrent = False
    """Whether it reads a batch's grid. Only a network's first layer may."""
    is_borrowed = False
    """Whether it is another network's. No gradient goes through it."""

    def attach(self, parameters: Array) -> None:
        """Take its part of the policy's flat buffer."""

    def named(self, flat: Array) -> dict[str, Array]:
        """The parts of an array that is laid out like its parameters, as checkpoints hold them."""
        return {}

    def initialise(self, rng: np.random.Generator) -> None:
        """Draw the first weights."""

    def forward_pass(self, batch: Batch, inputs: Array) -> Any:
        """A pass from `inputs` to its `outputs`."""
        raise NotImplementedError

    def backward_pass(self, forward: Any, grad_inputs: Array, gradients: Array) -> Any:
        """A pass from its `grad_outputs` to `gradients`, and to `grad_inputs` if that has rows."""
        raise NotImplementedError

    def relevance(self, forward: Any, relevance: Array, rule: Rule) -> Array:
        """Share the relevance of the first row of a forward pass among that pass's inputs."""
        raise NotImplementedError

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        """Add one step to an ONNX graph. Gives the output, then the pieces of its next memory."""
        raise NotImplementedError


def named_pairs(name: str, pairs: list[tuple[Array, Array]]) -> dict[str, Array]:
    return {
        f"{name}.{index}.{part}": array
        for index, pair in enumerate(pairs)
        for part, array in zip(("weight", "bias"), pair, strict=True)
    }
