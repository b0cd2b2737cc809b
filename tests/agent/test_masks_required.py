"""An agent that trained with masks never acts without them, and a mask is never ignored."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Masked

import trustclip as tc
from trustclip.errors import UsageError

SMALL = tc.PPOConfig(n_steps=8, batch_size=8, n_epochs=1)
STILL = np.zeros(4, np.float32)
plain = partial(gym.make, "CartPole-v1", max_episode_steps=5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("masked") / "agent.safetensors"
    tc.PPO(lambda: Masked(plain()), SMALL).learn(8).save(path)
    return path


@pytest.mark.parametrize(
    "act",
    [
        lambda agent: agent.predict(STILL),
        lambda agent: agent.predict(STILL, deterministic=False),
        lambda agent: agent.predict_batch([STILL]),
        lambda agent: agent.predict_batch([STILL], action_masks=[None]),
        lambda agent: agent.player()(STILL),
        lambda agent: agent.player(n_envs=1)([STILL]),
        lambda agent: agent.explain(STILL),
    ],
)
def test_a_decision_with_no_mask_is_refused_every_time(path, act):
    agent = tc.PPO.load(path)
    for legal in 0, 1:
        with pytest.raises(UsageError, match="pass action_mask"):
            act(agent)
        assert agent.predict(STILL, action_mask=np.arange(2) == legal) == legal


def test_a_batch_needs_a_mask_for_each_row(path):
    with pytest.raises(UsageError, match="one for each observation"):
        tc.PPO.load(path).predict_batch([STILL, STILL], action_masks=[[1, 1], None])


def test_a_value_needs_no_mask(path):
    agent, observation = tc.PPO.load(path), STILL + 0.1
    expected = agent.predict_batch([observation], action_masks=[[1, 1]]).values[0]
    assert agent.explain(observation, "value").output == pytest.approx(expected)


@pytest.mark.parametrize(
    "play",
    [
        lambda agent, _: agent.evaluate(1),
        lambda agent, _: agent.rank_features(1),
        lambda agent, _: agent.learn(8),
        lambda agent, out: tc.train(plain, start_from=agent, steps=8, out=out, eval_episodes=0),
    ],
)
@pytest.mark.filterwarnings("ignore:the env differs")
def test_an_env_that_gives_no_mask_is_refused(path, play, tmp_path):
    agent = tc.PPO.load(path, plain)
    with pytest.raises(UsageError, match="this env gives none"):
        play(agent, tmp_path)
    with pytest.raises(UsageError, match="pass action_mask"):
        agent.predict(STILL)


class Board(gym.Env):
    """An action names a row and a column."""

    action_space = spaces.MultiDiscrete([3, 4])

    def __init__(self, shape, info=None):
        self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(shape))
        self.observation, self.info = {"action_mask": np.ones(shape, np.int8)}, info or {}

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        return self.observation, 0.0, True, False, self.info


@pytest.mark.parametrize(
    ("shape", "cure"), [((3, 4), r"one Discrete\(12\)"), ((3,), "give it 7 entries")]
)
def test_a_mask_entry_that_does_not_fit_is_refused_unless_there_is_another_mask(shape, cure):
    with pytest.raises(UsageError, match=cure):
        tc.PPO(Board(shape), SMALL).learn(8)
    info = {"action_mask": np.array([0, 0, 1, 0, 1, 0, 0])}
    rollout = tc.PPO(Board(shape, info), SMALL).learn(8).core.trainer.rollout
    assert rollout.actions.tolist() == [[[2, 1]]] * 8


def test_the_masks_of_a_vector_wrapper_inside_another_are_honoured():
    class Masking(gym.vector.VectorWrapper):
        def action_masks(self):
            return np.eye(2, dtype=bool)

    env = gym.vector.VectorWrapper(Masking(gym.vector.SyncVectorEnv([plain] * 2)))
    rollout = tc.PPO(env, SMALL.replace(n_steps=4)).learn(8).core.trainer.rollout
    assert rollout.actions[..., 0].tolist() == [[0, 1]] * 4
