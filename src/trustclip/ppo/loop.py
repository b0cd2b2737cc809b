"""The PPO loop: collect a rollout, then update on it. It never asks what it is training."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trustclip.backends.cpu.training import minibatch_sums, standardise_minibatches
from trustclip.backends.tensors import Array
from trustclip.envs.batch import EnvBatch
from trustclip.losses import MSELoss, PPOClippedLoss
from trustclip.policies.base import Policy
from trustclip.ppo.buffer import Batch, RolloutBuffer
from trustclip.ppo.ranks import Ranks
from trustclip.settings.config import PPOConfig, scheduled


class Rates(NamedTuple):
    """The scheduled settings of one iteration."""

    learning_rate: float
    clip_range: float
    ent_coef: float

    @classmethod
    def at(cls, config: PPOConfig, remaining: float) -> "Rates":
        return cls(*(scheduled(getattr(config, name), remaining) for name in cls._fields))


class Losses(NamedTuple):
    """One minibatch's figures."""

    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float


def collect(
    policy: Policy,
    envs: EnvBatch,
    buffer: RolloutBuffer,
    config: PPOConfig,
    rng: np.random.Generator,
) -> None:
    """Fill the buffer by playing the policy, and estimate the advantages."""
    head, cut_observations = policy.head, []
    buffer.clear()
    for noise in head.noise(rng, (config.n_steps, envs.n_envs)):
        observations, masks = envs.observations, envs.masks
        actions = head.sample(head.masked(policy.act(observations), masks), noise)
        rewards, terminated, truncated, real, cut = envs.step(actions)
        buffer.add(observations, actions, rewards, terminated, truncated, real, masks)
        if cut is not None:
            cut_observations.append(cut)

    # Acting needed neither values nor log-probabilities, so they are computed once, in bulk.
    masks = None if buffer.masks is None else buffer.flat(buffer.masks)
    seen = buffer.flat(buffer.observations)
    log_probs, values = assess(policy, seen, buffer.flat(buffer.actions), masks, config)
    values = values.reshape(buffer.rewards.shape)
    _, later = _forward_in_pieces(
        policy, np.concatenate([envs.observations, *cut_observations]), config
    )
    next_values = np.concatenate([values[1:], later[None, : envs.n_envs]])
    next_values[buffer.truncated & ~buffer.terminated] = later[envs.n_envs :]
    buffer.finish(
        log_probs.reshape(values.shape), values, next_values, config.gamma, config.gae_lambda
    )


def update(
    policy: Policy,
    buffer: RolloutBuffer,
    config: PPOConfig,
    rates: Rates,
    rng: np.random.Generator,
    ranks: Ranks,
) -> list[Losses]:
    """Improve the policy on the buffer's rollout."""
    head, ppo_loss, mse_loss = policy.head, PPOClippedLoss(), MSELoss()
    learning_rate, clip_range, ent_coef = rates
    history = []
    for minibatches in _epochs(buffer, config, rng, ranks):
        for batch in minibatches:
            outputs, values = policy.forward(batch.observations, training=True)
            objective, stats = head.loss_forward(
                ppo_loss,
                head.masked(outputs, batch.masks),
                batch.actions,
                batch.log_probs,
                batch.advantages,
                clip_range,
                ent_coef,
            )
            value_loss, grad_values = _value_loss(mse_loss, values, batch, config)
            policy_loss = objective + ent_coef * stats.entropy
            history.append(Losses(policy_loss, value_loss, stats.entropy, *stats[:2]))
            if config.target_kl and ranks.mean(stats.approx_kl) > 1.5 * config.target_kl:
                return history

            policy.backward(head.loss_backward(ppo_loss), grad_values)
            if ranks.size > 1:
                policy.average_gradients(ranks.average)
            policy.step(learning_rate, config.max_grad_norm)
    return history


def _epochs(
    buffer: RolloutBuffer, config: PPOConfig, rng: np.random.Generator, ranks: Ranks
) -> Iterator[list[Batch]]:
    minibatches: list[Batch] = []
    for _ in range(config.n_epochs):
        if len(minibatches) != 1:  # a lone minibatch would get the same rows again
            rows = buffer.shuffled(rng)
            if config.normalize_advantage:
                standardise_advantages(rows.advantages, config.batch_size, ranks)
            minibatches = list(rows.split(config.batch_size))
        yield minibatches


def _value_loss(
    loss: MSELoss, values: Array, batch: Batch, config: PPOConfig
) -> tuple[float, Array]:
    """The critic's loss, and the gradient of `vf_coef` times it."""
    weight: float | Array = config.vf_coef
    if (bound := config.clip_range_vf) is not None:
        change = values - batch.values
        values = batch.values + change.clip(-bound, bound)
        weight = np.float32(weight) * (np.abs(change) <= bound)
    return loss.forward(values, batch.returns), loss.backward() * weight


def standardise_advantages(advantages: Array, batch_size: int, ranks: Ranks) -> None:
    """In place, minibatch by minibatch, with statistics over all the ranks."""
    sums = np.empty((math.ceil(len(advantages) / batch_size), 3))
    minibatch_sums(advantages, batch_size, sums)
    ranks.add_up(sums)
    standardise_minibatches(advantages, batch_size, sums)


def assess(
    policy: Policy, observations: Array, actions: Array, masks: Array | None, config: PPOConfig
) -> tuple[Array, Array]:
    """The policy's log-probability of each action, and its value of each observation."""
    outputs, values = _forward_in_pieces(policy, observations, config)
    return policy.head.log_probs_and_entropy(policy.head.masked(outputs, masks), actions)[0], values


def _forward_in_pieces(
    policy: Policy, observations: Array, config: PPOConfig
) -> tuple[Array, Array]:
    size = max(config.batch_size, 256)  # activations then take about as much memory as in an update
    pieces = [
        policy.forward(observations[at : at + size]) for at in range(0, len(observations), size)
    ]
    outputs, values = zip(*pieces, strict=True)
    return np.concatenate(outputs), np.concatenate(values)
