"""Actions are learned in any units, and ordinary ones are left as Stable-Baselines3 has them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box
from toy_games import Shifts

import trustclip as tc

SMALL = {"n_steps": 256, "learning_rate": 3e-3}


class Aim(gym.Env):
    """Each step costs the squared distance from `target`, counted in `unit`s."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, action_space, target=0, unit=1):
        self.action_space, self.target, self.unit = action_space, np.array(target), np.array(unit)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        misses = (spaces.flatten(self.action_space, action) - self.target) / self.unit
        return self.reset()[0], -float(np.square(misses).sum()), True, False, {}


def box(low, high):
    return Box(np.array(low, np.float32, ndmin=1), np.array(high, np.float32, ndmin=1))


@pytest.mark.parametrize(
    ("space", "target", "unit", "settings"),
    [
        (box(15, 30), 27, 7.5, {}),
        (box(15, 30), 27, 7.5, {"use_sde": True, "log_std_init": -2, "sde_sample_freq": 1}),
        (box(-5000, 5000), -3000, 5000, {}),
        (box(0, 512), 400, 256, {}),
        (box(-1e-3, 1e-3), 6e-4, 1e-3, {}),
        (box(15, np.inf), 27, 7.5, {}),
        (box(-np.inf, -100), -180, 50, {}),
        (box([-1, 999, -np.inf], [1, 1001, np.inf]), [0.6, 999.4, -0.6], 1, {}),
        (spaces.Dict(a=spaces.Tuple([box(15, 30)]), b=box(-1, 1)), [27, 0.6], [7.5, 1], {}),
    ],
)
def test_any_range_is_learned(space, target, unit, settings):
    agent = tc.PPO(partial(Aim, space, target, unit), tc.PPOConfig(**SMALL, **settings))
    assert agent.config.rescale_actions is True
    assert agent.evaluate(1).mean_return < -0.3
    assert agent.learn(5120).evaluate(1).mean_return > -0.05


@pytest.mark.parametrize(
    "bounds", [(-2, 2), (-0.4, 0.4), (-3, 3), (0, 1), (-np.inf, np.inf), (0, np.inf), (7, 7)]
)
def test_ordinary_ranges_are_left_alone(bounds):
    assert not tc.PPO(partial(Aim, box(*bounds))).config.rescale_actions


def test_a_pettingzoo_env_is_given_actions_all_over_its_range():
    taken = []

    class Game(Shifts):
        actions = box(15, 30)

        def step(self, actions):
            taken.extend(actions.values())
            return super().step(actions)

    tc.PPO(Game, tc.PPOConfig(n_steps=256, n_epochs=1)).learn(1)
    assert np.mean(taken) == pytest.approx(22.5, abs=1.5)


def test_the_users_own_choice_wins():
    wide = partial(Aim, box(-50, 50))
    assert tc.PPO(wide, tc.PPOConfig(rescale_actions=False)).config.rescale_actions is False
    assert not tc.PPO(wide, tc.PPOConfig(log_std_init=3)).config.rescale_actions
    assert tc.PPO("Pendulum-v1", tc.PPOConfig(rescale_actions=True)).config.rescale_actions


def test_a_run_stores_what_was_decided(tmp_path):
    env = partial(Aim, box(15, np.inf))
    run = tc.train(env, n_steps=64, steps=64, eval_episodes=0, out=tmp_path, progress=False)
    assert "rescale_actions: true" in (tmp_path / "config.yml").read_text()
    loaded = tc.PPO.load(tmp_path, settings={"rescale_actions": None})
    assert loaded.predict([1.0]) == run.agent.predict([1.0]) > 20


@pytest.mark.parametrize(
    "text",
    [
        "default: {policy: MlpPolicy, n_steps: 64}",
        "{num_steps_per_env: 64, algorithm: {num_learning_epochs: 1}}",
    ],
)
def test_other_libraries_files_take_actions_as_they_are(tmp_path, text):
    (tmp_path / "file.yml").write_text(text)
    quick = {"steps": 64, "eval_episodes": 0, "out": tmp_path / "run", "progress": False}
    run = tc.train(partial(Aim, box(-100, 100)), tmp_path / "file.yml", **quick)
    assert run.agent.config.rescale_actions is False


def test_an_agent_from_sb3_acts_as_it_did(tmp_path):
    sb3, env = pytest.importorskip("stable_baselines3"), partial(Aim, box(-100, 100))
    theirs = sb3.PPO("MlpPolicy", env(), seed=0, device="cpu")
    theirs.save(tmp_path / "agent.zip")
    seen = np.ones(1, np.float32)
    ours = tc.PPO.load(tmp_path / "agent.zip", env).predict(seen)
    np.testing.assert_allclose(ours, theirs.predict(seen, deterministic=True)[0], atol=1e-6)


def test_older_agents_keep_their_units():
    agent = tc.PPO(partial(Aim, box([15, 15], [30, np.inf])))
    state = agent.core.state()

    def action(state):
        core = agent.core.from_state(state, "old", None, {}, None, False, agent.core.trainer.ranks)
        return tc.PPO.from_core(core).predict([1.0])

    np.testing.assert_allclose(action(state), [22.5, 22.5], atol=0.2)
    del state["rescales_open_ranges"]  # as in format 3
    np.testing.assert_allclose(action(state), [22.5, 15], atol=0.2)
    del state["config"]["rescale_actions"]  # as in format 2
    assert action(state).tolist() == [15, 15]
