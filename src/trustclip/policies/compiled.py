"""The built-in policy: separate actor and critic MLPs in one flat buffer, with or without LSTMs."""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.calls import Task
from trustclip.backends.cpu.partner import Pair, Partner
from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.errors import UsageError
from trustclip.nn.layers import MLP, n_parameters
from trustclip.nn.lstm import LSTM, n_lstm_parameters
from trustclip.policies.base import Policy, Runner
from trustclip.policies.distribution import Distribution
from trustclip.policies.limits import refuse_if_too_large
from trustclip.policies.network import Network, Recurrence, WithState, new_rows
from trustclip.settings.config import PPOConfig

_LINE = 16  # each part of the buffer starts a cache line, so that two cores never share one
# From this many multiplications, a pass is worth handing to another core.
_SHARED_WORK = 20_000


class MlpPolicy(Policy):
    """`parameters` and `gradients` hold the actor's parts, and from `critic_start` the critic's.

    With memory, each MLP has a layer in front of it. As in sb3-contrib, the actor's is an LSTM, and
    the critic's is another, or the actor's (which it does not train), or a linear layer.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        config: PPOConfig,
        kind: str,
        seed: int | None,
        seating: Seating | None = None,
    ) -> None:
        """With no `seed`, the weights are left at 0, to be loaded."""
        super().__init__(encoder, codec, config, kind, seating)
        if config.device not in ("auto", "cpu"):
            raise UsageError(
                f"the MLP runs on the CPU: device {config.device} needs a torch policy"
            )
        has_memory, n_inputs, n_units = kind == "mlp_lstm", self.input_size, config.lstm_hidden_size
        actor, critic = (
            [n_units if has_memory else n_inputs, *hidden, n_outputs]
            for hidden, n_outputs in zip(
                hidden_widths(config), (self.layout.n_outputs, 1), strict=True
            )
        )
        critic[0] += self.state_size
        self._log_std_shape = (self.layout.n_reals, actor[-2] if config.use_sde else 1)
        sizes = {"actor": n_parameters(actor), "log_std": math.prod(self._log_std_shape)}
        if has_memory:
            sizes["actor_lstm"] = n_lstm_parameters(n_inputs, n_units)
        sizes["critic"] = n_parameters(critic)
        if has_memory and config.enable_critic_lstm:
            sizes["critic_lstm"] = sizes["actor_lstm"]
        elif has_memory and not config.shared_lstm:
            sizes["critic_linear"] = n_parameters([n_inputs, n_units])
        homes = self._allocate(sizes)

        self.actor = MLP(actor, config.activation, _zeros=homes["actor"])
        self.critic = MLP(critic, config.activation, _zeros=homes["critic"])
        self._parts: dict[str, MLP | LSTM] = {"actor": self.actor, "critic": self.critic}
        for name in "actor_lstm", "critic_lstm":
            if name in homes:
                self._parts[name] = LSTM(n_inputs, n_units, homes[name])
                self.memory_size += 2 * n_units
        if "critic_linear" in homes:
            self._parts["critic_linear"] = MLP([n_inputs, n_units], _zeros=homes["critic_linear"])
        self.log_std = self.named(self.parameters)["log_std"]
        if seed is not None:
            self._initialise(np.random.default_rng(seed))

    def _allocate(self, sizes: dict[str, int]) -> dict[str, Array]:
        """Each part's (parameters, gradients)."""
        refuse_if_too_large(
            32 * sum(sizes.values()), "the networks", "net_arch, frame_stack or lstm_hidden_size"
        )
        self._spans, end = {}, 0
        for name, size in sizes.items():
            self._spans[name] = slice(end, end + size)
            end += size + -size % _LINE
        self.parameters, self.gradients = both = new_rows(2, end)
        self.critic_start = self._spans["critic"].start
        return {name: both[:, span] for name, span in self._spans.items()}

    def _initialise(self, rng: np.random.Generator) -> None:
        self.log_std[...] = self.config.log_std_init
        for name, part in self._parts.items():
            if self.config.ortho_init and isinstance(part, MLP) and name != "critic_linear":
                part.start_orthogonal(0.01 if name == "actor" else 1.0, rng)
                continue
            for weight, bias in part.layers():  # as torch's layers start
                bound = (part.size if isinstance(part, LSTM) else len(weight)) ** -0.5
                for array in weight, bias:
                    array[...] = rng.uniform(-bound, bound, array.shape)

    def front_of(self, network: MLP) -> tuple[MLP | LSTM | None, int]:
        """The layer before the actor or the critic, and the first column of its memory."""
        parts, is_critic = self._parts, network is self.critic
        if is_critic and "critic_lstm" in parts:
            return parts["critic_lstm"], self.memory_size // 2
        return parts.get("critic_linear" if is_critic else "") or parts.get("actor_lstm"), 0

    def trains_its_front(self, network: MLP) -> bool:
        return network is self.actor or not self.config.shared_lstm

    def named(self, flat: Array) -> dict[str, Array]:
        """Views, by name, of an array that is laid out like `parameters`."""
        views: dict[str, Array] = {}
        for name, part in self._parts.items():
            for index, (weight, bias) in enumerate(part.layers(flat[self._spans[name]])):
                views |= {f"{name}.{index}.weight": weight, f"{name}.{index}.bias": bias}
        return views | {"log_std": flat[self._spans["log_std"]].reshape(self._log_std_shape)}

    def weights(self) -> dict[str, Array]:
        return self.named(self.parameters)

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.fill(self.parameters, weights)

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
        hidden = sum(self.actor.sizes[1:-1]) + sum(self.critic.sizes[1:-1])
        return 4 * hidden + (128 * self.config.lstm_hidden_size if self.memory_size else 0)

    def is_worth_two_cores(self, n_rows: int) -> bool:
        smaller_half = min(self.critic_start, self.parameters.size - self.critic_start)
        return bool(n_rows * smaller_half >= _SHARED_WORK)

    def distribution(self, actor: Network) -> Distribution:
        no_features = np.zeros((len(actor.inputs), 0), np.float32)
        features = actor.features() if self.layout.state_dependent else no_features
        return Distribution(self.layout, actor.outputs, features, self.log_std)

    def runner(self, n_rows: int, partner: Partner | None = None) -> Runner:
        inputs, next_inputs = (new_rows(n_rows, self.input_size) for _ in range(2))
        memory, next_memory = (new_rows(n_rows, self.memory_size) for _ in range(2))
        states, next_states = (new_rows(n_rows, self.state_size) for _ in range(2))
        actor = Network(self.actor, *self._features(self.actor, inputs, memory, next_memory))
        critic = self._bound_critic(inputs, states, memory, next_memory)
        ahead = self._bound_critic(next_inputs, next_states, memory, next_memory[:0])
        if partner is None or not self.is_worth_two_cores(n_rows):
            partner = Partner()  # which nobody wakes
        return Runner(
            inputs=inputs,
            memory=memory,
            run=Pair(partner, actor.run, critic.run).run,
            distribution=self.distribution(actor),
            values=critic.outputs.ravel(),
            next_memory=next_memory,
            next_inputs=next_inputs,
            wanted=ahead.wanted,
            run_critic=ahead.run,
            next_values=ahead.outputs.ravel(),
            states=states,
            next_states=next_states,
        )

    def _bound_critic(
        self, inputs: Array, states: Array, memory: Array, next_memory: Array
    ) -> Network:
        features, feeder = self._features(self.critic, inputs, memory, next_memory)
        if not self.state_size:
            return Network(self.critic, features, feeder)
        joined = WithState(features, states, feeder)
        return Network(self.critic, joined.outputs, joined.run)

    def _features(
        self, network: MLP, inputs: Array, memory: Array, next_memory: Array
    ) -> tuple[Array, Task | None]:
        """What the actor or the critic makes of its observations first, and what computes that."""
        front, first_column = self.front_of(network)
        if front is None:
            return inputs, None
        if isinstance(front, MLP):
            linear = Network(front, inputs)
            return linear.outputs, linear.run
        recurrence = Recurrence(front, first_column, inputs)
        recurrence.memory = memory
        recurrence.next_memory = next_memory if self.trains_its_front(network) else next_memory[:0]
        return recurrence.outputs, recurrence.step


def hidden_widths(config: PPOConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The actor's and the critic's."""
    widths = config.net_arch
    return (widths["pi"], widths["vf"]) if isinstance(widths, dict) else (widths, widths)
