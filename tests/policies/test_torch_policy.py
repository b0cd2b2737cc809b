"""Torch modules as the policy."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from recorded import CASES, Drift
from toy_envs import FindTheSquare, Sampled
from toy_games import Shifts
from twins import TwoNetworks

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def features(shape=(3,), n_outputs=None):
    layers = [
        torch.nn.Linear(*shape, 16),
        torch.nn.BatchNorm1d(16),
        torch.nn.Dropout(0.1),
        torch.nn.Tanh(),
    ]
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_the_torch_learner_takes_the_compiled_learners_steps(case, device):
    space, mask_size, settings = CASES[case]
    config = tc.PPOConfig(n_envs=2, n_steps=32, batch_size=24, n_epochs=2, **settings)
    env, expected, found = partial(Drift, space, mask_size), [], []
    ours = tc.PPO(env, config)
    module = TwoNetworks(ours.core.policy).to(device)
    adapted = tc.PPO(env, config.replace(activation="tanh"), policy=module).learn(128, found.append)
    trained = TwoNetworks(ours.learn(128, expected.append).core.policy)
    for one, other in zip(module.parameters(), trained.parameters(), strict=True):
        np.testing.assert_allclose(one.detach().cpu(), other.detach(), atol=1e-5)
    log_std = adapted.core.policy.weights()["log_std"]
    np.testing.assert_allclose(log_std, ours.core.policy.log_std, atol=1e-5)
    timeless = ([m._replace(seconds=0, steps_per_second=0) for m in ms] for ms in (found, expected))
    np.testing.assert_allclose(*timeless, rtol=1e-4, atol=1e-5)


def test_a_rollout_runs_the_network_once_for_each_row():
    module, rows = torch.nn.Linear(4, 8), []
    agent = tc.PPO("CartPole-v1", tc.PPOConfig(n_envs=2, n_steps=5, n_epochs=1), policy=module)
    module.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    agent.learn(10)
    assert rows == [2] * 5 + [2] + [10]  # acting, the last observations' values, the minibatch


def test_an_update_reads_nothing_back_until_its_end(monkeypatch):
    """On a GPU, each of these calls would wait for the device."""
    agent = tc.PPO(
        "Pendulum-v1", tc.PPOConfig(n_steps=64, batch_size=8), policy=torch.nn.Linear(3, 8)
    )
    learner, reads = agent.learn(64).core.trainer.learner, []
    steps_of_adam = {id(state["step"]) for state in learner.optimizer.state.values()}
    for name in "item", "tolist", "__float__", "__bool__", "cpu":
        original = getattr(torch.Tensor, name)

        def recorded(tensor, original=original):
            reads.extend([] if id(tensor) in steps_of_adam else [learner.steps])
            return original(tensor)

        monkeypatch.setattr(torch.Tensor, name, recorded)
    update = learner.update
    monkeypatch.setattr(learner, "update", lambda *a, **k: reads.clear() or update(*a, **k))
    agent.learn(64)
    assert set(reads) == {160}


class DropsByHand(torch.nn.Module):
    def forward(self, features):
        return torch.nn.functional.dropout(features, 0.5, self.training)


@pytest.mark.parametrize("layer", [torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(8), DropsByHand()])
def test_the_policy_that_learns_is_the_one_that_acted(layer):
    module, seen = torch.nn.Sequential(torch.nn.Linear(4, 8), layer), []
    config = tc.PPOConfig(n_steps=32, learning_rate=0, ortho_init=False)
    tc.PPO("CartPole-v1", config, policy=module).learn(64, seen.append)
    assert max(each.approx_kl for each in seen) < 1e-10


class Pair(torch.nn.Module):
    def __init__(self, n_inputs=1):
        super().__init__()
        self.actor, self.critic = torch.nn.Linear(n_inputs, 2), torch.nn.Linear(n_inputs, 1)

    def forward(self, observations):
        return self.actor(observations), self.critic(observations)


class GuessWithBonus(gym.Env):
    """Pays 1 for naming the sign of a reading, and a bonus that only the critic is shown."""

    observation_space = gym.spaces.Dict(reading=Box(-1, 1, (1,)), bonus=Box(-1, 1, (1,)))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading, self.bonus = self.np_random.choice(np.float32([-1, 1]), (2, 1))
        return {"reading": self.reading, "bonus": self.bonus}, {}

    def step(self, action):
        reward = float(action == (self.reading[0] > 0)) + float(self.bonus[0])
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize("critic_key", ["reading", "bonus"])
def test_a_module_with_its_own_values_trains_beside_a_privileged_critic(tmp_path, critic_key):
    keys = {"actor_keys": ["reading"], "critic_keys": [critic_key], "net_arch": [16]}
    config = tc.PPOConfig.from_rsl_rl({"num_steps_per_env": 24}, n_envs=8, **keys)
    tc.PPO(GuessWithBonus, config, policy=Pair()).learn(3000).save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent", policy=Pair())
    found = agent.predict_batch([{"reading": [x], "bonus": [x]} for x in (-1.0, 1.0)])
    assert found.actions.tolist() == [0, 1]
    assert (found.values[1] - found.values[0] > 1.5) == (critic_key == "bonus")


def test_a_module_with_its_own_values_trains_beside_a_games_state():
    module = Pair(n_inputs=2)
    before = module.critic.weight.detach().clone()
    agent = tc.PPO(Shifts, tc.PPOConfig(n_steps=16, critic_state=True), policy=module).learn(1)
    assert not torch.equal(module.critic.weight, before)
    assert agent.core.policy.weights()["hidden.0.0.weight"].shape == (64, 1 + 3)


def test_a_module_with_its_own_values_trains_under_the_robot_preset(tmp_path):
    module = Pair()
    before = module.critic.weight.detach().clone()
    quick = {"steps": 3000, "eval_episodes": 0, "out": tmp_path, "progress": False}

    def env():
        only = gym.wrappers.FilterObservation(GuessWithBonus(), ["reading"])
        return gym.wrappers.FlattenObservation(only)

    agent = tc.train(env, preset="robot", policy=module, learning_rate=0.01, **quick).agent
    assert [agent.predict([x]) for x in (-1.0, 1.0)] == [0, 1]
    assert not torch.equal(module.critic.weight, before)


def test_the_cnn_takes_hidden_layers_gsde_and_stacked_frames(tmp_path):
    config = tc.PPOConfig(
        net_arch={"pi": [7], "vf": [5]}, activation="gelu", ortho_init=False, use_sde=True
    ).replace(frame_stack=2, n_steps=8)
    env = partial(Sampled, FindTheSquare.observation_space, Box(-1, 1, (3,)))
    tc.PPO(env, config).learn(8).save(tmp_path / "agent")
    weights = tc.PPO.load(tmp_path / "agent").core.policy.weights()
    assert [weights[f"heads.{n}.weight"].shape for n in "01"] == [(3, 7), (1, 5)]
    assert weights["log_std"].shape == (3, 7)
    assert weights["log_std"].any()


@pytest.mark.parametrize("device", DEVICES)
def test_the_cnn_learns_from_images_kept_as_bytes(tmp_path, device):
    config = tc.PPOConfig(n_envs=8, n_steps=32, n_epochs=4, learning_rate=1e-3, device=device)
    agent = tc.PPO(FindTheSquare, config).learn(4096)
    assert agent.core.trainer.rollout.inputs.dtype == np.uint8
    agent.save(tmp_path / "agent")
    assert tc.PPO.load(tmp_path / "agent", FindTheSquare).evaluate(200).mean_return > 0.9


def test_atari_runs_with_the_standard_wrappers():
    config, history = tc.PPOConfig.preset("ALE/Breakout-v5", n_envs=2, n_steps=16, n_epochs=1), []
    agent = tc.PPO("ALE/Breakout-v5", config).learn(64, history.append)
    observations = agent.core.trainer.rollout.inputs
    assert (observations.shape, observations.dtype) == ((16, 2, 4 * 84 * 84), np.uint8)
    assert history[-1].entropy == pytest.approx(np.log(4), abs=0.05)


def test_a_module_with_dropout_resumes_exactly_and_leaves_the_hosts_generator(tmp_path):
    config = tc.PPOConfig(
        n_steps=64, n_epochs=2, learning_rate="lin_0.01", policy="test_torch_policy:features"
    )
    before = torch.get_rng_state()
    tc.PPO("Pendulum-v1", config).learn(256).save(tmp_path / "whole")
    tc.PPO("Pendulum-v1", config).learn(256, lambda metrics: metrics.steps < 128).save(
        tmp_path / "half"
    )
    with pytest.raises(ValueError, match="asks to import test_torch_policy"):
        tc.PPO.load(tmp_path / "half")
    tc.PPO.load(tmp_path / "half", allow_import=True).learn().save(tmp_path / "resumed")
    np.testing.assert_equal(
        *(read_checkpoint(tmp_path / name)["policy"] for name in ("whole", "resumed"))
    )
    assert torch.equal(torch.get_rng_state(), before)


def test_only_a_module_that_would_act_the_same_is_put_in_training_mode():
    def modes(module):
        agent, seen = tc.PPO("Pendulum-v1", tc.PPOConfig(n_steps=8), policy=module), set()
        module.register_forward_hook(lambda *_: seen.add(module.training))
        agent.learn(8)
        return seen

    frozen = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4).eval())
    assert modes(frozen) == {False, True}
    assert modes(changing := features()) == {False}
    assert not changing[1].running_mean.any()
    assert not frozen[1].running_mean.any()


def test_stacked_colour_frames_get_the_cnn_and_floats_are_refused():
    agent = tc.PPO(
        FindTheSquare, tc.PPOConfig(env_wrapper={"FrameStackObservation": {"stack_size": 2}})
    )
    assert agent.core.policy.weights()["body.layers.0.weight"].shape == (16, 6, 3, 3)
    assert agent.predict(np.zeros((2, 12, 12, 3), np.uint8)) in range(4)
    with pytest.raises(ValueError, match="not as floats"):
        agent.predict(np.full((2, 12, 12, 3), 0.9))


def test_a_users_module_is_needed_to_load_and_must_fit(tmp_path):
    agent = tc.PPO("Pendulum-v1", tc.PPOConfig(n_steps=64), policy=features()).learn(64)
    agent.save(tmp_path / "agent")
    assert tc.PPO.load(tmp_path / "agent", policy=features()).predict([1, 0, 0]) == agent.predict(
        [1, 0, 0]
    )
    with pytest.raises(ValueError, match="pass one like it as policy="):
        tc.PPO.load(tmp_path / "agent")
    with pytest.raises(ValueError, match="does not fit"):
        tc.PPO.load(tmp_path / "agent", policy=torch.nn.Linear(3, 5))
    with pytest.raises(ValueError, match=r"\(N, 3\) outputs"):
        tc.PPO("MountainCar-v0", policy=TwoNetworks(tc.PPO("MountainCarContinuous-v0").core.policy))
