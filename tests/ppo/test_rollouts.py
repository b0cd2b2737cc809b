"""Advantages, and the transitions that come out of every kind of env."""

import multiprocessing
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation
from hypothesis import given
from hypothesis import strategies as st
from toy_envs import Counter, Faulty
from twins import torch_twin

import trustclip as tc


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_only_truncation_bootstraps_and_no_trace_crosses_the_end(terminated, truncated, expected):
    advantages, returns = tc.compute_gae(
        [1, 99], [0, 0], [10, 0], [terminated, 1], [truncated, 0], 0.9
    )
    assert advantages.tolist() == returns.tolist() == [expected, 99]


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (0, [0, 2.5625, 2.25]),
        (1, [2.25, 1, 2.25]),
        (2, [2.625, 2.5, 2]),
        (None, [2.640625, 2.5625, 2.25]),
    ],
)
def test_gae_by_hand(end, expected):
    """Deltas are 2, 2 and 2.25 where the episode goes on, and 0, 1 and 2 where it ends."""
    terminated = np.arange(3) == end
    advantages, returns = tc.compute_gae(
        [1, 2, 3], [1, 1, 1], [4, 2, 0.5], terminated, [0] * 3, 0.5, 0.5
    )
    assert advantages.tolist() == expected
    assert (returns - 1).tolist() == expected


@given(st.integers(1, 12), st.integers(1, 4), st.integers(0, 999))
def test_gae_equals_its_definition_as_a_sum(n_steps, n_envs, seed):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.standard_normal((3, n_steps, n_envs))
    terminated, truncated = rng.random((2, n_steps, n_envs)) < 0.2
    deltas = rewards + 0.9 * next_values * ~terminated - values
    expected = np.zeros_like(deltas)
    for start, env in np.ndindex(deltas.shape):
        for step in range(start, n_steps):
            expected[start, env] += (0.9 * 0.8) ** (step - start) * deltas[step, env]
            if terminated[step, env] or truncated[step, env]:
                break
    inputs = map(np.asfortranarray, (rewards, values, next_values, terminated, truncated))
    np.testing.assert_allclose(tc.compute_gae(*inputs, 0.9, 0.8)[0], expected, atol=1e-12)


def test_gae_refuses_bad_input():
    with pytest.raises(ValueError, match="values has shape"):
        tc.compute_gae([1, 2], [[1], [2]], [1, 2], [0, 0], [0, 0])
    with pytest.raises(ValueError, match=r"not finite at index \[1\]"):
        tc.compute_gae([1, np.nan], [1, 2], [1, 2], [0, 0], [0, 0])


def test_the_buffer_copies_gives_raw_advantages_and_visits_each_row_once():
    buffer, observations = tc.RolloutBuffer(5, 1, (1,)), np.zeros((1, 1))
    for step in range(5):
        observations[:] = step
        buffer.add(observations, [step], [10.0 * step], [True], [False])
    with pytest.raises(RuntimeError, match="full"):
        buffer.add(observations, [0], [0.0], [True], [False])
    buffer.finish(*np.zeros((3, 5, 1)))
    batches = list(buffer.minibatches(2, np.random.default_rng(0)))
    assert [len(batch.actions) for batch in batches] == [2, 2, 1]
    rows = [
        row
        for b in batches
        for row in zip(b.observations[:, 0], b.actions, b.advantages, strict=True)
    ]
    assert sorted(rows) == [(step, step, 10 * step) for step in range(5)]
    buffer.clear()
    with pytest.raises(ValueError, match="action_dtype"):
        buffer.add(observations, [0.5], [0.0], [True], [False])


def trained(env, steps, **settings):
    agent, history = tc.PPO(env, tc.PPOConfig(**settings)), []
    agent.learn(steps, history.append).close()
    return agent, history


@pytest.mark.parametrize("ends", [(True, False), (False, True)])
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_same_transitions(mode, vector, ends):
    # Gymnasium keeps `final_obs` by reference, so here the env hands out copies.
    make = lambda: gym.wrappers.TransformObservation(Counter(ends=ends), np.copy, None)  # noqa: E731
    expected, _ = trained(partial(Counter, ends=ends), 24, n_envs=2, n_steps=6)
    env = vector([make] * 2, autoreset_mode=mode)
    agent, history = trained(env, 24, n_steps=6)
    env.close()
    assert agent.core.trainer.rollout.inputs[:, 0].tolist() == [
        [n % 3, 3 + n // 3] for n in range(6)
    ]
    assert [(m.steps, m.episodes, m.mean_return) for m in history] == [(12, 4, 3.0), (24, 8, 3.0)]
    np.testing.assert_array_equal(agent.core.policy.parameters, expected.core.policy.parameters)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Counter] * 2)),
        lambda: AsyncVectorEnv([Counter] * 2, shared_memory=False),
    ],
)
def test_the_idle_step_of_next_step_mode_reaches_nothing(make):
    env = make()
    agent, history = trained(env, 12, n_steps=7, normalize=True, norm_obs=False)
    env.close()
    rollout = agent.core.trainer.rollout
    assert rollout.inputs[rollout.valid][::2].tolist() == [[n % 3, 1 + n // 3] for n in range(6)]
    assert [(m.steps, m.episodes, m.mean_return, m.mean_length) for m in history] == [(12, 4, 3, 3)]
    assert agent.core.policy.reward_normalizer.moments[0] == pytest.approx(12, abs=1e-3)


@pytest.mark.parametrize("driver", ["serial", "workers", "NextStep", "SameStep"])
def test_truncation_bootstraps_from_the_final_observation_of_a_mutated_array(driver):
    make = partial(Counter, ends=(False, True))
    env = SyncVectorEnv([make], autoreset_mode=driver) if driver.endswith("Step") else make
    settings = {"gae_lambda": 0, "gamma": 0.9, "learning_rate": 0}
    agent, _ = trained(env, 4, n_steps=4, async_envs=driver == "workers", **settings)
    next_observations = np.array([[1, 1], [2, 1], [3, 1], [1, 2]], np.float32)
    expected = 1 + 0.9 * agent.predict_batch(next_observations).values
    np.testing.assert_allclose(agent.core.trainer.rollout.rows.returns, expected, atol=1e-6)


def test_what_a_users_vector_env_spoils_is_pointed_out():
    env = AsyncVectorEnv([partial(Counter, ends=(False, True))], autoreset_mode="SameStep")
    with pytest.raises(ValueError, match="return copies of its array"):
        trained(env, 64, n_steps=64)
    env.close()
    with pytest.raises(ValueError, match="DictInfoToList"):
        trained(gym.wrappers.vector.DictInfoToList(SyncVectorEnv([Counter])), 4)


@pytest.mark.parametrize("in_workers", [False, True])
def test_a_reward_may_be_an_array_of_one(in_workers):
    env = lambda: gym.wrappers.TransformReward(Counter(), lambda r: np.array([2 * r]))  # noqa: E731
    assert trained(env, 3, n_steps=3, async_envs=in_workers)[1][0].mean_return == 6


def test_gymnasiums_numpy_cartpole_learns():
    agent = tc.PPO(gym.make_vec("CartPole-v1", 8), tc.PPOConfig.preset("CartPole-v1")).learn(30_000)
    assert agent.evaluate(8).mean_return > 150


def test_no_row_of_gymnasiums_numpy_cartpole_is_a_fallen_pole():
    agent, _ = trained(gym.make_vec("CartPole-v1", 8), 1, n_steps=64)
    rollout = agent.core.trainer.rollout
    fallen = np.abs(rollout.inputs[..., 2]) > np.radians(12)
    assert fallen.sum() > 8
    np.testing.assert_array_equal(rollout.valid, ~fallen)


@pytest.mark.parametrize("length", [1, 3])
def test_a_minibatch_of_one_row_or_of_equal_advantages_stays_finite(length):
    constant = lambda: gym.wrappers.TransformObservation(Counter(length), np.zeros_like, None)  # noqa: E731
    agent, history = trained(constant, 65, n_steps=65)
    assert history[0].minibatches == 20
    assert np.isfinite(agent.core.policy.parameters).all()


@pytest.mark.parametrize("fault", ["nan", "inf", "-inf", "observation"])
@pytest.mark.parametrize("when", [5, 6])
def test_a_value_that_is_not_finite_names_its_env_and_step(fault, when):
    envs = iter([Counter(), Faulty(fault, when)])
    what = "observation" if fault == "observation" else "reward"
    with pytest.raises(ValueError, match=f"env 1 gave a NaN or infinite {what} at its step {when}"):
        trained(lambda: next(envs), 100, n_envs=2, n_steps=4)


@pytest.mark.parametrize(
    ("fault", "in_workers", "error", "message"),
    [
        ("raise", False, KeyError, "the env broke"),
        ("raise", True, KeyError, "the env broke"),
        ("die", True, ChildProcessError, "env 0 died with exit code -9"),
    ],
)
def test_a_failing_env_gives_its_error_and_leaves_no_process(fault, in_workers, error, message):
    before = set(multiprocessing.active_children())
    with warnings.catch_warnings(action="ignore"), pytest.raises(error, match=message):
        trained(partial(Faulty, fault), 100, n_envs=2, n_steps=4, async_envs=in_workers)
    assert set(multiprocessing.active_children()) <= before


def test_evaluation_cuts_an_endless_episode_and_says_so():
    agent = tc.PPO("CliffWalking-v1")
    agent.core.policy.actor.layers()[-1][1][0] = 100.0  # always up
    with pytest.warns(UserWarning, match="cut 2 of 2 episodes"):
        result = agent.evaluate(2)
    assert (result.cut_episodes, result.mean_return) == (2, -10_000)


def test_evaluation_does_not_favour_short_episodes():
    lengths = iter([1, 9])
    result = tc.PPO(lambda: Counter(next(lengths)), tc.PPOConfig(n_envs=2)).evaluate(5)
    assert (result.mean_return, result.episodes) == (pytest.approx(21 / 5), 5)


def test_normalisation_equals_stable_baselines3s():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    makers = [partial(Counter, 3), partial(Counter, 5)]
    theirs, ours = VecNormalize(DummyVecEnv(makers), gamma=0.9), iter(makers)
    agent = tc.PPO(lambda: next(ours)(), tc.PPOConfig(n_envs=2, gamma=0.9, normalize=True))
    rollout, observations = agent.learn(1).core.trainer.rollout, theirs.reset()
    for step in range(20):
        np.testing.assert_allclose(rollout.inputs[step], observations, atol=1e-5)
        observations, rewards, *_ = theirs.step(np.zeros(2, int))
        np.testing.assert_allclose(rollout.rewards[step], rewards, rtol=1e-6)


def test_stacked_frames_equal_stable_baselines3s():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    makers = [partial(Counter, 2), lambda: TransformObservation(Counter(5, (0, 1)), np.copy, None)]
    theirs, ours = VecFrameStack(VecNormalize(DummyVecEnv(makers)), 3), iter(makers)
    config = tc.PPOConfig(n_envs=2, n_steps=12, normalize=True, frame_stack=3, learning_rate=0)
    agent = tc.PPO(lambda: next(ours)(), config).learn(1)
    rollout, observations = agent.core.trainer.rollout, theirs.reset()
    for step in range(12):
        np.testing.assert_allclose(rollout.inputs[step], observations, atol=1e-5)
        observations, _, ended, infos = theirs.step(np.zeros(2, int))
        following = infos[1]["terminal_observation"] if ended[1] else observations[1]
        value = torch_twin(agent.core.policy.critic)(torch.tensor(following).double()).item()
        assert rollout.next_values[step, 1] == pytest.approx(value, abs=1e-5)
    assert rollout.truncated[:, 1].sum() == 2


def test_a_stack_holds_whole_colour_frames():
    class Brightening(Counter):
        observation_space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)

        def reset(self, **options):
            return np.full((8, 8, 3), 1 + super().reset(**options)[0][0], np.uint8), {}

        def step(self, action):
            (count, _), *rest = super().step(action)
            return np.full((8, 8, 3), 1 + count, np.uint8), *rest

    agent, _ = trained(Brightening, 4, n_steps=4, frame_stack=2)
    stacks = agent.core.trainer.rollout.inputs.reshape(4, 2, -1)
    assert (stacks == np.reshape([0, 1, 1, 2, 2, 3, 0, 1], (4, 2, 1))).all()


def test_the_buffer_forgets_masks_when_cleared():
    buffer = tc.RolloutBuffer(1, 1, (1,))
    for masks in np.array([[True, False]]), None:
        buffer.clear()
        buffer.add([[0.0]], [0], [0.0], [True], [False], masks=masks)
        buffer.finish(*np.zeros((3, 1, 1)))
        np.testing.assert_equal(buffer.rows.masks, masks)
