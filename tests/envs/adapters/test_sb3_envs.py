"""Stable-Baselines3's `VecEnv`s as envs, and its Atari preprocessing without it."""

import sys
import warnings
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from driving import opened, play, weights
from stable_baselines3.common import atari_wrappers, vec_env
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from toy_envs import Counter, Masked

import trustclip as tc
from trustclip.envs.atari import AtariWrapper
from trustclip.envs.sources.making import imports_named

gym.register_envs(ale_py)
BREAKOUT = "BreakoutNoFrameskip-v4"
ZOO_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
VEC_ENVS = {
    "dummy": vec_env.DummyVecEnv,
    "wrapped": lambda makers: vec_env.VecMonitor(vec_env.DummyVecEnv(makers)),
    "subprocesses": partial(vec_env.SubprocVecEnv, start_method="fork"),
}


@pytest.mark.parametrize("kind", VEC_ENVS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("CartPole-v1", max_episode_steps=14),
        lambda: gym.make("Taxi-v4", max_episode_steps=5),
        lambda: gym.make("Blackjack-v1"),
        lambda: Masked(gym.make("FrozenLake-v1"), by_method=True),
    ],
)
def test_a_vec_env_gives_the_transitions_of_its_envs(kind, make):
    with opened(make) as driver:
        expected = play(driver, 40)
    env = VEC_ENVS[kind]([make] * 2)
    with opened(env) as driver:
        found = play(driver, 40)
    env.close()
    for step in *found, *expected:  # a VecEnv cannot say that both happened, which ends as one
        step["truncated"] &= ~step["terminated"]
    np.testing.assert_equal(found, expected)


def test_a_vec_env_or_a_function_for_one_trains_as_the_id_does():
    config = tc.PPOConfig(n_steps=32, n_epochs=1)
    expected = weights(tc.PPO("CartPole-v1", config.replace(n_envs=3)).learn(192))
    for env in make_vec_env("CartPole-v1", 3), partial(make_vec_env, "CartPole-v1", 3):
        agent = tc.PPO(env, config).learn(192)
        np.testing.assert_equal(weights(agent), expected)
        assert agent.evaluate(4).episodes == 4


class LikeSuperSuits(vec_env.VecEnvWrapper):
    """It wraps a Gymnasium vector env, to which `has_attr` and `seed` are forwarded in vain."""

    def __init__(self, makers):
        self.venv = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
        self.num_envs, self.render_mode, self.reset_infos = len(makers), None, []
        self.observation_space = self.venv.single_observation_space
        self.action_space = self.venv.single_action_space

    def each(self, info):
        return [{"action_mask": mask} for mask in info["action_mask"]]

    def reset(self):
        observations, info = self.venv.reset()
        self.reset_infos = self.each(info)
        return observations

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        """`reset_infos` stays as it was: a new episode's info comes with the step."""
        observations, rewards, terminated, truncated, info = self.venv.step(self.actions)
        return observations, rewards, terminated | truncated, self.each(info)

    def __getattr__(self, name):
        raise AttributeError(name)


def test_a_vec_env_like_supersuits_trains_repeatably_and_with_its_masks():
    def trained():
        env = LikeSuperSuits([lambda: Masked(gym.make("CartPole-v1", max_episode_steps=3))] * 2)
        agent = tc.PPO(env, tc.PPOConfig(n_steps=32, n_epochs=1)).learn(64)
        return agent.predict_batch(np.eye(4), action_masks=np.ones((4, 2))).values

    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(trained(), trained())


class Unfinished(vec_env.VecEnvWrapper):
    """As many a simulator's `VecEnv` does, it has only what SB3's training calls."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def has_attr(self, *arguments):
        raise NotImplementedError

    seed = has_attr


class Masking(Unfinished):
    def action_masks(self):
        return np.array([[True, False], [False, True]])

    def seed(self, seed):
        return self.venv.seed(seed)


def with_an_attribute(env):
    env.action_masks = np.eye(2, dtype=bool)
    return env


@pytest.mark.parametrize(
    "wrap", [Masking, lambda env: vec_env.VecCheckNan(Masking(env)), with_an_attribute]
)
def test_the_masks_of_a_whole_vec_env_are_honoured(wrap):
    agent = tc.PPO(wrap(make_vec_env("CartPole-v1", 2)), tc.PPOConfig(n_steps=32, n_epochs=1))
    assert agent.learn(64).core.trainer.rollout.actions[..., 0].tolist() == [[0, 1]] * 32


def test_a_vec_env_that_cannot_be_seeded_trains_with_a_warning():
    env = Unfinished(make_vec_env("CartPole-v1", 2))
    del env.venv.reset_infos
    env.venv.reset = lambda: np.stack([each.reset()[0] for each in env.venv.envs])
    with pytest.warns(UserWarning, match="cannot be seeded"):
        assert tc.PPO(env, tc.PPOConfig(n_steps=4, batch_size=8)).learn(8).steps == 8


def test_the_monitors_return_is_kept_under_a_wrapper_that_scales_rewards():
    class Halved(vec_env.VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, *rest = self.venv.step_wait()
            return observations, rewards / 2, *rest

    with opened(Halved(make_vec_env(Counter, 2))) as driver:
        history, ends = play(driver, 3), driver.drain_episodes()
    assert sum(step["rewards"][0] for step in history) != 3
    assert [(end.score, end.length) for end in ends] == [(3, 3)] * 2


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("SpaceInvadersNoFrameskip-v4", {}),
        (BREAKOUT, {"action_repeat_probability": 0.25, "screen_size": 42, "frame_skip": 3}),
        (BREAKOUT, {"terminal_on_life_loss": False, "clip_reward": False, "noop_max": 0}),
    ],
)
def test_atari_frames_rewards_and_scores_equal_sb3s(game, options):
    ours = AtariWrapper(gym.make(game), **options)
    theirs = atari_wrappers.AtariWrapper(Monitor(gym.make(game)), **options)
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    rng, scores = np.random.default_rng(0), []
    while not scores:
        action = rng.integers(ours.action_space.n)
        (frame, *found, info), (wanted, *expected, their_info) = (
            env.step(action) for env in (ours, theirs)
        )
        assert (found, "episode" in info) == (expected, "episode" in their_info)
        if "episode" in info:  # SB3's last frame of a game may be an old one
            scores = [each["episode"]["r"] for each in (info, their_info)]
        else:
            np.testing.assert_array_equal(frame, wanted)
        if any(found[1:]):
            np.testing.assert_array_equal(ours.reset()[0], theirs.reset()[0])
    assert scores[0] == scores[1]


@pytest.mark.parametrize("driver", ["ours", "ours in workers", "SB3's"])
def test_a_lost_life_ends_an_episode_for_training_but_not_the_game(driver):
    env, settings = BREAKOUT, {"env_wrapper": ZOO_WRAPPER, "async_envs": "workers" in driver}
    if driver == "SB3's":
        env, settings = vec_env.VecFrameStack(make_atari_env(BREAKOUT), 2), {}
    with opened(env, 1, **settings) as stepped:
        history = play(stepped, 200)
        ends = stepped.drain_episodes()[:5]
    assert [end.whole for end in ends] == [False] * 4 + [True]
    assert all(history[end.step - 1]["terminated"] for end in ends)
    assert ends[-1].score == sum(step["rewards"][0] for step in history[: ends[-1].step])


def test_zoos_atari_wrapper_needs_no_sb3(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("stable_baselines3")]:
        monkeypatch.setitem(sys.modules, name, None)
    assert imports_named(BREAKOUT, [ZOO_WRAPPER]) == []
    with opened(BREAKOUT, 1, env_wrapper={ZOO_WRAPPER: {"screen_size": 40}}) as driver:
        assert play(driver, 1)[0]["observations"].shape == (1, 40, 40, 1)
    with (
        pytest.raises(ValueError, match="AtariWrapper: it needs an Atari game"),
        opened("CartPole-v1", env_wrapper="AtariWrapper"),
    ):
        pass
