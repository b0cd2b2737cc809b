"""A clone or a fine-tune has little noise, so a usual learning rate could ruin it in one update."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box

import trustclip as tc

PLAIN = tc.PPOConfig(learning_rate=1e-3, n_steps=512, normalize=True)
ROBOT = tc.PPOConfig.from_rsl_rl({"num_steps_per_env": 24}, n_envs=16, net_arch=[128, 128])
QUIET = {"eval_episodes": 0, "progress": False}


class Motors(gym.Env):
    """Twelve joints that each topple unless held. Leaning pays, and leaning too far is a fall."""

    observation_space, action_space = Box(-9, 9, (12,)), Box(-1, 1, (12,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles, self.steps = self.np_random.normal(0, 0.05, 12), 0
        return self.angles.astype(np.float32), {}

    def step(self, action):
        self.angles = 1.1 * self.angles + 0.5 * action + self.np_random.normal(0, 0.02, 12)
        self.steps += 1
        reward, has_fallen = 1 + 5 * self.angles.mean(), bool(np.abs(self.angles).max() > 0.5)
        return self.angles.astype(np.float32), reward, has_fallen, self.steps == 40, {}


def demonstration(seed):
    """Of an expert that stands straight, and so scores 40."""
    env, observations, rewards = Motors(), [], []
    observation, _ = env.reset(seed=seed)
    for _ in range(40):
        observations.append(observation)
        observation, reward, *_ = env.step(-0.5 * observation)
        rewards.append(reward)
    steps = {"observations": observations, "actions": -0.5 * np.array(observations)}
    return steps | {"rewards": rewards, "truncations": np.arange(40) == 39}


@pytest.mark.parametrize("config", [PLAIN, ROBOT])
def test_a_clone_survives_and_then_beats_its_expert(tmp_path, config):
    agent = tc.PPO(Motors, config)
    agent.imitate([*map(demonstration, range(20))], epochs=40, warmup_steps=1000)
    run = tc.train(start_from=agent, steps=12_000, out=tmp_path, **QUIET)
    assert run.metrics["approx_kl"].max() < 0.06
    lengths = run.metrics["mean_length"]
    of_the_clone, *later = lengths[~np.isnan(lengths)]
    assert min(later) > 0.95 * of_the_clone
    assert run.agent.evaluate(10).mean_return > agent.evaluate(10).mean_return + 0.5


def test_a_fine_tune_with_less_noise_keeps_to_small_steps(tmp_path):
    torch = pytest.importorskip("torch")
    agent = tc.PPO(Motors, PLAIN.replace(n_steps=128), policy=torch.nn.Identity())
    run = tc.train(start_from=agent, log_std_init=-4, steps=256, out=tmp_path, **QUIET)
    assert run.metrics["approx_kl"].max() <= 0.05
    assert 0 < run.metrics["learning_rate"].max() < 1e-3


def test_a_rate_that_is_safe_is_used_whole(tmp_path):
    config = tc.PPOConfig(n_steps=128, n_epochs=2)
    run = tc.train(start_from=tc.PPO(Motors, config), steps=256, out=tmp_path, **QUIET)
    assert run.metrics["learning_rate"].tolist() == [3e-4, 3e-4]


def test_a_lowered_rate_is_resumed_exactly(tmp_path):
    agent, options = tc.PPO("Pendulum-v1", PLAIN), QUIET | {"log_std_init": -5}
    whole = tc.train(start_from=agent, steps=1536, out=tmp_path / "whole", **options)
    halves = tc.train(start_from=agent, steps=512, out=tmp_path / "halves", **options)
    halves = tc.Run(halves.folder).resume(steps=1536, progress=False)
    assert whole.metrics["learning_rate"].max() < 1e-3
    np.testing.assert_equal(halves.agent.core.policy.weights(), whole.agent.core.policy.weights())
