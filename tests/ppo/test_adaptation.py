"""`gamma: auto`, `gae_lambda: auto` and `explore_first`, on envs whose episodes are scripted."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import trustclip as tc
from trustclip.ppo.exploration import bound_disasters, hold_noise


class Scripted(gym.Env):
    """Pays `reward(its steps so far)`, whatever is done. Each episode has `length` steps."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-9, 9, (1,))

    def __init__(self, length=50, terminates=False, reward=lambda step: step % 2):
        self.length, self.ends, self.reward = length, (terminates, not terminates), reward
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ends = [each and self.steps % self.length == 0 for each in self.ends]
        return np.zeros(1, np.float32), self.reward(self.steps), *ends, {}


def logged(name, env, steps):
    config = tc.PPOConfig(n_steps=1000, batch_size=1000, n_epochs=1, **{name: "auto"})
    history = []
    tc.PPO(env, config).learn(steps, history.append)
    return np.array([metrics.logged[name] for metrics in history])


@pytest.mark.parametrize(
    ("length", "terminates", "horizons"),
    [
        (250, False, [250, 250]),
        (5, False, [30, 30]),
        (50, True, [50, 50]),
        (250, True, [100, 100]),
        (10**9, False, [1000, 2000]),
    ],
)
def test_gamma_looks_about_one_episode_ahead(length, terminates, horizons):
    gammas = logged("gamma", partial(Scripted, length, terminates), 2000)
    np.testing.assert_allclose(1 / (1 - gammas), horizons)


def test_the_trace_grows_while_returns_stall_and_shrinks_at_a_record():
    env = partial(Scripted, 250, reward=lambda step: step % 2 + (step > 30_000))
    traces = 1 / (1 - logged("gae_lambda", env, 40_000))
    np.testing.assert_allclose(traces[9::10], 16 * np.cumprod([0.85, 1.3, 1.3, 0.85]))


def test_a_number_given_for_either_is_the_one_that_is_used():
    def advantages(**settings):
        agent = tc.PPO(Scripted, tc.PPOConfig(n_steps=100, **settings)).learn(1)
        return agent.core.trainer.rollout.advantages

    found = advantages(gamma="auto", gae_lambda="auto")
    np.testing.assert_allclose(found, advantages(gamma=0.98, gae_lambda=15 / 16), rtol=1e-6)
    assert not np.allclose(found, advantages(gamma=0.99, gae_lambda=15 / 16))


@pytest.mark.parametrize(("first_reward", "last_held"), [(0, 1), (200, 5)])
def test_exploration_fades_from_the_first_reward_on(first_reward, last_held):
    class Repeats(tc.Callback):
        def on_rollout(self, training):
            actions = training.rollout.actions
            shares.append((actions[1:] == actions[:-1]).mean())

    shares, env = [], partial(Scripted, reward=lambda step: step > first_reward and step % 2)
    config = tc.PPOConfig(n_envs=64, n_steps=50, n_epochs=1, batch_size=3200, explore_first=0.25)
    tc.PPO(env, config.replace(rescale_actions=False)).learn(8 * 3200, Repeats())
    # Half of the envs, and then a quarter, keep their noise in 15 steps of 16.
    assert shares[last_held - 1] == pytest.approx(15 / 32, abs=0.02)
    assert shares[last_held] == pytest.approx(15 / 64, abs=0.02)
    assert not any(shares[last_held + 1 :])


def test_held_noise_keeps_its_distribution():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((32, 4000, 2))
    hold_noise(noise, np.arange(4000) < 2000, rng)
    assert (noise[1:] == noise[:-1]).mean() == pytest.approx(15 / 32, abs=0.03)
    assert stats.kstest(noise[-1].ravel(), "norm").pvalue > 0.001


@pytest.mark.parametrize(("terminates", "trace"), [(False, 20), (True, 16 * 0.85 * 1.3**4)])
def test_the_trace_stays_short_beside_episodes_that_only_the_clock_ends(terminates, trace):
    lambdas = logged("gae_lambda", partial(Scripted, 160, terminates), 50_000)
    assert 1 / (1 - lambdas[-1]) == pytest.approx(trace)


def test_only_a_holding_envs_bad_advantages_are_bounded():
    advantages = np.array([[-50.0, 1], [50, 5], [2, -99]])
    valid = np.array([[True, True], [True, True], [True, False]])
    bound_disasters(
        SimpleNamespace(advantages=advantages, valid=valid, depth=3), np.array([1, 0]) > 0
    )
    # The other env's two have a mean of 3 and a deviation of 2.
    assert advantages[valid].tolist() == [-2, -2, 47, 2, -1]


def test_running_advantages_are_small_in_a_quiet_rollout():
    def second_rollout(normalize_advantage):
        env = partial(Scripted, reward=lambda step: (step % 7) * (10 if step <= 100 else 1))
        config = tc.PPOConfig(n_steps=100, learning_rate=0, normalize_advantage=normalize_advantage)
        agent, history = tc.PPO(env, config), []
        return [
            agent.learn(1, history.append).core.trainer.rollout.advantages.copy() for _ in "ab"
        ], history

    (loud, quiet), plain = second_rollout(False)
    (_, found), running = second_rollout("running")
    expected = (quiet - quiet.mean()) / np.sqrt((loud.var() + quiet.var()) / 2)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert running[1].explained_variance == plain[1].explained_variance
