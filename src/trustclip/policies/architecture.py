"""The layers of a policy's networks. Both engines build from this one description.

    inputs -> trunk (CNNs) -+-> actor's body (LSTM)  -> actor's head  -> outputs
                            +-> critic's body        -> critic's head -> value

A layer's name is its place in torch's module. The trunk and the bodies may be missing, and a
user's module stands in for both.
"""

import math
from itertools import pairwise
from typing import Literal

from trustclip.policies.base import Policy
from trustclip.policies.layers.activation import Activation
from trustclip.policies.layers.base import Layer
from trustclip.policies.layers.cells import TakeCells
from trustclip.policies.layers.dense import Dense
from trustclip.policies.layers.join import JoinStates
from trustclip.policies.layers.lstm import LSTM
from trustclip.policies.layers.network import Architecture, Network
from trustclip.policies.layers.trunk import Trunk
from trustclip.settings.config import DEFAULT_WIDTHS


class Architect:
    """Describes the networks that a policy's settings call for."""

    def __init__(self, policy: Policy, seed: int | None) -> None:
        """With no `seed`, weights are to be loaded, so no time is spent on orthogonal ones."""
        self._policy = policy
        self._config = policy.config
        self._is_orthogonal = policy.config.ortho_init and seed is not None
        self._has_own_view = policy.critic_encoder is not None

    def built_in(self) -> Architecture:
        """An MLP or a ready CNN, with or without an LSTM."""
        policy, design = self._policy, self._policy.design
        trunk, width = None, policy.input_size
        if design.is_cnn:
            name = "body.extractor" if design.has_lstm else "body"
            trunk = Trunk(name, policy.encoder, policy.n_frames, self._is_orthogonal)
            width = trunk.n_features
        actor_body, critic_body = list[Layer](), list[Layer]()
        if design.has_lstm:
            lstm = LSTM("body.cells.0", width, self._config.lstm_hidden_size)
            actor_body, critic_body, width = [lstm], self._critic_body(lstm), lstm.n_units
        is_bare = design.is_cnn and policy.encoder.is_box
        actor = self._actor(actor_body, width, is_bare)
        return Architecture(trunk, actor, self._critic(critic_body, width, is_bare))

    def on_features(self, width: int) -> Architecture:
        """The heads for a module that gives features."""
        critic = self._critic([], width, is_bare=not self._has_own_view)
        return Architecture(None, self._actor([], width, is_bare=True), critic)

    def on_outputs_and_values(self) -> Architecture:
        """Such a module never sees the states, so a critic that reads them is an MLP of ours."""
        nothing = Network([], [])
        critic = self._critic([], 1, False, number=0) if self._policy.state_size else nothing
        return Architecture(None, nothing, critic)

    def on_sets(self, width: int, critic_width: int, n_outputs: int) -> Architecture:
        """The heads for pooled sets. The actor needs none if a pointer gives all its outputs."""
        actor = self._mlp(0, [width, *self._hidden_widths("pi", False)], n_outputs, gain=0.01)
        critic = self._mlp(1, [critic_width, *self._hidden_widths("vf", False)], 1, gain=1.0)
        return Architecture(None, Network([], actor if n_outputs else []), Network([], critic))

    def _critic_body(self, actor: LSTM) -> list[Layer]:
        """As in sb3-contrib, the critic has its own LSTM, or the actor's, or a linear layer.

        On a view of its own it has an LSTM or nothing, and beside a CNN nothing.
        """
        config, has_trunk = self._config, self._policy.design.is_cnn
        if self._has_own_view and (has_trunk or not config.enable_critic_lstm):
            return []
        if config.enable_critic_lstm:
            n_inputs = self._policy.state_size if self._has_own_view else actor.n_inputs
            return [LSTM("body.cells.1", n_inputs, actor.n_units, first_column=actor.memory_size)]
        if config.shared_lstm:
            return [actor.shared()]
        linear = Dense("body.critic_linear", actor.n_inputs, actor.n_units, gain=None)
        return [TakeCells(), linear] if has_trunk else [linear]

    def _actor(self, body: list[Layer], width: int, is_bare: bool) -> Network:
        widths = [width, *self._hidden_widths("pi", is_bare)]
        return Network(body, self._mlp(0, widths, self._policy.layout.n_outputs, gain=0.01))

    def _critic(self, body: list[Layer], width: int, is_bare: bool, number: int = 1) -> Network:
        state_size, joins = self._policy.state_size, list[Layer]()
        if self._has_own_view:
            width = width if body else state_size
        elif state_size:
            joins, width = [JoinStates()], width + state_size
        mlp = self._mlp(number, [width, *self._hidden_widths("vf", is_bare)], 1, gain=1.0)
        return Network(body, [*joins, *mlp], "states" if self._has_own_view else "inputs")

    def _hidden_widths(self, key: Literal["pi", "vf"], is_bare: bool) -> tuple[int, ...]:
        """The default `net_arch` is the MLP's. As in SB3, bare features go straight to outputs."""
        widths = self._config.net_arch
        if isinstance(widths, dict):
            return widths[key]
        return () if is_bare and widths == DEFAULT_WIDTHS else widths

    def _mlp(self, number: int, widths: list[int], n_outputs: int, gain: float) -> list[Layer]:
        """Hidden layers of these widths, and an output layer that starts with `gain`."""
        hidden_gain, output_gain = (math.sqrt(2), gain) if self._is_orthogonal else (None, None)
        layers: list[Layer] = []

        def next_name() -> str:
            return f"hidden.{number}.{len(layers)}"

        for n_inputs, width in pairwise(widths):
            layers.append(Dense(next_name(), n_inputs, width, hidden_gain))
            layers.append(Activation(next_name(), self._config.activation))
        return [*layers, Dense(f"heads.{number}", widths[-1], n_outputs, output_gain)]
