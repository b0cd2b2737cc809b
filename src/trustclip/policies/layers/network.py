"""A network is a list of layers. It runs, explains and exports itself by asking each in turn."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.tensors import Array
from trustclip.nn.relevance import Rule
from trustclip.policies.layers.base import Batch, Layer, new_rows
from trustclip.policies.layers.dense import Dense, DenseStack, stacked
from trustclip.policies.layers.trunk import Trunk, TrunkPasses


class Network:
    """An actor or a critic. Under `bfloat16`, only its `body` runs in that precision."""

    def __init__(self, body: list[Layer], head: list[Layer], view: str = "inputs") -> None:
        """`view` names the field of a batch, and the column of a rollout, that it starts from."""
        self.body, self.head = body, head
        self.layers = [*body, *head]
        self.stages = stacked(self.layers)
        """What the compiled engine has a pass for."""
        self.view = view
        self.is_recurrent = any(layer.is_recurrent for layer in body)
        self.memory_size = sum(layer.memory_size for layer in body)

    @property
    def last_stack(self) -> DenseStack:
        """The stage that gives the outputs. That is the whole of a plain MLP."""
        return cast(DenseStack, self.stages[-1])

    def relevance(self, passes: "Passes", contrast: Array, output: float, rule: Rule) -> Array:
        """Share `output`, which is the first row's outputs times `contrast`, among the inputs."""
        *body, (_, last_pass) = zip(self.stages, passes.of_layers, strict=True)
        relevance = self.last_stack.relevance(last_pass, np.array([[output]]), rule, contrast)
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


class Architecture(NamedTuple):
    """An actor and a critic, and the trunk that they share."""

    trunk: Trunk | None
    actor: Network
    critic: Network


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
        self.network, self.batch, self.trunk = network, batch, trunk
        self.of_layers: list[Any] = []
        values, grads, backwards = getattr(batch, network.view), new_rows(0, 0), list[Task]()
        if trunk:
            values = trunk.outputs
            if gradients_of and not network.layers[0].is_borrowed:
                grads = trunk.grad_for_a_network()
        for layer in network.stages:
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


class StoredNames:
    """Translates between the layers' tensors and a checkpoint's, which both engines share.

    Layers name and shape their tensors as torch does, and a CNN or a module is stored so. An MLP's
    checkpoints have names of their own, and weights of shape (inputs, outputs).
    """

    def __init__(self, architecture: Architecture, is_mlp: bool) -> None:
        self._to_stored = _mlp_names(architecture) if is_mlp else {}
        self._from_stored = {stored: name for name, stored in self._to_stored.items()}

    def to_stored(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return _translated(arrays, self._to_stored)

    def from_stored(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return _translated(arrays, self._from_stored)


def _translated(arrays: dict[str, Array], names: dict[str, str]) -> dict[str, Array]:
    return {
        names.get(name, name): array.T if name in names else array for name, array in arrays.items()
    }


def _mlp_names(architecture: Architecture) -> dict[str, str]:
    networks = {"actor": architecture.actor, "critic": architecture.critic}
    names = {}
    for part in "weight", "bias":
        names[f"body.critic_linear.{part}"] = f"critic_linear.0.{part}"
        for number, (owner, network) in enumerate(networks.items()):
            names[f"body.cells.{number}.{part}_ih"] = f"{owner}_lstm.0.{part}"
            names[f"body.cells.{number}.{part}_hh"] = f"{owner}_lstm.1.{part}"
            for index, layer in enumerate(each for each in network.head if isinstance(each, Dense)):
                names[f"{layer.name}.{part}"] = f"{owner}.{index}.{part}"
    return names
