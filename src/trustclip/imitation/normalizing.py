"""Adds demonstrations to a policy's normalisers, as if it had played them."""

from itertools import accumulate

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.normalize import RunningMoments
from trustclip.imitation.episodes import Demonstration
from trustclip.policies.base import Policy

# The observations count as at least this much play. A few episodes would be outweighed by the first
# rollout, and the clone would change under inputs that had shifted, with no step of learning.
_FEWEST_ROLLOUTS, _FEWEST_STEPS = 100, 200_000


def add_to_normalizers(policy: Policy, episodes: list[Demonstration], in_a_rollout: int) -> None:
    observations = [each.observations for each in episodes]
    states = [each.states for each in episodes if each.states is not None]
    views = (policy.observation_normalizer, observations), (policy.state_normalizer, states)
    for normalizer, readings in views:
        if normalizer and readings:
            _add_samples(normalizer, readings)
            count, mean, squares = normalizer.moments
            weight = np.maximum(1, max(_FEWEST_ROLLOUTS * in_a_rollout, _FEWEST_STEPS) / count)
            normalizer.load(np.stack([weight * count, mean, weight * squares]))
    rewards = [each.rewards for each in episodes if each.rewards is not None]
    if policy.reward_normalizer and rewards and not policy.config.center_rewards:
        gamma = policy.config.gamma
        returns = (
            accumulate(each.tolist(), lambda so_far, r: gamma * so_far + r) for each in rewards
        )
        _add_samples(policy.reward_normalizer, [np.array([*each])[:, None] for each in returns])


def _add_samples(normalizer: RunningMoments, batches: list[Array]) -> None:
    count, mean, squares = normalizer.moments
    is_new = count < 1
    for batch in batches:  # by the parallel rule of Chan, Golub and LeVeque
        size, shift = len(batch), batch.mean(axis=0, dtype=float) - mean
        between = shift**2 * count * size / (count + size)
        squares = squares + size * batch.var(axis=0, dtype=float) + between
        count = count + size
        mean = mean + shift * size / count
    # Nothing is learned of a column that never varies. With no spread, it would be at the limit
    # as soon as it did vary, and its untrained weights would upset the clone.
    is_constant = np.logical_and.reduce([(each == batches[0][0]).all(axis=0) for each in batches])
    normalizer.load(np.stack([count, mean, np.where(is_new & is_constant, count, squares)]))
