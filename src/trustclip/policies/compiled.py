"""The compiled engine's policy: an actor and a critic, with all parameters in one flat buffer."""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.team import Team, all_of
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.errors import UsageError
from trustclip.policies.base import Policy, PolicySpec, Runner, hidden_widths
from trustclip.policies.distribution import Distribution
from trustclip.policies.layers.base import Batch, Layer
from trustclip.policies.layers.dense import Dense
from trustclip.policies.layers.join import JoinStates
from trustclip.policies.layers.lstm import LSTM
from trustclip.policies.layers.network import Network, Passes
from trustclip.policies.limits import BYTES_PER_WEIGHT, refuse_if_too_large

_LINE = 16  # each part of the buffer starts a cache line, so that two cores never share one


class CompiledPolicy(Policy):
    """`parameters` holds the actor's parts, and from `critic_start` on the critic's."""

    def __init__(self, spec: PolicySpec, seed: int | None) -> None:
        """With no `seed`, the weights are left at 0, to be loaded."""
        super().__init__(spec)
        config, has_memory = spec.config, spec.kind == "mlp_lstm"
        if config.device not in ("auto", "cpu"):
            raise UsageError(
                f"the MLP runs on the CPU: device {config.device} needs a torch policy"
            )
        n_features = config.lstm_hidden_size if has_memory else self.input_size
        actor_widths, critic_widths = hidden_widths(config)
        self.actor = self._head("actor", [n_features, *actor_widths, self.layout.n_outputs], 0.01)
        self.critic = self._head("critic", [n_features + self.state_size, *critic_widths, 1], 1.0)
        self.n_noise_features = self.actor.sizes[-2] if config.use_sde else 0
        self._log_std_shape = (self.layout.n_reals, self.n_noise_features or 1)
        actor_body, critic_body = self._memory_layers() if has_memory else ([], [])
        self._trained = [self.actor, self.critic, *actor_body, *critic_body]
        self._allocate([self.actor, "log_std", *actor_body, self.critic, *critic_body])

        if config.shared_lstm:
            critic_body = [layer.shared() for layer in actor_body]
        critic_body += [JoinStates()] if self.state_size else []
        self.actor_network = Network([*actor_body], self.actor)
        self.critic_network = Network(critic_body, self.critic)
        self.memory_size = sum(layer.memory_size for layer in self._trained)
        self.log_std = self.named(self.parameters)["log_std"]
        if seed is not None:
            self.log_std[...], rng = config.log_std_init, np.random.default_rng(seed)
            for layer in self._trained:
                layer.initialise(rng)

    def _head(self, name: str, sizes: list[int], gain: float) -> Dense:
        return Dense(name, sizes, self.config.activation, gain if self.config.ortho_init else None)

    def _memory_layers(self) -> tuple[list[LSTM], list[Layer]]:
        """As in sb3-contrib, the critic has its own LSTM, or the actor's, or a linear layer."""
        sizes = self.input_size, self.config.lstm_hidden_size
        actor = LSTM("actor_lstm", *sizes)
        if self.config.enable_critic_lstm:
            return [actor], [LSTM("critic_lstm", *sizes, first_column=actor.memory_size)]
        if self.config.shared_lstm:
            return [actor], []
        return [actor], [Dense("critic_linear", [*sizes], "tanh", None)]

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

    def named(self, flat: Array) -> dict[str, Array]:
        """Views, by name, of an array that is laid out like `parameters`."""
        views: dict[str, Array] = {}
        for layer in self._trained:
            views |= layer.named(self.part_of(flat, layer))
        return views | {"log_std": flat[self._spans["log_std"]].reshape(self._log_std_shape)}

    def weights(self) -> dict[str, Array]:
        return self.named(self.parameters)

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.fill(self.parameters, weights)

    def weight_norm(self) -> float:
        return math.sqrt(np.einsum("i,i", self.parameters, self.parameters, dtype=float))

    def fill(self, flat: Array, arrays: dict[str, Any]) -> None:
        """The reverse of `named`."""
        views = self.named(flat)
        for name in sorted(views.keys() | arrays.keys()):
            needed, found = (each[name].shape if name in each else None for each in (views, arrays))
            if needed != found:
                raise UsageError(
                    f"the checkpoint does not fit the networks: {name} is {found}, not {needed}"
                )
        for name, view in views.items():
            view[...] = arrays[name]

    def activation_bytes(self) -> int:
        layers = *self.actor_network.layers, *self.critic_network.layers
        return sum(layer.bytes_per_row for layer in layers)

    def distribution(self, actor: Passes) -> Distribution:
        features = actor.of_layers[-1].layer_inputs()[-1]
        if not self.layout.state_dependent:
            features = features[:, :0]
        return Distribution(self.layout, actor.outputs, features, self.log_std)

    def runner(self, n_rows: int, team: Team | None = None) -> Runner:
        batch = Batch(self, n_rows)
        actor, critic = Passes(self.actor_network, batch), Passes(self.critic_network, batch)
        both = all_of([actor.forward, critic.forward], team)
        distribution = self.distribution(actor)
        return Runner(batch, both, critic.forward, distribution, critic.outputs.ravel())
