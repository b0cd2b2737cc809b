"""The log says where an iteration's time went. A clock that only we move stands in for time."""

import time

import gymnasium as gym
import numpy as np

import trustclip as tc
from trustclip.ppo.learner import Learner

CONFIG = tc.PPOConfig(n_envs=2, n_steps=16, batch_size=16)
OPTIONS = {"steps": 64, "eval_episodes": 0, "progress": False}


def test_the_envs_and_the_update_are_timed_apart(tmp_path, monkeypatch):
    now = np.zeros(1)

    def taking(seconds, function):
        def timed(*arguments, **options):
            now[0] += seconds
            return function(*arguments, **options)

        return timed

    class Thinking(tc.Callback):
        on_rollout = taking(1000, lambda *_: None)

    def env():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), taking(1, float))

    monkeypatch.setattr(time, "perf_counter", lambda: float(now[0]))
    monkeypatch.setattr(Learner, "update", taking(100, Learner.update))
    log = tc.train(env, CONFIG, callback=Thinking(), out=tmp_path, **OPTIONS).metrics
    assert log["env_seconds"].tolist() == [32, 32]
    assert log["update_seconds"].tolist() == [100, 100]
    assert log["seconds"].tolist() == [1132, 2264]


def test_compiled_envs_count_their_whole_rollout():
    history = []
    tc.PPO("trustclip/CartPole-v1", CONFIG).learn(1, history.append)
    [metrics] = history
    assert 0 < metrics.env_seconds < metrics.seconds
