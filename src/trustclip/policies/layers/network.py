"""A network is a list of layers. It runs, explains and exports itself by asking each in turn."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.tensors import Array
from trustclip.nn.relevance import Rule
from trustclip.policies.layers.base import Batch, Layer, new_rows
from trustclip.policies.layers.dense import Dense
from trustclip.policies.layers.trunk import TrunkPasses


class Network:
    def __init__(self, body: list[Layer], head: Dense, view: str = "inputs") -> None:
        """`view` names the field of a batch, and the column of a rollout, that it starts from."""
        self.layers, self.head, self.view = [*body, head], head, view
        self.is_recurrent = self.layers[0].is_recurrent

    def relevance(self, passes: "Passes", contrast: Array, output: float, rule: Rule) -> Array:
        """Share `output`, which is the first row's outputs times `contrast`, among the inputs."""
        *body, (_, head_pass) = zip(self.layers, passes.of_layers, strict=True)
        relevance = self.head.relevance(head_pass, np.array([[output]]), rule, contrast)
        for layer, forward in reversed(body):
            relevance = layer.relevance(forward, relevance, rule)
        return relevance

    def export(self, graph: Any, inputs: str, memory: str, outputs: bool = True) -> list[str]:
        """As `Layer.export`. Without `outputs`, it only carries its memory on."""
        next_memory = []
        for layer in self.layers:
            if outputs or layer.memory_size:
                inputs, *pieces = layer.export(graph, inputs, memory)
                next_memory += pieces
        return [inputs, *next_memory]


class Passes(Bundle):
    """A network bound to a batch. `forward` fills `outputs`; `backward` reads `grad_outputs`."""

    batch: Batch
    forwards: list[Task]
    backwards: list[Task]

    def __init__(
        self,
        network: Network,
        batch: Batch,
        gradients_of: Callable[[Layer], Array] | None = None,
        trunk: TrunkPasses | None = None,
    ) -> None:
        """Without a home for each layer's gradients, there is no backward pass.

        After a `trunk`, it starts from that one's outputs. The caller runs the trunk's passes.
        """
        trunk = trunk if network.view == "inputs" else None
        self.network, self.batch, self.trunk, self.of_layers = network, batch, trunk, list[Any]()
        values, grads, backwards = getattr(batch, network.view), new_rows(0, 0), list[Task]()
        if trunk:
            values = trunk.outputs
            if gradients_of and not network.layers[0].is_borrowed:
                grads = trunk.grad_for_a_network()
        for layer in network.layers:
            self.of_layers.append(forward := layer.forward_pass(batch, values))
            values = forward.outputs
            if gradients_of and (layer.size or len(grads)):  # it learns, or an earlier one does
                backward = layer.backward_pass(forward, grads, gradients_of(layer))
                grads = backward.grad_outputs
                backwards.insert(0, backward.run)
        self.forwards, self.backwards = [each.run for each in self.of_layers], backwards
        self.outputs, self.grad_outputs = values, grads

    @compiled
    def forward(self) -> None:
        for layer in range(len(self.forwards)):
            self.forwards[layer](self.batch.n_rows)

    @compiled
    def backward(self) -> None:
        for layer in range(len(self.backwards)):
            self.backwards[layer](self.batch.n_rows)
