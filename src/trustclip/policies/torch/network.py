"""A policy's layers as a torch module."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from trustclip.policies.base import Policy
from trustclip.policies.layers.base import Layer, TorchBatch
from trustclip.policies.layers.network import Architecture


class Outputs(NamedTuple):
    """What a pass gives for each row."""

    outputs: torch.Tensor
    values: torch.Tensor
    features: torch.Tensor
    """What the actor's last layer was given. Only gSDE reads them."""
    memory: torch.Tensor | None = None
    """After the last step."""


class Past(NamedTuple):
    """What a recurrent network needs beside its (steps * rows, ...) observations."""

    memory: torch.Tensor
    starts: torch.Tensor | None = None
    """(steps, rows): where to clear the memory first. None stands for one step."""


class ActorCritic(nn.Module):
    """Encoded observations to `Outputs`. It is empty until `build` gives it layers."""

    input_type = torch.float32

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body, self.hidden, self.heads = body, nn.ModuleList(), nn.ModuleList()
        self._of_layers: dict[str, nn.Module] = {}

    def build(self, policy: Policy, architecture: Architecture) -> None:
        """The order fixes how a seed's weights are drawn."""
        policy.adopt(architecture)
        self._state_size = policy.state_size
        self._trunk, self._actor, self._critic = _, actor, critic = architecture
        for layers in policy.cnns, actor.body, critic.body, actor.head, critic.head:
            own = [layer for layer in layers if layer.name and not layer.is_borrowed]
            for layer in own:
                self._register(layer.name, layer.torch_module(nn))
            for layer in own:
                layer.torch_initialise(nn, self._of_layers[layer.name])
        shape = policy.layout.log_std_shape(policy.n_noise_features)
        self.log_std = nn.Parameter(torch.full(shape, policy.config.log_std_init))

    def _register(self, name: str, module: nn.Module) -> None:
        *path, last = name.split(".")
        parent: nn.Module = self
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, module)
        self._of_layers[name] = module

    def as_input(self, observations: torch.Tensor) -> torch.Tensor:
        """Encoded observations as floats that `forward` reads the same."""
        return observations.to(self.input_type)

    def forward(
        self,
        observations: torch.Tensor,
        bfloat16: bool = False,
        past: Past | None = None,
        states: torch.Tensor | None = None,
    ) -> Outputs:
        """`bfloat16` stops before the heads: ratios and values need their full precision.

        A critic that reads `states` gives values that mean nothing without them.
        """
        if states is None and self._state_size:
            states = observations.new_zeros(observations.shape[0], self._state_size).float()
        batch = TorchBatch(self._of_layers, states, *(past or ()))
        for_actor, for_critic = self._before_heads(batch, observations, bfloat16)
        features = through(self._actor.head[:-1], batch, for_actor)
        outputs = through(self._actor.head[-1:], batch, features)
        values = through(self._critic.head, batch, for_critic)
        memory = torch.cat(batch.next_memory, dim=1).float() if batch.next_memory else None
        return Outputs(outputs.float(), values.float().reshape(-1), features.detach(), memory)

    def _before_heads(
        self, batch: TorchBatch, inputs: torch.Tensor, bfloat16: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What the actor's head is given, and what the critic's is."""
        trunk, actor, critic = self._trunk, self._actor, self._critic
        with precision(inputs, bfloat16):
            features = trunk.torch_forward(batch, inputs) if trunk else inputs.flatten(1)
            if not actor.body:  # the heads' gradients are then added in full precision
                features = features.to(self.input_type)
            view = batch.states if critic.view == "states" else features
            for_actor = through(actor.body, batch, features)
            for_critic = through(critic.body, batch, view)
        return for_actor.to(self.input_type), for_critic.to(self.input_type)


def precision(inputs: torch.Tensor, bfloat16: bool) -> AbstractContextManager[Any]:
    return torch.autocast(inputs.device.type, torch.bfloat16) if bfloat16 else nullcontext()


def through(layers: list[Layer], batch: TorchBatch, values: torch.Tensor) -> torch.Tensor:
    for layer in layers:
        values = layer.torch_forward(batch, values)
    return values
