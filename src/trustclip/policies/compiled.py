"""The compiled engine's policy: an actor and a critic, with all parameters in one flat buffer."""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.team import Team, all_of
from trustclip.backends.cpu.networks.adam import squared_norm
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.errors import UsageError
from trustclip.policies.base import Policy, PolicySpec, Runner, hidden_widths
from trustclip.policies.distribution import Distribution
from trustclip.policies.layers.base import Batch, Layer
from trustclip.policies.layers.cells import TakeCells
from trustclip.policies.layers.dense import Dense
from trustclip.policies.layers.join import JoinStates
from trustclip.policies.layers.lstm import LSTM
from trustclip.policies.layers.network import Network, Passes
from trustclip.policies.layers.trunk import Trunk, TrunkPasses
from trustclip.policies.limits import BYTES_PER_WEIGHT, refuse_if_too_large
from trustclip.policies.torch_layout import as_torch_has_them
from trustclip.settings.config import DEFAULT_WIDTHS

_LINE = 16  # each part of the buffer starts a cache line, so that two cores never share one
_NEARLY_ALL = 0.9


class CompiledPolicy(Policy):
    """`parameters` holds the actor's parts, and from `critic_start` on the critic's."""

    def __init__(self, spec: PolicySpec, seed: int | None) -> None:
        """With no `seed`, the weights are left at 0, to be loaded."""
        super().__init__(spec)
        config, has_memory = spec.config, spec.kind.endswith("_lstm")
        if config.device not in ("auto", "cpu"):
            raise UsageError(
                f"the MLP runs on the CPU: device {config.device} needs a torch policy"
            )
        self.trunk, cnns, n_inputs = None, [], self.input_size
        if spec.kind.startswith("cnn"):
            name = "body.extractor" if has_memory else "body"
            self.trunk = Trunk(name, spec.encoder, self.n_frames, config.ortho_init)
            cnns, n_inputs = self.trunk.cnns, self.trunk.n_features
        n_features = config.lstm_hidden_size if has_memory else n_inputs
        # The default net_arch is the MLP's. A lone CNN's features go straight to the heads.
        is_bare = self.trunk and spec.encoder.is_box and config.net_arch == DEFAULT_WIDTHS
        actor_widths, critic_widths = ((), ()) if is_bare else hidden_widths(config)
        self.actor = self._head("actor", [n_features, *actor_widths, self.layout.n_outputs], 0.01)
        self.n_noise_features = self.actor.sizes[-2] if config.use_sde else 0
        self._log_std_shape = (self.layout.n_reals, self.n_noise_features or 1)
        actor_body = [LSTM("actor_lstm", n_inputs, n_features)] if has_memory else []
        critic_body = self._critic_layers(actor_body[0], n_inputs) if has_memory else []
        n_for_critic = n_features + self.state_size
        if self.critic_encoder:
            n_for_critic = n_features if critic_body else self.state_size
        self.critic = self._head("critic", [n_for_critic, *critic_widths, 1], 1.0)
        self._trained = [self.actor, self.critic, *actor_body, *critic_body, *cnns]
        self._allocate([*cnns, self.actor, "log_std", *actor_body, self.critic, *critic_body])

        if config.shared_lstm:
            critic_body = [layer.shared() for layer in actor_body]
        elif cnns and critic_body and not config.enable_critic_lstm:
            critic_body.insert(0, TakeCells())
        critic_body += [JoinStates()] if config.critic_state else []
        self.actor_network = Network([*actor_body], self.actor)
        self.critic_network = Network(
            critic_body, self.critic, "states" if self.critic_encoder else "inputs"
        )
        self.memory_size = sum(layer.memory_size for layer in self._trained)
        if self.trunk:
            self.work += self.trunk.work - sum(cnn.size for cnn in cnns)
            self.splits_passes = self.trunk.work >= _NEARLY_ALL * self.work
        self.log_std = self.log_std_of(self.parameters)
        if seed is not None:
            self.log_std[...], rng = config.log_std_init, np.random.default_rng(seed)
            for layer in self._trained:
                layer.initialise(rng)

    def _head(self, name: str, sizes: list[int], gain: float) -> Dense:
        return Dense(name, sizes, self.config.activation, gain if self.config.ortho_init else None)

    def _critic_layers(self, actor: LSTM, n_inputs: int) -> list[Layer]:
        """As in sb3-contrib, the critic has its own LSTM, or the actor's, or a linear layer.

        On a view of its own it has an LSTM or nothing, and beside a CNN nothing, as on torch.
        """
        config, has_own_view = self.config, self.critic_encoder is not None
        sizes = self.state_size if has_own_view else n_inputs, config.lstm_hidden_size
        if config.enable_critic_lstm and not (has_own_view and self.trunk):
            return [LSTM("critic_lstm", *sizes, first_column=actor.memory_size)]
        if config.shared_lstm or has_own_view:
            return []
        return [Dense("critic_linear", [*sizes], "tanh", None)]

    def _allocate(self, parts: list[Any]) -> None:
        self._spans, end = {}, 0
        for part in parts:
            size = math.prod(self._log_std_shape) if part == "log_std" else part.size
            self._spans[part] = slice(end, end + size)
            end += size + -size % _LINE
        settings = "net_arch, frame_stack or lstm_hidden_size"
        refuse_if_too_large(BYTES_PER_WEIGHT * end, "the networks", settings)
        self.parameters = aligned_zeros(end, np.float32)
        self.work = end
        self.critic_start = self._spans[self.critic].start
        for layer in self._trained:
            layer.attach(self.part_of(self.parameters, layer))

    def part_of(self, flat: Array, layer: Layer) -> Array:
        """The layer's part of an array that is laid out like `parameters`."""
        return flat[self._spans.get(layer, slice(0))]

    def log_std_of(self, flat: Array) -> Array:
        return flat[self._spans["log_std"]].reshape(self._log_std_shape)

    def named(self, flat: Array) -> dict[str, Array]:
        """An array that is laid out like `parameters`, as a checkpoint holds it."""
        arrays: dict[str, Array] = {}
        for layer in self._trained:
            arrays |= layer.named(self.part_of(flat, layer))
        arrays["log_std"] = self.log_std_of(flat)
        return as_torch_has_them(arrays, (self.actor, self.critic)) if self.trunk else arrays

    def weights(self) -> dict[str, Array]:
        return self.named(self.parameters)

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.fill(self.parameters, weights)

    def _divide_images_by(self, divisors: list[int]) -> None:
        for cnn, divisor in zip(self.trunk.cnns if self.trunk else [], divisors, strict=True):
            cnn.plan.set_scale(1 / divisor)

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
        layers = *self.actor_network.layers, *self.critic_network.layers
        cnns = self.trunk.cnns if self.trunk else []
        return sum(layer.bytes_per_row for layer in (*layers, *cnns))

    def distribution(self, actor: Passes) -> Distribution:
        features = actor.of_layers[-1].layer_inputs()[-1]
        if not self.layout.state_dependent:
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
        return Runner(batch, both, critic_alone, self.distribution(actor), critic.outputs.ravel())
