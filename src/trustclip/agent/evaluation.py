"""Plays whole episodes without learning from them."""

import warnings
from dataclasses import dataclass

import numpy as np

from trustclip.envs.batch import EnvBatch
from trustclip.envs.drivers import Driver
from trustclip.policies.model import Model

DEFAULT_STEP_LIMIT = 10_000


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    std_return: float
    episodes: int
    mean_length: float
    cut_episodes: int
    """How many episodes had not ended at the step limit. Their returns so far are counted."""


def evaluate(
    model: Model, driver: Driver, episodes: int, deterministic: bool, seed: int, step_limit: int
) -> Evaluation:
    """Each env plays one episode a round. Taking episodes as they end would favour short ones."""
    envs = EnvBatch(driver, model.observation_normalizer, frozen=True)
    rng = None if deterministic else np.random.default_rng(seed)
    returns, lengths = np.zeros((2, -(-episodes // envs.n_envs), envs.n_envs))
    n_cut = 0
    for round_ in range(len(returns)):
        envs.reset(seed + round_ * envs.n_envs)
        playing = np.arange(envs.n_envs) < episodes - round_ * envs.n_envs
        for _ in range(step_limit):
            step = envs.step(model.choose(envs.observations, envs.masks, rng))
            returns[round_] += step.rewards * playing
            lengths[round_] += playing
            playing &= ~(step.terminated | step.truncated)
            if not playing.any():
                break
        n_cut += int(playing.sum())
    if n_cut:
        message = f"evaluation cut {n_cut} of {episodes} episodes at {step_limit:,} steps"
        warnings.warn(message, stacklevel=3)
    returns, lengths = returns.ravel()[:episodes], lengths.ravel()[:episodes]
    return Evaluation(
        float(returns.mean()), float(returns.std()), episodes, float(lengths.mean()), n_cut
    )
