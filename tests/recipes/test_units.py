"""The settings that make an env's units not matter, and smooth noise."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import trustclip as tc
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.stepping.normalize import RunningMoments
from trustclip.games.opponents import random_action
from trustclip.policies.layout import ActionLayout
from trustclip.ppo.centering import center_rewards
from trustclip.ppo.ranks import ALONE

LOW, HIGH = np.array([[0, -np.inf, 999, 5], [60, 7, 1001, 5]], np.float32)
ACTIONS = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(LOW, HIGH))
FREE_OF_UNITS = {"normalize": True, "norm_epsilon": 1e-20, "rescale_actions": True}


class Orders(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (2,)), ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        assert action in ACTIONS
        return self.reset()[0], float(action["b"][0]), True, False, {}


def pendulum(scale=1.0, shift=0.0):
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: r * scale + shift)
    anything = spaces.Box(-np.inf, np.inf, (3,))
    env = gym.wrappers.TransformObservation(env, lambda x: x * scale + shift, anything)
    bounds = spaces.Box(shift - 2 * scale, shift + 2 * scale, (1,), np.float64)
    return gym.wrappers.TransformAction(env, lambda a: (a - shift) / scale, bounds)


def test_only_numbers_with_both_bounds_are_rescaled():
    codec = ActionCodec(ACTIONS, rescale=True)
    rows = np.array([[2, -1, -9, 0.5, 0], [1, 0.5, 9, 3, 1]], np.float32)
    decoded = codec.batch(rows)
    assert decoded["a"].tolist() == [2, 1]
    assert decoded["b"].tolist() == [[0, -9, 1000.5, 5], [45, 7, 1001, 5]]
    assert codec.in_stored_units(np.array([2, 45, 3, 999, 5])).tolist() == [2, 0.5, 3, -1, 5]


def test_random_moves_cover_rescaled_bounds():
    codec, rng = ActionCodec(spaces.Box(10, 20, (1,)), rescale=True), np.random.default_rng(0)
    moves = codec.batch(np.array([random_action(codec, np.zeros(0), rng) for _ in range(200)]))
    assert moves.mean() == pytest.approx(15, abs=1)


def test_rescaling_is_saved_and_exported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    agent = tc.PPO(Orders, tc.PPOConfig(n_steps=64, rescale_actions=True)).learn(128)
    agent.save(tmp_path / "agent")
    loaded, seen = tc.PPO.load(tmp_path / "agent"), np.array([0.5, -1], np.float32)
    action = loaded.predict(seen)["b"]
    assert action.tolist() == agent.predict(seen)["b"].tolist()
    assert 30 < action[0] < 60  # it began in the middle, and more is better
    loaded.export(tmp_path / "agent.onnx")
    model = runtime.InferenceSession(tmp_path / "agent.onnx")
    np.testing.assert_allclose(model.run(["action.b"], {"observation": [seen]})[0][0], action, 1e-5)
    with pytest.raises(ValueError, match="rescale_actions cannot change"):
        tc.PPO.load(tmp_path / "agent", settings={"rescale_actions": False})


def test_a_clone_reads_demonstrations_in_the_envs_units():
    seen = np.random.default_rng(0).uniform(-1, 1, (300, 2)).astype(np.float32)
    actions = [{"a": 0, "b": np.array([30 + 20 * x, 0, 1000.5, 5], np.float32)} for x, _ in seen]
    agent = tc.PPO(Orders, tc.PPOConfig(center_rewards=True, **FREE_OF_UNITS))
    result = agent.imitate(
        [{"observations": seen, "actions": actions, "rewards": seen[:, 0]}], epochs=60
    )
    np.testing.assert_allclose(agent.predict([0.5, 0])["b"], [40, 0, 1000.5, 5], atol=2)
    assert result.deviations[0] > 1


def test_a_compiled_env_is_given_rescaled_actions():
    agent = tc.PPO("trustclip/Pendulum-v1", tc.PPOConfig(n_steps=64, rescale_actions=True))
    rows = agent.learn(64).core.trainer.rollout.rows
    cos, sin, speed = rows.inputs.T
    torque = np.clip(2 * rows.actions[:, 0], -2, 2)
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    np.testing.assert_allclose(rows.rewards, -cost, atol=1e-5)


@pytest.mark.parametrize(("scale", "shift"), [(1e3, 0), (1e-3, 0), (1, 1e3), (1, -1e3)])
def test_other_units_give_the_same_update(scale, shift):
    def advantages(**settings):
        config = tc.PPOConfig(n_envs=8, n_steps=32, n_epochs=1, **settings)
        agents = [tc.PPO(pendulum, config.replace(env_kwargs=each)) for each in ({}, units)]
        return [agent.learn(512).core.trainer.rollout.advantages for agent in agents]

    units = {"scale": scale, "shift": shift}
    np.testing.assert_allclose(*advantages(center_rewards=True, **FREE_OF_UNITS), atol=0.01)
    assert not np.allclose(*advantages(normalize=True), atol=0.1)


@pytest.mark.parametrize("gamma", [0.9, 1.0])
def test_centring_only_moves_every_value_by_one_level(gamma):
    rng = np.random.default_rng(0)
    rewards, values, next_values = rng.normal(5, 1, (3, 40, 2))
    terminated, truncated = rng.random((2, 40, 2)) < 0.1
    rollout = SimpleNamespace(
        depth=40, rewards=rewards.copy(), values=values, next_values=next_values,
        terminated=terminated, valid=np.ones((40, 2), bool),
    )  # fmt: skip
    center_rewards(rollout, gamma, None, 0.1, ALONE)
    level = (rewards - rollout.rewards)[terminated][0]

    def errors(rewards, level):
        ends = terminated, truncated
        return tc.compute_gae(rewards, values + level, next_values + level, *ends, gamma, 0)[0]

    np.testing.assert_allclose(errors(rollout.rewards, 0), errors(rewards, level), atol=1e-6)
    assert errors(rewards, level).sum() == pytest.approx(0, abs=1e-4)


def test_correlated_noise_is_standard_normal_and_leaves_choices_alone():
    codec = ActionCodec(spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]))
    noises = np.zeros((2, 20, 5000, 2))
    for noise, correlation in zip(noises, (0, 0.9), strict=True):
        layout = ActionLayout(codec, tc.PPOConfig(noise_correlation=correlation))
        layout.draw_noise(np.random.default_rng(0), noise)
    white, smooth = noises
    assert (white[..., 0] == smooth[..., 0]).all()
    np.testing.assert_allclose(smooth[..., 1].std(axis=1), 1, atol=0.04)
    assert (smooth[1:, :, 1] * smooth[:-1, :, 1]).mean() == pytest.approx(0.9, abs=0.04)
    with pytest.raises(ValueError, match="noise_correlation needs continuous actions"):
        tc.PPO("CartPole-v1", tc.PPOConfig(noise_correlation=0.5))


def test_three_ranks_agree_on_columns_that_never_vary():
    """Rounding left a variance below 0, which so small an epsilon did not make up for."""
    constants = np.random.default_rng(0).normal(size=200).astype(np.float32)
    normalizer = RunningMoments(200, 1e-20)
    normalizer.moments[:2] = np.full(200, 513), constants
    normalizer.agree(lambda sums: np.multiply(sums, 3, out=sums))
    np.testing.assert_allclose(normalizer.mean, constants, rtol=1e-14)
    assert (normalizer.spread < 1e-7).all()
