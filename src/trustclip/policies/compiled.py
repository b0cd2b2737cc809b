"""The compiled engine's policy: an actor and a critic, with all parameters in one flat buffer."""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.team import Team, all_of
from trustclip.backends.cpu.networks.adam import squared_norm
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.errors import UsageError
from trustclip.policies.architecture import Architect
from trustclip.policies.base import Policy, PolicySpec, Runner
from trustclip.policies.distribution import Distribution
from trustclip.policies.layers.base import Batch, Layer
from trustclip.policies.layers.network import Passes
from trustclip.policies.layers.trunk import TrunkPasses

_LINE = 16  # each part of the buffer starts a cache line, so that two cores never share one
_NEARLY_ALL = 0.9


class CompiledPolicy(Policy):
    """`parameters` holds the actor's parts, and from `critic_start` on the critic's."""

    def __init__(self, spec: PolicySpec, seed: int | None) -> None:
        """With no `seed`, the weights are left at 0, to be loaded."""
        super().__init__(spec)
        architecture = Architect(self, seed).built_in()
        self.adopt(architecture)
        self.trunk, self.actor_network, self.critic_network = architecture
        self.actor, self.critic = self.actor_network.last_stack, self.critic_network.last_stack
        self._log_std_shape = self.layout.log_std_shape(self.n_noise_features)

        # These orders fix how a seed's weights are drawn, and how the gradient's norm rounds.
        actor_rest, critic_rest = (
            [stage for stage in network.stages[:-1] if stage.size]
            for network in (self.actor_network, self.critic_network)
        )
        self._trained = [self.actor, self.critic, *actor_rest, *critic_rest, *self.cnns]
        self._allocate([*self.cnns, self.actor, "log_std", *actor_rest, self.critic, *critic_rest])
        if self.trunk:
            self.work += self.trunk.work - sum(cnn.size for cnn in self.cnns)
            self.splits_passes = self.trunk.work >= _NEARLY_ALL * self.work
        elif not self.memory_size:
            self.critic_work = self.work - self.critic_start
        self.log_std = self.log_std_of(self.parameters)
        if seed is not None:
            self.log_std[...] = self.config.log_std_init
            rng = np.random.default_rng(seed)
            for layer, _ in self._parts(self.parameters):
                layer.initialise(rng)

    def _allocate(self, parts: list[Any]) -> None:
        self._spans, end = {}, 0
        for part in parts:
            is_log_std = part == "log_std"
            size = math.prod(self._log_std_shape) if is_log_std else part.size
            self._spans[part if is_log_std else part.name] = slice(end, end + size)
            end += size + -size % _LINE
        self.parameters = aligned_zeros(end, np.float32)
        self.work = end
        self.critic_start = self._spans[self.critic.name].start
        for stage in *self.cnns, *self.actor_network.stages, *self.critic_network.stages:
            stage.attach(self.part_of(self.parameters, stage))
        for layer, part in self._parts(self.parameters):
            layer.attach(part)

    def _parts(self, flat: Array) -> list[tuple[Layer, Array]]:
        """Each layer that is trained, with its part of `flat`."""
        return [pair for each in self._trained for pair in each.parts(self.part_of(flat, each))]

    def part_of(self, flat: Array, layer: Layer) -> Array:
        """The layer's part of an array that is laid out like `parameters`."""
        return flat[self._spans.get(layer.name, slice(0))]

    def raise_log_std(self, lowest: float) -> None:
        np.maximum(self.log_std, lowest, out=self.log_std)

    def log_std_of(self, flat: Array) -> Array:
        return flat[self._spans["log_std"]].reshape(self._log_std_shape)

    def named(self, flat: Array) -> dict[str, Array]:
        """An array that is laid out like `parameters`, as a checkpoint holds it."""
        arrays = {
            f"{layer.name}.{name}": array
            for layer, part in self._parts(flat)
            for name, array in layer.tensors(part).items()
        }
        return self.names.to_stored(arrays | {"log_std": self.log_std_of(flat)})

    def weights(self) -> dict[str, Array]:
        return self.named(self.parameters)

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.fill(self.parameters, weights)

    def weight_norm(self) -> float:
        return math.sqrt(squared_norm(self.parameters))

    def fill(self, flat: Array, arrays: dict[str, Any]) -> None:
        """The reverse of `named`."""
        places = self.named(np.arange(len(flat)))
        for name in sorted(places.keys() | arrays.keys()):
            needed, found = (
                each[name].shape if name in each else None for each in (places, arrays)
            )
            if needed != found:
                raise UsageError(
                    f"the checkpoint does not fit the networks: {name} is {found}, not {needed}"
                )
        for name, positions in places.items():
            flat[positions] = arrays[name]

    def activation_bytes(self) -> int:
        stages = *self.cnns, *self.actor_network.stages, *self.critic_network.stages
        return sum(stage.bytes_per_row for stage in stages)

    def distribution(self, actor: Passes) -> Distribution:
        features = actor.of_layers[-1].layer_inputs()[-1]
        if not self.layout.reads_features:
            features = features[:, :0]
        return Distribution(self.layout, actor.outputs, features, self.log_std)

    def runner(self, n_rows: int, team: Team | None = None) -> Runner:
        batch = Batch(self, n_rows)
        trunk = TrunkPasses(self.trunk, batch, batch.inputs, team=team) if self.trunk else None
        actor = Passes(self.actor_network, batch, trunk=trunk)
        critic = Passes(self.critic_network, batch, trunk=trunk)
        both, critic_alone = all_of([actor.forward, critic.forward], team), critic.forward
        if trunk:
            both, critic_alone = (all_of([trunk.forward, rest]) for rest in (both, critic_alone))
        values = critic.outputs.ravel()
        return Runner(batch, both, critic_alone, self.distribution(actor), values, actor.forward)
