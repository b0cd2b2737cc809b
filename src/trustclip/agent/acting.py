"""A policy's actions on observations that the user supplies."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import assemble
from trustclip.envs.stepping.batch import Observed
from trustclip.errors import UsageError
from trustclip.games.roles import Roles
from trustclip.policies.base import Policy, refuse_whole_result
from trustclip.policies.masks import require_mask
from trustclip.policies.player import Player
from trustclip.policies.resizing import for_observations


@dataclass(frozen=True)
class Prediction:
    """What `PPO.predict_batch` gives. Each array has a row for each observation."""

    actions: Any
    """As a vector env's `step` takes them."""
    values: Array | None
    """None without the entries in `critic_keys`. NaN if the critic reads the env's `state()`."""
    log_probs: Array
    """A continuous action counts as it was before it was clipped to its bounds."""
    probabilities: Array | None
    """For each value of each choice, and for each bit being 1. None with continuous actions."""


class AgentPlayer:
    """Plays episodes step by step, keeping the memory, frames and noise in between."""

    def __init__(self, policy: Policy, rng: np.random.Generator | None, n_envs: int | None) -> None:
        """With no `n_envs`, it takes and gives one env's values, not batches."""
        self._own_policy = policy
        self._rng = rng
        self._is_batch = n_envs is not None
        self._play_with(policy, n_envs or 1)

    def _play_with(self, policy: Policy, n_envs: int) -> None:
        self._policy = policy
        shape = (n_envs, policy.encoder.size)
        self._seen = Observed(np.zeros(shape, policy.encoder.dtype), None, None)
        if policy.critic_encoder:
            states = np.zeros((shape[0], policy.critic_encoder.size), np.float32)
            self._seen.states = self._seen.final_states = states
        self._player = Player(policy, self._seen, self._rng)
        self._no_masks = self._player.distribution.arrays.masks

    def _fitted(self, observations: Any, action_masks: Any) -> Policy:
        """The policy for sets of the sizes in this batch."""
        policy = for_observations(self._own_policy, observations, action_masks)
        if policy is not self._policy:
            self._play_with(policy, len(self._seen.starts))
        return policy

    def reset(self, ended: Any = None) -> None:
        """Start new episodes: in every env, or in those for which `ended` is true."""
        if ended is None:
            self._player.forget_noise()
        elif to_numpy(ended).size != len(self._seen.starts):
            raise UsageError(
                f"ended must have one truth value for each of {len(self._seen.starts)}"
            )
        self._seen.starts[...] |= True if ended is None else to_numpy(ended).astype(bool).ravel()

    def __call__(self, observation: Any, action_mask: Any = None, *, agent: Any = None) -> Any:
        """The action, as `env.step` takes it. With `agent_index`, `agent` says whose it is."""
        policy = self._own_policy
        if self._is_batch:
            observation, action_mask = policy.roster.batch_as_seen(observation, action_mask, agent)
            policy = self._fitted(observation, action_mask)
            self._act(encoded_batch(policy, observation), action_mask)
            return policy.codec.batch(self._player.actions)
        observation, action_mask = policy.as_seen(observation, action_mask, agent)
        masks = None if action_mask is None else [action_mask]
        policy = self._fitted([observation], masks)
        self._act(policy.encoded(observation), masks)
        return policy.codec.each(self._player.actions)[0]

    def _act(self, observations: Array, action_masks: Any) -> None:
        seen, player = self._seen, self._player
        if len(observations) != len(seen.starts):
            raise UsageError(f"expected {len(seen.starts)} observations, not {len(observations)}")
        if action_masks is None and self._policy.codec.mask_columns:
            action_masks = observations[:, self._policy.codec.mask_columns]
        if action_masks is not None:
            player.distribution.arrays.masks = _checked_masks(
                self._policy, action_masks, observations
            )
        elif player.distribution.arrays.masks is not self._no_masks:
            player.distribution.arrays.masks = self._no_masks
        require_mask(self._policy, player.distribution.arrays.masks)
        seen.observations[...] = observations
        player.observe()
        seen.starts[...] = False
        player.act()

    def predict(self, observations: Array, action_masks: Any, states: Array | None) -> Prediction:
        """One step on encoded observations, with its values and probabilities."""
        policy, distribution = self._policy, self._player.distribution
        self._seen.states[...] = 0 if states is None else states
        self._act(observations, action_masks)
        values = self._player.values * (np.nan if policy.config.critic_state else 1)
        return Prediction(
            actions=policy.codec.batch(distribution.arrays.actions),
            values=None if policy.critic_encoder and states is None else values,
            log_probs=distribution.arrays.log_probs.astype(np.float32),
            probabilities=policy.layout.probabilities(distribution.arrays.outputs),
        )


class GroupsPlayer:
    """An `AgentPlayer` for each agent of a game with groups."""

    def __init__(self, roles: Roles, rng: np.random.Generator | None, n_envs: int | None) -> None:
        self._roles, self._rng, self._n_envs = roles, rng, n_envs
        self._players: dict[object, AgentPlayer] = {}

    def reset(self, ended: Any = None) -> None:
        """Start new episodes: in every env, or in those for which `ended` is true."""
        for player in self._players.values():
            player.reset(ended)

    def __call__(self, observation: Any, action_mask: Any = None, *, agent: Any = None) -> Any:
        """The action, as `env.step` takes it. `agent` says whose it is."""
        policy = self._roles.policy_of_all(agent) if self._n_envs else self._roles.policy_of(agent)
        key = tuple(agent) if self._n_envs and agent is not None else agent
        if key not in self._players:
            self._players[key] = AgentPlayer(policy, self._rng, self._n_envs)
        return self._players[key](observation, action_mask, agent=agent)


class Predictor:
    """Single decisions. It keeps a player for one observation, and one for the last batch size."""

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self._policy, self._rng, self._lock = policy, rng, threading.Lock()
        self._players: dict[tuple[bool, bool], tuple[object, AgentPlayer]] = {}

    def _player(self, policy: Policy, deterministic: bool, n_rows: int | None) -> AgentPlayer:
        if self._policy.remembers:
            raise UsageError(
                "this agent acts on earlier observations too, and predict would show it only one: "
                "use agent.player()"
            )
        key = bool(deterministic), n_rows is None
        if key not in self._players or self._players[key][0] != (policy, n_rows):
            rng = None if deterministic else self._rng
            self._players[key] = (policy, n_rows), AgentPlayer(policy, rng, n_rows)
        player = self._players[key][1]
        if not deterministic:
            player.reset()  # for new noise
        return player

    def one(self, observation: Any, deterministic: bool, action_mask: Any, agent: Any) -> Any:
        with self._lock:
            player = self._player(self._policy, deterministic, None)
            return player(observation, action_mask, agent=agent)

    def batch(
        self, observations: Any, deterministic: bool, action_masks: Any, agents: Any
    ) -> Prediction:
        observations, action_masks = self._policy.roster.batch_as_seen(
            observations, action_masks, agents
        )
        if isinstance(observations, Iterator):
            observations = list(observations)
        policy = for_observations(self._policy, observations, action_masks)
        rows, states = encoded_batch(policy, observations), None
        if (critic := policy.critic_encoder) and _holds(observations, critic):
            states = encoded_batch(policy, observations, critic)
        with self._lock:
            player = self._player(policy, deterministic, len(rows))
            return player.predict(rows, action_masks, states)


def _holds(observations: Any, view: ObservationEncoder) -> bool:
    """Whether a batch of Dict observations has all of a view's entries."""
    dicts = [observations] if isinstance(observations, Mapping) else observations
    return all(leaf.path[0] in each for each in dicts for leaf in view.leaves)


def encoded_batch(
    policy: Policy, observations: Any, view: ObservationEncoder | None = None
) -> Array:
    """From a list of observations, or from a batch as a vector env gives it."""
    encoder = view or policy.encoder
    if not isinstance(encoder.space, spaces.Tuple | spaces.Dict):
        refuse_whole_result(observations)
    if isinstance(observations, np.ndarray) and encoder.is_box:
        if observations.shape[1:] != encoder.space.shape or not observations.size:
            raise UsageError(
                f"a batch has an axis before the observation's shape {encoder.space.shape}, "
                f"but this has shape {observations.shape}: for one observation, use predict"
            )
        if observations.dtype == encoder.dtype and np.isfinite(observations).all():
            return observations.reshape(len(observations), -1)
    elif isinstance(observations, Mapping) or (
        isinstance(observations, tuple) and isinstance(encoder.space, spaces.Tuple)
    ):
        try:
            rows = zip(*(leaf.pick(observations) for leaf in encoder.leaves), strict=True)
            observations = [assemble(encoder.space, iter(row)) for row in rows]
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"this is not a batch from {encoder.space}: {error!r}") from error
    if not np.iterable(observations):
        raise UsageError("expected a batch of observations: for one observation, use predict")
    if not (encoded := [policy.encoded(each, encoder) for each in observations]):
        raise UsageError("the batch of observations is empty")
    return np.concatenate(encoded)


def _checked_masks(policy: Policy, action_masks: Any, observations: Array) -> Array:
    if len(action_masks) != (n_rows := len(observations)):
        raise UsageError(f"expected {n_rows} action masks, not {len(action_masks)}")
    masks = [*map(policy.masks, action_masks, observations)]
    if len({each.size for each in masks}) > 1:
        raise UsageError("some of the action masks are None: give one for each observation")
    return np.concatenate(masks)
