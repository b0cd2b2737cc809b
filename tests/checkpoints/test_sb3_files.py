"""Agents that Stable-Baselines3 saved act here as they do there."""

import base64
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)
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
        ("Mlp", GRID, spaces.MultiBinary(3), 2, {"activation_fn": nn.ELU}),
        ("Mlp", ICON, TORQUE, 2, {"activation_fn": nn.LeakyReLU}),
        ("Mlp", ICON, TORQUE, 1, {"normalize_images": False}),
        ("MultiInput", SHUFFLED, TORQUE, 1, {"net_arch": []}),
        ("Cnn", PICTURE, TORQUE, 1, {}),
        ("Cnn", PICTURE, TORQUE, 2, {"net_arch": [64, 64], "activation_fn": nn.GELU}),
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
    agent = tc.PPO.load("trap.zip", "Pendulum-v1")
    with pytest.raises(ValueError, match="learning_rate was a pickled object"):
        agent.learn(4)
    with pytest.raises(ValueError, match="give it again, as learning_rate= or --learning-rate"):
        tc.train("Pendulum-v1", start_from="trap.zip", steps=4)
    run = tc.train(
        "Pendulum-v1", start_from="trap.zip", steps=4, learning_rate=1e-3, eval_episodes=0
    )
    assert run.agent.config.learning_rate == 1e-3
    agent.save("ours")
    agent = tc.PPO.load("ours")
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
    for env in make, VecNormalize(DummyVecEnv([make])):
        with pytest.raises(ValueError, match="trained under VecNormalize, and needs the stat"):
            tc.PPO.load(path, env)
    with pytest.raises(ValueError, match="open it yourself"):
        tc.PPO.load(path, make, vec_normalize="normalize.pkl")


def test_the_user_may_say_that_only_rewards_were_normalised(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False)
    (model := saved(path := tmp_path / "model.zip", "MlpPolicy", env).learn(4)).save(path)
    agent = tc.PPO.load(path, "CartPole-v1", vec_normalize=False)
    assert_same_actions(model, env, agent, gym.make("CartPole-v1"))
    assert (agent.config.normalizes_observations, agent.config.normalizes_rewards) == (False, True)
    for command in (
        f"eval {path} --env CartPole-v1 --episodes 1",
        f"export {path} --env CartPole-v1 --out {tmp_path / 'model.onnx'}",
        f"train CartPole-v1 --from {path} --steps 4 --eval-episodes 0 --out {tmp_path / 'run'}",
    ):
        with pytest.raises(ValueError, match="--no-vec-normalize"):
            main.run(command.split())
        assert main.run([*command.split(), "--no-vec-normalize"]) == 0
    assert tc.Run(tmp_path / "run").resume(steps=8).agent.config.normalizes_rewards


def test_a_dict_under_vec_normalize_and_a_frame_stack(tmp_path):
    make = maker(spaces.Dict(far=spaces.Box(90, 99, (2,)), near=GRID), TORQUE)
    env = VecFrameStack(normalizing := VecNormalize(DummyVecEnv([make])), 2)
    model = saved(tmp_path / "model.zip", "MultiInputPolicy", env).learn(8)
    model.save(tmp_path / "model.zip")
    normalizing.training = False
    assert_same_actions(model, env, tc.PPO.load(tmp_path / "model.zip", env), make())


def without_warnings(load, *arguments, **options):
    with warnings.catch_warnings(action="error"):
        return load(*arguments, **options)


@pytest.mark.parametrize("space", [ICON, CAMERA], ids=["alone", "in a Dict"])
def test_an_image_under_vec_normalize_is_neither_divided_nor_transposed(tmp_path, space):
    make, path = maker(space, TORQUE), tmp_path / "model.zip"
    env = VecNormalize(DummyVecEnv([make]))
    env.envs[0].observation_space = make().observation_space  # VecNormalize overwrote a Dict's
    model = saved(path, "MlpPolicy" if space is ICON else "MultiInputPolicy", env).learn(8)
    model.save(path)
    env.training = False
    tc.PPO.load(path, make, vec_normalize=env).save(tmp_path / "ours")
    assert_same_actions(model, env, tc.PPO.load(tmp_path / "ours"), make())
    with pytest.raises(ValueError, match="pass vec_normalize="):
        tc.PPO.load(path, make)


def test_frames_stacked_along_the_first_axis(tmp_path):
    make, path = maker(GRID, TORQUE), tmp_path / "model.zip"
    env = VecFrameStack(DummyVecEnv([make]), 2, channels_order="first")
    model = saved(path, "MlpPolicy", env)
    assert_same_actions(model, env, tc.PPO.load(path, make, settings={"frame_stack": 2}), make())


def test_a_stack_whose_shape_does_not_tell_its_order(tmp_path):
    """Transposed before it is stacked or after, (4, 4, 2) comes out as (4, 4, 4)."""
    make, path = maker(spaces.Box(0, 255, (4, 4, 2), np.uint8), TORQUE), tmp_path / "model.zip"
    inside = VecNormalize(DummyVecEnv([make]), norm_obs=False)
    model = saved(
        path, "MlpPolicy", env := VecCheckNan(VecFrameStack(VecTransposeImage(inside), 2))
    )
    with pytest.raises(ValueError, match="can stack in several ways"):
        tc.PPO.load(path, make, settings={"frame_stack": 2})
    assert_same_actions(model, env, without_warnings(tc.PPO.load, path, env), make())


def test_the_statistics_of_one_frame_are_not_stretched_over_a_stack(tmp_path):
    make, path = maker(spaces.Box(5, 6, (1,)), TORQUE), tmp_path / "model.zip"
    saved(path, "MlpPolicy", VecFrameStack(normalizing := VecNormalize(DummyVecEnv([make])), 2))
    with pytest.raises(ValueError, match="nested as in training"):
        tc.PPO.load(path, stacked(make, 2), vec_normalize=normalizing)


def test_readings_that_float32_would_round_away_are_refused(tmp_path):
    make, path = maker(spaces.Box(1e9, 1e9 + 9, (2,), np.float64), TORQUE), tmp_path / "model.zip"
    saved(path, "MlpPolicy", make())
    with pytest.raises(ValueError, match=r"too little around 1e\+09 for float32"):
        tc.PPO.load(path, make, vec_normalize={"mean": 1e9, "var": 9})


def test_a_maskable_agent_with_bits(tmp_path):
    make, path = maker(VECTOR, spaces.MultiBinary(3)), tmp_path / "model.zip"
    model = saved(path, "MlpPolicy", make(), MaskablePPO)
    agent, mask = tc.PPO.load(path, make), np.array([1, 1, 0, 1, 1, 1], bool)
    for observation in np.random.default_rng(0).uniform(-1, 1, (20, 3)):
        expected, _ = model.predict(observation, action_masks=mask, deterministic=True)
        np.testing.assert_array_equal(agent.predict(observation, action_mask=mask), expected)


class Bandit(gym.Env):
    """It pays the number of the action, and its masks allow only `legal`."""

    action_space = CHOICE

    def __init__(self, masks_in, legal=0):
        self.mask, self.masks_in = np.arange(4) == legal, masks_in
        entries = {"observation": VECTOR, "action_mask": spaces.MultiBinary(4)}
        self.observation_space = spaces.Dict(entries) if masks_in == "observation" else VECTOR
        if masks_in == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        observation = np.ones(3, np.float32)
        if self.masks_in == "observation":
            observation = {"observation": observation, "action_mask": self.mask.astype(np.int8)}
        return observation, {"action_mask": self.mask} if self.masks_in == "info" else {}

    def step(self, action):
        observation, info = self.reset()
        return observation, float(action), True, False, info


def preferring_action_3(path, env, algorithm=sb3.PPO):
    is_dict = isinstance(env.observation_space, spaces.Dict)
    model = saved(path, "MultiInputPolicy" if is_dict else "MlpPolicy", env, algorithm)
    with torch.no_grad():
        model.policy.action_net.bias[3] = 50
    model.save(path)


@pytest.mark.parametrize("masks_in", ["info", "method", "observation"])
def test_a_plain_agent_ignores_masks_as_in_sb3_until_it_trains_on(tmp_path, masks_in):
    make = partial(Bandit, masks_in)
    preferring_action_3(tmp_path / "model.zip", make())
    tc.PPO.load(tmp_path / "model.zip", make).save(tmp_path / "ours")
    agent = tc.PPO.load(tmp_path / "ours", make)
    for env in make, gym.vector.SyncVectorEnv([make], autoreset_mode="SameStep"), stacked(make, 1):
        assert agent.evaluate(2, env=env).mean_return == 3
    assert agent.predict(make().reset()[0], action_mask=[0, 1, 0, 0]) == 1
    if masks_in != "observation":
        assert agent.learn(4).evaluate(2).mean_return == 0


def test_a_maskable_agent_refuses_an_env_without_masks(tmp_path):
    preferring_action_3(path := tmp_path / "model.zip", Bandit("method"), MaskablePPO)
    agent = tc.PPO.load(path, partial(Bandit, "method", legal=1))
    assert without_warnings(agent.evaluate, 2).mean_return == 1
    with pytest.raises(ValueError, match="trained with action masks, but this env gives none"):
        agent.evaluate(2, env=partial(Bandit, None))


def pendulums(**options):
    """With statistics that are far from the start, and are not updated."""
    env = make_vec_env("Pendulum-v1", 1, env_kwargs={"max_episode_steps": 10})
    env = VecNormalize(env, training=False, **options)
    env.ret_rms.var = np.array(100.0)
    if env.norm_obs:
        env.obs_rms.mean, env.obs_rms.var = np.full(3, 0.5), np.full(3, 0.04)
    return env


def stacked_pendulums():
    return VecFrameStack(pendulums(), 2)


@pytest.mark.parametrize("make", [pendulums, stacked_pendulums, partial(pendulums, norm_obs=False)])
def test_a_vec_normalize_is_never_applied_on_top_of_its_own_statistics(tmp_path, make):
    saved(path := tmp_path / "model.zip", "MlpPolicy", make())
    runs = []
    for name, again in ("bare", lambda: make().unwrapped), ("wrapped", make):
        options = {"steps": 4, "eval_episodes": 1, "progress": False, "out": tmp_path / name}
        run = tc.train(make(), start_from=path, eval_env=again(), **options)
        with pytest.warns(UserWarning, match="episodes restart"):
            runs.append(run.resume(again(), steps=8, eval_env=again, progress=False))
    for name in "eval_return", "value_loss":
        np.testing.assert_allclose(runs[1].metrics[name], runs[0].metrics[name], rtol=1e-6)
    expected = runs[0].agent.evaluate(1, env=make().unwrapped).mean_return
    assert tc.PPO.load(runs[1], make()).evaluate(1).mean_return == pytest.approx(expected)


def test_a_function_that_makes_a_vec_normalize_normalises_once(tmp_path):
    saved(path := tmp_path / "model.zip", "MlpPolicy", pendulums())
    expected = tc.PPO.load(path, pendulums()).evaluate(1).mean_return
    agent = tc.PPO.load(path, pendulums, vec_normalize=pendulums())
    assert agent.evaluate(1).mean_return == pytest.approx(expected)


def test_a_subclass_of_vec_normalize_is_not_applied_twice(tmp_path):
    env = type("OwnNormalize", (VecNormalize,), {})(make_vec_env("Pendulum-v1"))
    saved(tmp_path / "model.zip", "MlpPolicy", env)
    with pytest.raises(ValueError, match="normalises for itself"):
        tc.PPO.load(tmp_path / "model.zip", env, vec_normalize=env)


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        ((VECTOR, spaces.Discrete(3, start=1)), None, "ignores the start"),
        ((VECTOR, spaces.MultiDiscrete([2, 3], start=[0, 1])), None, "ignores the start"),
        ((spaces.Discrete(3, start=1), CHOICE), None, "ignores the start"),
        ((VECTOR, spaces.Box(0, 5, (1,), np.int64)), None, "real numbers"),
        (
            (VECTOR, spaces.MultiDiscrete([2, 3])),
            (VECTOR, spaces.MultiDiscrete([3, 2])),
            "another kind of action",
        ),
        ((VECTOR, TORQUE), (VECTOR, spaces.Box(-5, 5, (2,))), "other bounds"),
        ((GRID, CHOICE), (spaces.Box(-1, 1, (3, 2)), CHOICE), r"trained on a Box of \(2, 3\)"),
        ((VECTOR, CHOICE), (spaces.Discrete(3), CHOICE), "env gives a Discrete"),
        ((ICON, CHOICE), (spaces.Box(0, 1, (2, 5, 6)), CHOICE), "trained on an image of bytes"),
    ],
)
def test_spaces_that_sb3_reads_otherwise_are_refused(tmp_path, trained, given, message):
    saved(tmp_path / "model.zip", "MlpPolicy", maker(*trained)())
    with pytest.raises(ValueError, match=message):
        tc.PPO.load(tmp_path / "model.zip", maker(*given or trained))


def test_the_guide_warns_of_what_an_sb3_script_gets_wrong_in_silence():
    guide = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    pitfalls = guide.partition("## Two habits to drop")[2].partition("\n## ")[0]
    assert "action, _ = agent.predict(" in pitfalls
    assert "sorts" in pitfalls
    assert list(spaces.Dict({"speed": GRID, "angle": GRID})) == ["angle", "speed"]


def test_the_spaces_as_older_versions_printed_them(tmp_path):
    make, path = maker(SHUFFLED, TORQUE), tmp_path / "model.zip"
    model = saved(path, "MultiInputPolicy", make())
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "old.zip", "w") as target:
        data = json.loads(source.read("data"))
        data["action_space"]["shape"] = data["action_space"].pop("_shape")
        data["observation_space"]["spaces"] = (
            "OrderedDict([('z', Box([-1. -1. -1.], [1. 1. 1.], (3,), float32)), "
            "('card', MultiDiscrete([2 3])), ('a', Box(-1.0, 1.0, (2, 3), float32))])"
        )
        target.writestr("data", json.dumps(data))
        target.writestr("policy.pth", source.read("policy.pth"))
    assert_same_actions(model, model.env, tc.PPO.load(tmp_path / "old.zip", make), make())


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
    with pytest.raises(ValueError, match="learning_rate was another optimiser's"):
        tc.PPO.load(tmp_path / "model.zip", "CartPole-v1").learn(4)
    options = {"optimizer_class": torch.optim.Adam}
    saved(tmp_path / "model", "MlpPolicy", "CartPole-v1", policy_kwargs=options)
    assert tc.PPO.load(tmp_path / "model.zip", "CartPole-v1").config.learning_rate == 3e-4
