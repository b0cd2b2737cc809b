"""Opens the driver that training would use, to step it by hand."""

import contextlib

import numpy as np

import trustclip as tc
from trustclip.envs.sources.source import EnvSource
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder


def opened(env, n_envs=2, **settings):
    source = EnvSource.from_config(env, tc.PPOConfig(**settings))
    observation_space, action_space, _ = source.probe()
    encoder = ObservationEncoder(observation_space, keep_shape=True)
    return contextlib.closing(source.open(n_envs, encoder, ActionCodec(action_space)))


def play(driver, n_steps, seed=0):
    """A copy of the driver's arrays after each step. Actions are 0 or 1, and legal."""
    rng, history = np.random.default_rng(0), []
    if seed is not None:
        driver.reset(seed)
    for _ in range(n_steps):
        actions = rng.integers(0, 2, (driver.n_envs, driver.codec.action_size)).astype(np.float32)
        if driver.masks is not None:
            actions[:, 0] = driver.masks.argmax(axis=1)
        driver.step(actions)
        ended = driver.terminated | driver.truncated
        history.append(
            {
                "observations": driver.observations.copy(),
                "final_observations": driver.final_observations[ended],
                "rewards": driver.rewards.copy(),
                "terminated": driver.terminated.copy(),
                "truncated": driver.truncated.copy(),
                "masks": None if driver.masks is None else driver.masks.copy(),
            }
        )
    return history


def weights(agent):
    return agent.core.state()["policy"]
