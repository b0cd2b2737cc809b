"""Opens the driver that training would use, to step it by hand."""

import numpy as np

import trustclip as tc
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.loop.envs import EnvOwner


def opened(env, n_envs=2, **settings):
    envs = EnvOwner.of(env, tc.PPOConfig(**settings))
    found = envs.describe(envs.source)
    encoder = ObservationEncoder(found.policy_space, keep_shape=True)
    return envs.lend(envs.source, n_envs, encoder, ActionCodec(found.action_space))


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
