"""PettingZoo envs that other people wrote, inside the wrappers that they come with."""

import sys
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pettingzoo
import psutil
import pytest
from gymnasium import spaces
from pettingzoo.utils.wrappers import BaseWrapper, OrderEnforcingWrapper
from processes import output_of
from toy_games import Nim, Shifts, Turns

import trustclip as tc

CONFIG = tc.PPOConfig(n_envs=2, n_steps=7, n_epochs=1)


class Saves(Nim):
    def save_state(self):
        kept = "time", "heap", "agents", "agent_selection", "rewards", "_cumulative_rewards"
        return {name: getattr(self, name) for name in (*kept, "infos")}

    def load_state(self, state):
        vars(self).update(state)


class Noisy(Saves):
    """Its rewards come from `np_random`, which it leaves to us to save."""

    def reset(self, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        super().reset(seed)

    def _play(self, action):
        rewards, following = super()._play(action)
        return np.add(rewards, self.np_random.random()), following


class CountsMoves(BaseWrapper):
    """It has state of its own, and forwards `save_state` as all of PettingZoo's wrappers do."""

    def reset(self, seed=None, options=None):
        self._moves = 0
        super().reset(seed, options)

    def step(self, action):
        self._moves += 1
        super().step(action)

    def observe(self, agent):
        return super().observe(agent) / (1 + self._moves)


@pytest.mark.parametrize(
    "env", [lambda: CountsMoves(Saves()), lambda: OrderEnforcingWrapper(Noisy())]
)
def test_a_wrapped_game_with_its_own_state_resumes_exactly(env, tmp_path):
    expected, found = [], []
    agent = tc.PPO(env, CONFIG).learn(20)
    agent.save(tmp_path / "agent")
    agent.learn(40, expected.append)
    with warnings.catch_warnings(action="error", category=UserWarning):
        tc.PPO.load(tmp_path / "agent", env=env).learn(40, found.append)
    assert [each.value_loss for each in found] == [each.value_loss for each in expected]


class Levels(Turns):
    """Each reset takes the next level, which pays its number to both agents."""

    level = -1

    def reset(self, seed=None, options=None):
        self.level += 1
        self.pay = (0, 0), (self.level, self.level)
        super().reset(seed)


def test_an_evaluation_resets_once_for_each_game():
    assert tc.PPO(Levels, CONFIG.replace(n_envs=1)).evaluate(4).returns.tolist() == [0, 1, 2, 3]


def test_each_agents_return_is_logged_and_evaluated(tmp_path, capsys):
    run = tc.train(partial(Shifts, a=(1, 2), b=(1, 5)), CONFIG, steps=30, out=tmp_path)
    for prefix in "info", "eval_info":
        assert [run.metrics[f"{prefix}/return/{name}"][-1] for name in "AB"] == [2, 5]
    assert "return/A 2.00, return/B 5.00" in capsys.readouterr().out


def test_an_env_whose_state_is_no_method_is_refused_in_one_line():
    with pytest.raises(ValueError, match=r"critic_state needs a state\(\) method"):
        tc.PPO(partial(pettingzoo.make, "aec", "classic/rps-v2"), tc.PPOConfig(critic_state=True))


class Table(Turns):
    """Agents move in a ring. They see the number of the move, and the mover earns it."""

    def __init__(self, n_agents, n_moves, width=1):
        self.possible_agents = self.order = [f"p{seat}" for seat in range(n_agents)]
        self.observations, self.n_moves = spaces.Box(0, n_moves, (width,)), n_moves
        self.truncates = False

    def observe(self, agent):
        return np.full(self.observations.shape, self.time, np.float32)

    def _play(self, action):
        rewards = [(self.time - 1) * (agent == self.agent_selection) for agent in self.order]
        following = self.order[self.time % len(self.order)]
        return rewards, following if self.time < self.n_moves else None


@pytest.mark.parametrize("n_steps", [32, 33, 64, 101])
def test_a_long_rollout_holds_each_seats_decisions_end_to_end(n_steps):
    agent = tc.PPO(partial(Table, 3, 999), CONFIG.replace(n_steps=n_steps, learning_rate=1e-30))
    moves = []
    for _ in range(3):
        rollout = agent.learn(1).core.trainer.rollout
        valid = rollout.valid[:, 1]
        moves += (own := rollout.inputs[valid, 1]).ravel().tolist()
        assert valid[: len(own)].all()
        assert rollout.rewards[valid, 1].tolist() == own.ravel().tolist()
        assert not rollout.advantages[~valid, 1].any()
        for found, seen in (rollout.values, own), (rollout.next_values, own + 3):
            np.testing.assert_allclose(found[valid, 1], agent.predict_batch(seen).values, atol=1e-6)
    assert moves == list(range(1, 3 * n_steps - 2, 3))


def memory_for_fifty_seats():
    config = CONFIG.replace(n_envs=4, n_steps=400, net_arch=[])
    tc.PPO(partial(Table, 2, 500, 512), config).learn(1)  # compiles
    before = psutil.Process().memory_info().rss
    agent = tc.PPO(partial(Table, 50, 500, 512), config).learn(1)
    assert agent.steps > 1400  # of 2 kB each. A row for every seat at every step would be 164 MB
    return psutil.Process().memory_info().rss - before


def test_a_rollouts_memory_follows_its_decisions_and_not_the_seats():
    """In a new process, since `calloc` writes its zeros if it reuses what other tests freed."""
    script = f"import runpy; print(runpy.run_path({__file__!r})['memory_for_fifty_seats']())"
    assert int(output_of(sys.executable, "-c", script)) < 50e6


def test_the_memory_of_resuming_follows_the_number_of_games(tmp_path):
    def peak(n_envs):
        env = partial(Table, 2, 99)
        tc.PPO(env, CONFIG.replace(n_envs=n_envs, n_steps=20)).learn(1).save(tmp_path / "agent")
        tracemalloc.start()
        try:
            tc.PPO.load(tmp_path / "agent", env=env).learn(1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(320) < 10 * peak(32)
