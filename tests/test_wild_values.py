"""A finite value far beyond all others must not ruin a normaliser. Rare honest ones count."""

import gymnasium as gym
import numpy as np
import pytest
from safetensors.numpy import load_file

import trustclip as tc

SMALL = tc.PPOConfig(n_steps=500, batch_size=500, n_epochs=1, normalize=True, net_arch=[4])


class Scripted(gym.Env):
    """Its reading and its reward are functions of the number of its step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reading=np.sin, reward=np.cos):
        self.reading, self.reward, self.steps = reading, reward, 0

    def observe(self):
        return np.array([0.5, self.reading(self.steps)], np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(self.reward(self.steps)), False, False, {}


def except_at(step, value, usual):
    return lambda now: value if now == step else usual(now)


def deviations(path, steps=3000, **script):
    """Of the reading and of the discounted return, as the agent has learned them."""
    tc.PPO(lambda: Scripted(**script), SMALL).learn(steps).save(path / "agent")
    tensors = load_file(path / "agent")
    both = tensors["normalizers/observations"][:, 1], tensors["normalizers/rewards"][:, 0]
    return [np.sqrt(squares / count) for count, _, squares in both]


@pytest.mark.parametrize(
    ("step", "value"), [(2500, 1e6), (2500, -1e30), (2500, 3e38), (150, 1e30), (50, 1e30)]
)
@pytest.mark.parametrize("what", ["reading", "reward"])
def test_one_wild_value_gets_a_warning_and_leaves_the_scale(tmp_path, what, step, value):
    usual = np.sin if what == "reading" else np.cos
    named = "entry 1 of its observation" if what == "reading" else "its reward"
    with pytest.warns(match=f"env 0 gave .* as {named} at its step {step},") as caught:
        found = deviations(tmp_path, **{what: except_at(step, value, usual)})
    assert len(caught) == 1
    # As 10 deviations among 3,000 samples, it adds 1.7% to the scale.
    without = deviations(tmp_path, **{what: except_at(step, 0, usual)})
    np.testing.assert_allclose(found, without, rtol=0.03)


def test_a_sensor_that_keeps_failing_does_not_flood_the_console(tmp_path):
    with pytest.warns(match="gave 1e\\+04") as caught:
        deviations(tmp_path, reading=lambda now: 9999 if 2500 < now <= 2510 else np.sin(now))
    assert len(caught) == 1


def test_a_lasting_change_of_scale_is_followed(tmp_path):
    with pytest.warns(match="usual size"):
        found = deviations(tmp_path, reading=lambda now: np.sin(now) * (1e6 if now > 300 else 1))
    assert found[0] == pytest.approx(1e6 * np.sqrt(0.5 * 0.9), rel=0.03)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("reading", "reward"),
    [
        (except_at(2500, 1e7, lambda _: 0), except_at(2500, 1e7, lambda _: 0)),
        (
            except_at(2500, 2000, lambda t: t % 2 / 100),
            except_at(2500, 1e4, lambda t: -t % 2 / 100),
        ),
        (lambda t: 1e18 + 1e15 * t, lambda t: 1e9 * (t > 3) + t),
        (lambda t: 1e6 - t % 2 - 9e5 * (t > 2500), lambda t: -1),
    ],
    ids=["the first move", "a contact and a prize", "huge from the start", "a large purchase"],
)
def test_honest_rare_values_count_in_full(tmp_path, reading, reward):
    readings, returns = np.float32([*map(reading, range(3001))]).astype(float), [0.0]
    for step in range(1, 3001):
        returns.append(0.99 * returns[-1] + reward(step))
    found = deviations(tmp_path, reading=reading, reward=reward)
    np.testing.assert_allclose(found, [readings.std(), np.std(returns[1:])], rtol=1e-3)


class Glitch(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.steps = 0

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.steps += 1
        return observation + np.float32(1e6 * (self.steps == 20)), *rest


@pytest.mark.filterwarnings("ignore:the env differs")
def test_a_trained_agent_plays_as_well_after_a_wild_observation(tmp_path):
    config = tc.PPOConfig.preset("CartPole-v1", normalize=True)
    (agent := tc.PPO("trustclip/CartPole-v1", config).learn(40_000)).save(tmp_path / "agent")
    before = agent.evaluate(5).mean_return
    with pytest.warns(match="gave 1e\\+06"):
        tc.PPO.load(tmp_path / "agent", Glitch, settings={"learning_rate": 0.0}).learn(
            256, total_steps=50_000
        ).save(tmp_path / "agent")
    after = tc.PPO.load(tmp_path / "agent", "trustclip/CartPole-v1").evaluate(5).mean_return
    assert after > 0.9 * before > 300
