"""Adds demonstrations to a policy's normalisers, as if it had played them."""

import numpy as np

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.moments import add_reward
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.normalize import ObservationNormalizer, RunningMoments
from trustclip.imitation.episodes import Demonstration
from trustclip.policies.base import Policy
from trustclip.ppo.adaptation import gamma_for

# The observations count as at least this much play. A few episodes would be outweighed by the first
# rollout, and the clone would change under inputs that had shifted, with no step of learning.
_FEWEST_ROLLOUTS, _FEWEST_STEPS = 100, 200_000
_STEPS_BETWEEN_JUDGMENTS = 64  # few, so that a wild value in a trial costs little of the data


def add_to_normalizers(policy: Policy, episodes: list[Demonstration], in_a_rollout: int) -> None:
    observations = [each.observations for each in episodes]
    states = [each.states for each in episodes if each.states is not None]
    views = [(policy.observation_normalizer, observations), (policy.state_normalizer, states)]
    if policy.design.reads_sets:
        whole = (np.concatenate(each or [np.zeros(0)]) for each in (observations, states))
        views = [(normalizer, [rows]) for normalizer, rows in policy.readings(*whole)]
    for normalizer, readings in views:
        if normalizer and readings:
            _add_readings(normalizer, readings, max(_FEWEST_ROLLOUTS * in_a_rollout, _FEWEST_STEPS))
    if policy.symmetry:
        for name, each in policy.normalizers.items():
            policy.symmetry.pool(name, each)
    policy.take_up_statistics()
    if policy.reward_normalizer and not policy.config.center_rewards:
        for episode in episodes:
            if episode.rewards is not None:
                gamma = gamma_for(policy.config, len(episode.rewards))
                _add_rewards(policy.reward_normalizer, episode.rewards, gamma)


def _add_readings(
    normalizer: ObservationNormalizer, episodes: list[Array], least_count: int
) -> None:
    is_new = normalizer.moments[0] < 1
    for readings in episodes:
        for stretch in _stretches(readings, np.float32):
            normalizer.add(stretch)
            normalizer.judge_trials()
    count, mean, squares = normalizer.moments
    # Nothing is learned of a column that never varies. With no spread, it would be at the limit
    # as soon as it did vary in training, and its untrained weights would upset the clone.
    is_guessed = is_new & normalizer.is_constant
    mean = np.where(is_guessed, normalizer.constants, mean)
    squares = np.where(is_guessed, count, squares)
    weight = np.maximum(1, least_count / count)
    normalizer.load(np.stack([weight * count, mean, weight * squares]), normalizer.trial)


def _add_rewards(normalizer: RunningMoments, rewards: Array, gamma: float) -> None:
    discounted = 0.0
    for stretch in _stretches(rewards, np.float64):
        discounted = _add_returns(normalizer.table, stretch, discounted, float(gamma))
        if normalizer.judge_trials():
            discounted = 0.0


def _stretches(steps: Array, dtype: type) -> list[Array]:
    edges = range(_STEPS_BETWEEN_JUDGMENTS, len(steps), _STEPS_BETWEEN_JUDGMENTS)
    return np.split(np.array(steps, dtype, order="C"), edges)


@kernel
def _add_returns(table: Array, rewards: Array, discounted: float, gamma: float) -> float:
    for step in range(len(rewards)):
        discounted = add_reward(table, rewards[step], gamma * discounted, 1)
    return discounted
