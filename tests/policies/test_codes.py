"""Small codes in a Box of bytes are read as they are. Pictures are divided by 255."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import trustclip as tc
from trustclip.policies import choose

SMALL = tc.PPOConfig(n_envs=4, n_steps=64, n_epochs=4, learning_rate=1e-3)
TINY = tc.PPOConfig(n_steps=16, n_epochs=1)


class Guess(gym.Env):
    """Pays 1 for naming which of two `codes` the middle cell holds. The others hold the first."""

    action_space = spaces.Discrete(2)

    def __init__(self, codes=(1, 3), shape=(7, 7, 3), nested=False):
        self.codes, self.shape, self.nested = codes, shape, nested
        grid = spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = spaces.Dict(camera=grid, grid=grid) if nested else grid

    def showing(self, answer):
        grid = np.full(self.shape, self.codes[0], np.uint8)
        grid.flat[grid.size // 2] = self.codes[answer]
        return {"camera": np.full_like(grid, 200), "grid": grid} if self.nested else grid

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return self.showing(self.answer), {}

    def step(self, action):
        reward = float(action == self.answer)
        return self.reset()[0], reward, True, False, {}


@pytest.fixture(params=["compiled", "torch"])
def engine(request, monkeypatch):
    monkeypatch.setattr(choose, "cnn_needs_torch", lambda _: request.param == "torch")


def values(agent, env):
    return agent.predict_batch([env.showing(0), env.showing(1)]).values


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({"nested": True}, {}),
        ({"codes": (0, 1), "shape": (4, 6, 6)}, {"frame_stack": 2}),
        ({"codes": (2, 10), "shape": (5, 5)}, {"policy": "lstm", "lstm_hidden_size": 16}),
    ],
)
def test_codes_are_learned(options, settings):
    agent = tc.PPO(partial(Guess, **options), SMALL.replace(**settings))
    assert agent.learn(2048).evaluate(20).mean_return == 1


@pytest.mark.parametrize(("codes", "divisor"), [((1, 3), 1), ((1, 200), 255), ((0, 0), 255)])
def test_the_cnn_reads_what_it_would_as_floats(engine, tmp_path, codes, divisor):
    tc.PPO(partial(Guess, codes), TINY).learn(32).save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent")
    floats = gym.wrappers.DtypeObservation(Guess(), np.float32)
    plain = tc.PPO(floats, tc.PPOConfig(policy="cnn"))
    plain.core.policy.load_weights(agent.core.policy.weights())
    expected = plain.predict_batch([Guess().showing(each) / divisor for each in (0, 1)]).values
    np.testing.assert_allclose(values(agent, Guess()), expected, rtol=1e-4, atol=1e-6)


def test_each_image_is_judged_alone_and_exported_so(engine, tmp_path):
    runtime, env = pytest.importorskip("onnxruntime"), Guess(nested=True)
    agent = tc.PPO(partial(Guess, nested=True), TINY).learn(32)
    assert agent.core.policy.brightest == [200, 3]
    agent.export(tmp_path / "agent.onnx", values=True)
    given = {f"observation.{key}": [each] for key, each in env.showing(1).items()}
    (value,) = runtime.InferenceSession(tmp_path / "agent.onnx").run(["value"], given)
    np.testing.assert_allclose(value.item(), values(agent, env)[1], rtol=1e-3, atol=1e-5)


def test_a_picture_that_began_dark_is_a_picture_from_then_on():
    env = Guess()
    agent = tc.PPO(env, TINY.replace(learning_rate=0))
    as_picture = values(agent, Guess())
    as_codes = values(agent.learn(16), Guess())
    np.testing.assert_allclose(as_codes, 255 * as_picture, rtol=1e-3)  # the biases are still 0
    for env.codes in (1, 200), (1, 3):
        np.testing.assert_array_equal(values(agent.learn(16), Guess()), as_picture)


def test_an_older_agent_goes_on_dividing_by_255():
    agent = tc.PPO(Guess, TINY.replace(learning_rate=0))
    state, ranks = agent.core.state(), agent.core.trainer.ranks
    del state["brightest"]  # as in format 3
    old = tc.PPO.from_core(agent.core.from_state(state, "old", Guess, {}, None, False, ranks))
    np.testing.assert_array_equal(values(old.learn(32), Guess()), values(agent, Guess()))


def test_codes_are_cloned():
    answers = np.arange(64) % 2
    agent = tc.PPO(Guess, TINY)
    episode = {"observations": [*map(Guess().showing, answers)], "actions": answers}
    assert agent.imitate([episode], epochs=5).accuracy == 1
