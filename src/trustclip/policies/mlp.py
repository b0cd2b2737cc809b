"""The built-in policy: separate actor and critic MLPs in one flat buffer."""

from typing import Any

import numpy as np
from numba.core import types

from trustclip.backends.cpu import dense
from trustclip.backends.cpu.activations import ACTIVATIONS
from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import FLAT, ROWS, Routine
from trustclip.backends.cpu.partner import Pair, Partner
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.envs.actions import ActionCodec
from trustclip.envs.observations import ObservationEncoder
from trustclip.errors import UsageError
from trustclip.nn.layers import MLP, n_parameters
from trustclip.policies.base import Policy, Runner
from trustclip.policies.distribution import Distribution
from trustclip.policies.limits import refuse_if_too_large
from trustclip.settings.config import PPOConfig

_LINE = 16  # each part of the buffer starts a cache line, so that two cores never share one
# From this many multiplications, a pass is worth handing to another core.
_SHARED_WORK = 20_000

NETWORK_TYPES = (FLAT, types.int64[::1], types.int64, ROWS, types.float32[:, :, ::1], ROWS)
"""Of the arguments that `mlp_forward` and `mlp_backward` start with."""


class Network(Bundle):
    """An MLP, bound to arrays for a batch of rows."""

    parameters: Array
    widths: Array
    activation: int
    inputs: Array
    hidden: Array
    outputs: Array
    wanted: Array
    mlp_forward: Routine

    def __init__(self, mlp: MLP, inputs: Array) -> None:
        self.parameters, self.widths = mlp.parameters, np.array(mlp.sizes, np.int64)
        self.activation, self.inputs = ACTIVATIONS.index(mlp.activation), inputs
        self.hidden = dense.new_hidden(mlp.sizes, self.activation, len(inputs), np.float32)
        self.outputs = new_rows(len(inputs), mlp.sizes[-1])
        self.wanted = np.zeros(len(inputs), bool)
        self.mlp_forward = Routine.of(dense.mlp_forward, *NETWORK_TYPES)

    def features(self) -> Array:
        """What the last layer is given."""
        layers = [self.inputs, *dense.hidden_outputs(self.widths.tolist(), self.hidden)]
        return layers[-1][: len(self.inputs)]

    @compiled
    def forward(self, start: int, stop: int) -> None:
        inputs, outputs = self.inputs[start:stop], self.outputs[start:stop]
        self.mlp_forward(
            self.parameters, self.widths, self.activation, inputs, self.hidden, outputs
        )

    @compiled
    def forward_all(self) -> None:
        self.forward(0, len(self.inputs))

    @compiled
    def forward_wanted(self) -> None:
        start = 0
        for row in range(len(self.wanted) + 1):
            if row == len(self.wanted) or not self.wanted[row]:
                self.forward(start, row)
                start = row + 1


def new_rows(n_rows: int, width: int) -> Array:
    return aligned_zeros(n_rows * width, np.float32).reshape(n_rows, width)


class MlpPolicy(Policy):
    """`parameters` and `gradients` hold the actor, the log-deviations and the critic."""

    def __init__(
        self, encoder: ObservationEncoder, codec: ActionCodec, config: PPOConfig, seed: int | None
    ) -> None:
        """With no `seed`, the weights are left at 0, to be loaded."""
        super().__init__(encoder, codec, config, "mlp")
        if config.device not in ("auto", "cpu"):
            raise UsageError(
                f"the MLP runs on the CPU: device {config.device} needs a torch policy"
            )
        actor_hidden, critic_hidden = hidden_widths(config)
        actor = [self.input_size, *actor_hidden, self.layout.n_outputs]
        critic = [self.input_size, *critic_hidden, 1]
        self._log_std_shape = (self.layout.n_reals, actor[-2] if config.use_sde else 1)
        sizes = (
            n_parameters(actor),
            self.layout.n_reals * self._log_std_shape[1],
            n_parameters(critic),
        )
        refuse_if_too_large(32 * sum(sizes), "the networks", "net_arch or frame_stack")

        self._spans, end = [], 0
        for size in sizes:
            self._spans.append(slice(end, end + size))
            end += -(-size // _LINE) * _LINE
        both = new_rows(2, end)
        self.parameters, self.gradients = both
        self.actor = MLP(actor, config.activation, _zeros=both[:, self._spans[0]])
        self.critic = MLP(critic, config.activation, _zeros=both[:, self._spans[2]])
        self.log_std = self.named(self.parameters)["log_std"]
        self.critic_start = self._spans[2].start
        if seed is not None:
            self._initialise(np.random.default_rng(seed))

    def _initialise(self, rng: np.random.Generator) -> None:
        self.log_std[...] = self.config.log_std_init
        for network, output_gain in (self.actor, 0.01), (self.critic, 1.0):
            if self.config.ortho_init:
                network.start_orthogonal(output_gain, rng)
                continue
            for weight, bias in network.layers():  # as torch.nn.Linear starts
                bound = len(weight) ** -0.5
                for array in weight, bias:
                    array[...] = rng.uniform(-bound, bound, array.shape)

    def named(self, flat: Array) -> dict[str, Array]:
        """Views, by name, of an array that is laid out like `parameters`."""
        actor, log_std, critic = (flat[span] for span in self._spans)
        views: dict[str, Array] = {}
        for name, layers in (
            ("actor", self.actor.layers(actor)),
            ("critic", self.critic.layers(critic)),
        ):
            for index, (weight, bias) in enumerate(layers):
                views |= {f"{name}.{index}.weight": weight, f"{name}.{index}.bias": bias}
        return views | {"log_std": log_std.reshape(self._log_std_shape)}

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
        return 4 * (sum(self.actor.sizes[1:-1]) + sum(self.critic.sizes[1:-1]))

    def is_worth_two_cores(self, n_rows: int) -> bool:
        return n_rows * min(self.actor.parameters.size, self.critic.parameters.size) >= _SHARED_WORK

    def distribution(self, actor: Network) -> Distribution:
        no_features = np.zeros((len(actor.inputs), 0), np.float32)
        features = actor.features() if self.layout.state_dependent else no_features
        return Distribution(self.layout, actor.outputs, features, self.log_std)

    def runner(self, n_rows: int, partner: Partner | None = None) -> Runner:
        inputs = new_rows(n_rows, self.input_size)
        actor, critic = Network(self.actor, inputs), Network(self.critic, inputs)
        ahead = Network(self.critic, new_rows(n_rows, self.input_size))
        if partner is None or not self.is_worth_two_cores(n_rows):
            partner = Partner()  # which nobody wakes
        return Runner(
            inputs=inputs,
            distribution=self.distribution(actor),
            values=critic.outputs.ravel(),
            run=Pair(partner, actor.forward_all, critic.forward_all).run,
            next_inputs=ahead.inputs,
            wanted=ahead.wanted,
            next_values=ahead.outputs.ravel(),
            run_critic=ahead.forward_wanted,
        )


def hidden_widths(config: PPOConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The actor's and the critic's."""
    widths = config.net_arch
    return (widths["pi"], widths["vf"]) if isinstance(widths, dict) else (widths, widths)
