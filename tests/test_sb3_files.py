"""Agents that Stable-Baselines3 saved act here as they do there."""

import base64
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn
from toy_envs import Masked, Sampled

import trustclip as tc
from trustclip.cli import main

VECTOR, GRID = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2, 3))
PICTURE, ICON = (spaces.Box(0, 255, shape, np.uint8) for shape in ((38, 44, 3), (5, 6, 2)))
CHOICE, TORQUE = spaces.Discrete(4), spaces.Box(-0.5, 0.5, (2,))
SHUFFLED = spaces.Dict(OrderedDict(z=VECTOR, card=spaces.MultiDiscrete([2, 3]), a=GRID))
CAMERA = spaces.Dict(OrderedDict(speed=GRID, camera=PICTURE, angle=VECTOR))


def saved(path, policy, env, algorithm=sb3.PPO, **settings):
    """Its weights are scrambled, since the first ones have zero biases and tiny outputs."""
    model = algorithm(policy, env, n_steps=4, batch_size=4, seed=0, **settings)
    with torch.no_grad():
        for each in model.policy.parameters():
            each += torch.randn_like(each) * (
                0.5 / each[0].numel() ** 0.5 if each.ndim > 1 else 0.02
            )
    model.save(path)
    return model


def stacked(make, n_frames):
    return VecFrameStack(DummyVecEnv([make]), n_frames) if n_frames > 1 else DummyVecEnv([make])


def assert_same_actions(model, their_env, agent, our_env, steps=12):
    their_env.seed(1)
    theirs, (ours, _), player = their_env.reset(), our_env.reset(seed=1), agent.player()
    seen = set()
    for _ in range(steps):
        expected, action = model.predict(theirs, deterministic=True)[0], player(ours)
        np.testing.assert_allclose(action, expected[0], atol=2e-5)
        theirs, ours = their_env.step(expected)[0], our_env.step(action)[0]
        seen.add(str(action))
    assert len(seen) > 1


class Drawn(Sampled):
    """A new random observation at every step."""

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def maker(observations, actions):
    return lambda: Drawn(pickle.loads(pickle.dumps(observations)), actions)


@pytest.mark.parametrize(
    ("policy", "observations", "actions", "n_frames", "options"),
    [
        ("Mlp", VECTOR, CHOICE, 1, {}),
        ("Mlp", spaces.Discrete(5), spaces.MultiDiscrete([2, 3]), 1, {"activation_fn": nn.ReLU}),
        ("Mlp", GRID, spaces.MultiBinary(3), 2, {"net_arch": {"pi": [8], "vf": [4, 4]}}),
        ("Mlp", ICON, TORQUE, 2, {"activation_fn": nn.LeakyReLU}),
        ("Mlp", ICON, TORQUE, 1, {"normalize_images": False}),
        ("MultiInput", SHUFFLED, TORQUE, 1, {"net_arch": []}),
        ("Cnn", PICTURE, TORQUE, 1, {}),
        ("Cnn", PICTURE, TORQUE, 2, {"net_arch": [64, 64], "activation_fn": nn.GELU}),
        ("MultiInput", CAMERA, TORQUE, 1, {}),
        ("MultiInput", CAMERA, TORQUE, 2, {}),
    ],
)
def test_the_same_actions(tmp_path, policy, observations, actions, n_frames, options):
    make, path = maker(observations, actions), tmp_path / "model.zip"
    model = saved(path, f"{policy}Policy", stacked(make, n_frames), policy_kwargs=options)
    with warnings.catch_warnings(action="error"):
        tc.PPO.load(path, make, settings={"frame_stack": n_frames}).save(tmp_path / "ours")
    assert_same_actions(model, stacked(make, n_frames), tc.PPO.load(tmp_path / "ours"), make())


@pytest.mark.parametrize(
    ("use_sde", "options"),
    [(False, {}), (True, {}), (True, {"full_std": False}), (True, {"net_arch": []})],
)
def test_the_same_values_and_deviations(tmp_path, use_sde, options):
    make, path = maker(ICON, TORQUE), tmp_path / "model.zip"
    model = saved(path, "MlpPolicy", make(), use_sde=use_sde, policy_kwargs=options)
    batch = np.random.default_rng(0).integers(0, 256, (5, *ICON.shape), np.uint8)
    with torch.no_grad():
        _, values, log_probs = model.policy(model.policy.obs_to_tensor(batch)[0], True)
    found = tc.PPO.load(path, make).predict_batch(batch)
    np.testing.assert_allclose(found.values, values[:, 0], atol=1e-5)
    np.testing.assert_allclose(found.log_probs, log_probs, atol=1e-4)


def test_a_maskable_agent(tmp_path):
    env = Masked(maker(VECTOR, spaces.Discrete(6))(), by_method=True)
    model = saved(tmp_path / "model.zip", "MlpPolicy", env, MaskablePPO)
    agent = tc.PPO.load(tmp_path / "model.zip", env)
    for seed in range(10):
        observation, mask = env.reset(seed=seed)[0], np.array(env.action_masks())
        expected, _ = model.predict(observation, action_masks=mask, deterministic=True)
        assert agent.predict(observation, action_mask=mask) == expected
    assert agent.learn(4).steps == 4


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_a_pickled_schedule_is_named_and_never_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"learning_rate": lambda left: left, "clip_range": 0.3, "gamma": 0.5}
    model = saved("model.zip", "MlpPolicy", "Pendulum-v1", **settings)
    with zipfile.ZipFile("model.zip") as source, zipfile.ZipFile("trap.zip", "w") as target:
        data = json.loads(source.read("data"))
        for value in data.values():
            if isinstance(value, dict) and ":serialized:" in value:
                value[":serialized:"] = base64.b64encode(pickle.dumps(Trap())).decode()
        target.writestr("data", json.dumps(data))
        target.writestr("policy.pth", source.read("policy.pth"))
    with pytest.warns(UserWarning, match=r"defaults: learning_rate\. "):
        agent = tc.PPO.load("trap.zip", "Pendulum-v1")
    assert (agent.config.clip_range, agent.config.gamma, agent.config.n_steps) == (0.3, 0.5, 4)
    assert_same_actions(model, model.env, agent, gym.make("Pendulum-v1"))

    with zipfile.ZipFile("weights.zip", "w") as target, target.open("policy.pth", "w") as file:
        torch.save({"weight": Trap()}, file)
    with zipfile.ZipFile("weights.zip", "a") as target:
        target.writestr("data", json.dumps(data))
    with pytest.raises(ValueError, match="damaged or is not SB3's"):
        tc.PPO.load("weights.zip", "Pendulum-v1")
    assert not (tmp_path / "unpickled").exists()


def test_with_mean_10_and_variance_4_the_network_gets_1_for_12(tmp_path):
    make, path = maker(spaces.Box(0, 20, (1,)), TORQUE), tmp_path / "model.zip"
    live = VecNormalize(DummyVecEnv([make]))
    model = saved(path, "MlpPolicy", live).learn(4)
    model.save(path)
    live.obs_rms.mean[:], live.obs_rms.var[:] = 10, 4
    expected, _ = model.predict(np.ones(1), deterministic=True)
    for env, given in (make, {"mean": [10], "var": 4}), (make, live), (live, None):
        agent = tc.PPO.load(path, env, vec_normalize=given)
        np.testing.assert_allclose(agent.predict([12]), expected, atol=1e-6)
    assert agent.config.norm_reward
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        tc.PPO.load(path, make)
    with pytest.raises(ValueError, match="open it yourself"):
        tc.PPO.load(path, make, vec_normalize="normalize.pkl")


def test_a_dict_under_vec_normalize_and_a_frame_stack(tmp_path):
    make = maker(spaces.Dict(far=spaces.Box(90, 99, (2,)), near=GRID), TORQUE)
    env = VecFrameStack(normalizing := VecNormalize(DummyVecEnv([make])), 2)
    model = saved(tmp_path / "model.zip", "MultiInputPolicy", env).learn(8)
    model.save(tmp_path / "model.zip")
    normalizing.training = False
    assert_same_actions(model, env, tc.PPO.load(tmp_path / "model.zip", env), make())


def test_the_commands_take_a_zip(tmp_path, capsys):
    model = saved(path := tmp_path / "model.zip", "MlpPolicy", "Pendulum-v1", gamma=0.5)
    main.run(["eval", str(path), "--env", "Pendulum-v1", "--env-kwargs", "g=1", "--episodes", "1"])
    assert "mean return" in capsys.readouterr().out
    flags = ["--from", str(path), "--learning-rate", "0", "--steps", "4", "--eval-episodes", "0"]
    main.run(["train", "Pendulum-v1", *flags, "--out", str(tmp_path / "run")])
    agent = tc.Run(tmp_path / "run").resume(steps=8).agent
    assert (agent.config.gamma, agent.steps) == (0.5, 8)
    assert_same_actions(model, model.env, agent, gym.make("Pendulum-v1"))


@pytest.mark.parametrize(
    ("made_with", "loaded_with", "message"),
    [
        ({"policy_kwargs": {"activation_fn": nn.SiLU}}, {}, "SiLU.* is not supported"),
        ({"use_sde": True, "policy_kwargs": {"squash_output": True}}, {}, "squash_output"),
        ({}, {"env": None}, "give the env"),
        ({}, {"env": "MountainCarContinuous-v0"}, "does not take this env's observations"),
        ({}, {"env": maker(VECTOR, spaces.Discrete(1))}, "another kind of action"),
        ({}, {"settings": {"net_arch": [8]}}, "net_arch cannot change"),
        ({}, {"settings": {"normalize": True}}, "norm_obs.* cannot change"),
    ],
)
def test_what_would_act_otherwise_is_refused(tmp_path, made_with, loaded_with, message):
    saved(tmp_path / "model.zip", "MlpPolicy", "Pendulum-v1", **made_with)
    with pytest.raises(ValueError, match=message):
        tc.PPO.load(tmp_path / "model.zip", **{"env": "Pendulum-v1"} | loaded_with)


def test_another_algorithms_file_is_refused(tmp_path):
    sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1).save(tmp_path / "dqn.zip")
    with pytest.raises(ValueError, match="not PPO's"):
        tc.PPO.load(tmp_path / "dqn.zip", "CartPole-v1")


def test_a_missing_suffix_and_another_optimiser_are_pointed_out(tmp_path):
    options = {"optimizer_class": torch.optim.SGD}
    saved(tmp_path / "model", "MlpPolicy", "CartPole-v1", policy_kwargs=options)
    with pytest.raises(ValueError, match=r"give .*model\.zip"):
        tc.PPO.load(tmp_path / "model", "CartPole-v1")
    with pytest.warns(UserWarning, match="Adam is used"):
        tc.PPO.load(tmp_path / "model.zip", "CartPole-v1")
