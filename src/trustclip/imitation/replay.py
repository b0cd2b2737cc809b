"""Demonstrations as a rollout, which the learners can read, and a policy's play over a rollout."""

import math
from typing import NamedTuple

import numpy as np

from trustclip.backends.cpu.moments import LIMIT
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.normalize import ObservationNormalizer
from trustclip.imitation.episodes import Demonstration
from trustclip.policies.base import Policy
from trustclip.policies.limits import refuse_if_too_large
from trustclip.ppo.adaptation import gamma_for
from trustclip.ppo.advantages import compute_gae
from trustclip.ppo.rollout import Columns, Rollout

_MOST_SIDE_BY_SIDE = 64  # episodes, for a policy with memory
_ROWS_AT_A_TIME = 256  # for one without


class Played(NamedTuple):
    """What the policy makes of each row of the rollout."""

    actions: Array
    """The likeliest, not yet clipped."""
    log_probs: Array
    """Of the demonstrated actions, less the parts that have log-deviations."""
    values: Array
    feature_squares: Array
    """Under gSDE, the noise's variance is this times the deviation squared. Otherwise it is 0."""


class Replay:
    """Runs a policy over a rollout's rows, with the weights that it has at the time."""

    def __init__(self, policy: Policy, rollout: Rollout) -> None:
        self.policy, self.rollout = policy, rollout
        width = rollout.n_envs if policy.memory_size else min(rollout.valid.size, _ROWS_AT_A_TIME)
        self._runner = policy.runner(width)
        arrays = self._runner.distribution.arrays
        arrays.masks = np.ones((width, self.rollout.masks.shape[2]), bool)
        self.has_log_std = np.zeros(policy.layout.action_size, bool)
        """The entries of an action that are judged by their error, and not by their likelihood."""
        self._scored_parts = []
        for place in policy.layout.places:
            if place.log_std.stop > place.log_std.start:
                self.has_log_std[place.actions] = True
            else:
                self._scored_parts.append(place.kind(arrays, place))

    def play(self) -> Played:
        """This also stores the memory that each chunk now starts from."""
        rollout, columns, runner = self.rollout, self.rollout.rows, self._runner
        batch, distribution, arrays = runner.batch, runner.distribution, runner.distribution.arrays
        n_rows, width = rollout.depth * rollout.n_envs, len(batch.inputs)
        grid = np.resize(np.arange(n_rows), (math.ceil(n_rows / width), width))
        played = Played(np.zeros_like(columns.actions), *np.ones((3, n_rows)))
        if self.policy.memory_size:
            batch.next_memory[...] = rollout.memories[0]
        for step, rows in enumerate(grid):
            if self.policy.memory_size:
                batch.memory[...] = np.where(columns.starts[rows, None], 0, batch.next_memory)
                if (chunk := rollout.chunk_at[step]) >= 0:
                    rollout.memories[chunk] = batch.memory
            batch.inputs[...], batch.states[...] = columns.inputs[rows], columns.states[rows]
            arrays.masks[...] = columns.masks[rows]
            runner.run()
            distribution.mask(width)
            distribution.choose(width, 0)
            played.actions[rows], played.values[rows] = arrays.actions, runner.values
            played.feature_squares[rows] = np.square(arrays.features).sum(axis=1)

            arrays.actions[...], arrays.log_probs[...] = columns.actions[rows], 0
            for part in self._scored_parts:
                part.score(width)
            played.log_probs[rows] = arrays.log_probs
        return played


def as_rollout(policy: Policy, episodes: list[Demonstration]) -> tuple[Rollout, list[Array]]:
    """The episodes, end to end in its columns, and each one's rows. None is marked as valid."""
    heights = np.zeros(min(len(episodes), _MOST_SIDE_BY_SIDE) if policy.memory_size else 1, int)
    rows_of = []
    for episode in episodes:
        column, n_steps = heights.argmin(), len(episode.actions)
        rows_of.append((heights[column] + np.arange(n_steps)) * len(heights) + column)
        heights[column] += n_steps
    n_steps, n_columns = int(heights.max()), len(heights)

    row_bytes = policy.input_size * policy.encoder.dtype.itemsize + 4 * policy.state_size + 100
    refuse_if_too_large(n_steps * n_columns * row_bytes, "the demonstrations", "their number")
    rollout = Rollout(policy, n_steps, n_columns)
    rollout.masks[...] = True
    for episode, rows in zip(episodes, rows_of, strict=True):
        _record(policy, episode, rollout.rows, rows)
    return rollout, rows_of


def _record(policy: Policy, episode: Demonstration, columns: Columns, rows: Array) -> None:
    _stack(episode.observations, policy.observation_normalizer, columns.inputs, rows)
    if episode.states is not None:
        _stack(episode.states, policy.state_normalizer, columns.states, rows)
    columns.actions[rows], columns.starts[rows[0]] = episode.actions, True
    if episode.masks is not None:
        columns.masks[rows] = episode.masks
    if episode.rewards is not None:
        columns.returns[rows] = _returns(policy, episode.rewards, episode.is_cut)


def _stack(
    readings: Array, normalizer: ObservationNormalizer | None, view: Array, rows: Array
) -> None:
    """As a player would: the newest frame is last, and those before the episode stay 0."""
    frames = normalizer(readings) if normalizer else readings
    stacks = view.reshape(len(view), -1, frames.shape[1])
    for age in range(min(stacks.shape[1], len(rows))):
        stacks[rows[age:], -1 - age] = frames[: len(rows) - age]


def _returns(policy: Policy, rewards: Array, is_cut: bool) -> Array:
    """Discounted, in the critic's units. A cut episode is taken to go on at its mean reward."""
    if normalizer := policy.reward_normalizer:
        rewards = (rewards / normalizer.spread).clip(-LIMIT, LIMIT)
    gamma = gamma_for(policy.config, len(rewards), terminates=not is_cut)
    zeros, next_values = np.zeros((2, len(rewards)))
    if is_cut and gamma < 1:
        next_values[-1] = rewards.mean() / (1 - gamma)
    return compute_gae(rewards, zeros, next_values, zeros, zeros, gamma, gae_lambda=1.0)[1]
