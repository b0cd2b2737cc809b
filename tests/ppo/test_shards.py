"""Shards of rows: any number of threads gives the same bits, and any cut the same steps."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from crowded import thread_count
from recorded import Drift
from toy_envs import MIXED_ACTIONS, FindTheSquare
from toy_games import Shifts

import trustclip as tc
from trustclip.ppo import collector
from trustclip.ppo.compiled import shards
from trustclip.ppo.ranks import Ranks

# The last minibatch of an epoch is short, and leaves some shards empty.
CONFIG = tc.PPOConfig(
    n_envs=23, n_steps=20, batch_size=200, n_epochs=2, net_arch=[40, 33], ent_coef=0.01
)
LSTM = {"policy": "lstm", "lstm_hidden_size": 9, "chunk_length": 7}
MASKED = partial(Drift, MIXED_ACTIONS, 13)


def idling():
    """In next-step mode, a step after each episode's end is padding."""
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([MASKED] * 23))


CASES = {
    "compiled": (lambda: "trustclip/CartPole-v1", {"normalize": True, "frame_stack": 2}),
    "target_kl": (lambda: "trustclip/Acrobot-v1", {"target_kl": 1e-5}),
    "gSDE": (lambda: "trustclip/Pendulum-v1", {"use_sde": True, "sde_sample_freq": 3}),
    "masks": (lambda: MASKED, {"clip_range_vf": 0.05}),
    "LSTM": (lambda: "trustclip/CartPole-v1", LSTM),
    "LSTM, idle steps": (idling, {**LSTM, "enable_critic_lstm": False}),
    "critic_state": (lambda: Shifts, {"critic_state": True, "n_envs": 7, "batch_size": 50}),
    "critic_state, LSTM": (lambda: Shifts, {"critic_state": True, "n_envs": 7, **LSTM}),
    "CNN": (lambda: FindTheSquare, {"batch_size": 100, "n_steps": 5}),
    "CNN, LSTM": (lambda: FindTheSquare, {**LSTM, "batch_size": 100, "n_steps": 7}),
    "two ranks": (lambda: "trustclip/Pendulum-v1", {"target_kl": 1.0}),
}


class TwoRanks(Ranks):
    """The other rank's gradient is 0, so the norm must be measured again after the mean."""

    size = 2

    def average(self, tensor):
        tensor /= 2


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(collector, "_MIN_WORK_TO_WAKE", 0)
    monkeypatch.setattr(shards, "count_shards", lambda *_: 6)


def results(agent, history):
    state, times = agent.core.state(), {"seconds": 0, "steps_per_second": 0}
    figures = np.array([each._replace(**times) for each in history])
    return state["policy"], state["optimizer"], state["normalizers"], figures


def trained(case, n_iterations):
    make, settings = CASES[case]
    agent, history = tc.PPO(make(), CONFIG.replace(**settings)), []
    agent.core.trainer.ranks = TwoRanks() if case == "two ranks" else Ranks()
    for _ in range(n_iterations):
        agent.learn(1, history.append)
    return agent, history


@pytest.mark.parametrize("case", CASES)
def test_any_number_of_threads_gives_the_same_bits(case):
    with thread_count(1):
        expected = results(*trained(case, 3))
    for n_threads in 2, 3, 7:
        with thread_count(n_threads):
            agent, history = trained(case, 3)
        np.testing.assert_equal(results(agent, history), expected)
        assert agent.core.training.envs.collector._n_threads >= min(n_threads, 3)
        assert agent.core.trainer.learner._n_threads == min(n_threads, 6 if "CNN" in case else 12)
    if case == "target_kl":
        assert history[0].minibatches < 6


@pytest.mark.parametrize("case", ["CNN", "CNN, LSTM"])
def test_all_the_threads_share_a_cnns_lone_shard_and_change_no_bit(case, monkeypatch):
    monkeypatch.setattr(shards, "count_shards", lambda *_: 1)
    with thread_count(1):
        expected = results(*trained(case, 2))
    with thread_count(7):
        agent, history = trained(case, 2)
    np.testing.assert_equal(results(agent, history), expected)
    assert agent.core.trainer.learner._n_threads == 7


@pytest.mark.parametrize("case", CASES)
def test_several_shards_take_the_steps_of_one(case, monkeypatch):
    found = trained(case, 1)
    monkeypatch.setattr(shards, "count_shards", lambda *_: 1)
    expected = trained(case, 1)
    ours, theirs = (agent.core.trainer.learner for agent, _ in (found, expected))
    assert not np.array_equal(ours.mean, theirs.mean)
    assert np.linalg.norm(ours.mean - theirs.mean) < 1e-5 * np.linalg.norm(theirs.mean)
    np.testing.assert_allclose(ours.policy.parameters, theirs.policy.parameters, atol=1e-6)
    np.testing.assert_allclose(results(*found)[-1], results(*expected)[-1], rtol=1e-5, atol=1e-6)


def test_a_run_resumes_exactly_on_another_number_of_threads(tmp_path):
    config = CONFIG.replace(frame_stack=2, **LSTM)
    with thread_count(3):
        agent = tc.PPO("trustclip/CartPole-v1", config).learn(1)
        agent.save(tmp_path / "agent")
        agent.learn(1)
    with thread_count(7):
        resumed = tc.PPO.load(tmp_path / "agent").learn(1)
    np.testing.assert_equal(results(resumed, []), results(agent, []))


@pytest.mark.parametrize(
    ("settings", "n_shards"),
    [
        ({"batch_size": 511}, 1),
        ({"batch_size": 512}, 2),
        ({"batch_size": 2000}, 4),
        ({"batch_size": 10**6}, 16),  # the rollout has 4,096 rows
        ({"batch_size": 2048, **LSTM, "chunk_length": 32}, 4),
    ],
)
def test_the_cut_follows_from_the_shapes(settings, n_shards, monkeypatch):
    """Another cut would round differently, so a stored run would not resume exactly."""
    monkeypatch.undo()
    config = tc.PPOConfig(n_envs=64, n_steps=64, n_epochs=1, net_arch=[4], **settings)
    learner = tc.PPO("trustclip/CartPole-v1", config).learn(1).core.trainer.learner
    assert len(learner._epochs.minibatch.shares) == n_shards


def test_a_cnn_gets_shards_only_from_a_large_minibatch_or_beside_a_large_lstm(monkeypatch):
    monkeypatch.undo()
    plain, recurrent = (
        tc.PPO(FindTheSquare, tc.PPOConfig(policy=name)).core.policy for name in ("cnn", "lstm")
    )
    assert shards.count_shards(plain, 1023, 1) == 1
    assert shards.count_shards(plain, 1024, 1) == 8
    assert shards.count_shards(recurrent, 64, 8) == 2
