"""Torch modules as the policy."""

import numpy as np
import pytest
import torch
from toy_envs import FindTheSquare
from twins import TwoNetworks, torch_twin

import trustclip as tc
from trustclip.agent.checkpoint import read_checkpoint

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
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_torch_copy_of_the_mlp_trains_to_the_same_weights(env, device):
    config = tc.PPOConfig(n_envs=2, n_steps=64, n_epochs=4, ent_coef=0.01)
    ours = tc.PPO(env, config)
    policy = ours._model.policy
    module = TwoNetworks(policy).to(device)
    adapted = tc.PPO(env, config, policy=module).learn(256)
    ours.learn(256)
    for found, expected in zip(
        module.actor.parameters(), torch_twin(policy.actor).parameters(), strict=True
    ):
        np.testing.assert_allclose(found.detach().cpu(), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(
        adapted._model.policy.head.parameters, policy.head.parameters, atol=1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
def test_the_cnn_learns_from_images_kept_as_bytes(tmp_path, device):
    config = tc.PPOConfig(n_envs=8, n_steps=32, n_epochs=4, learning_rate=1e-3, device=device)
    agent = tc.PPO(FindTheSquare, config).learn(4096)
    assert agent._trainer.buffer.observations.dtype == np.uint8
    agent.save(tmp_path / "agent")
    assert tc.PPO.load(tmp_path / "agent", FindTheSquare).evaluate(200).mean_return > 0.9


def test_atari_runs_with_the_standard_wrappers():
    config, history = tc.PPOConfig.preset("ALE/Breakout-v5", n_envs=2, n_steps=16, n_epochs=1), []
    agent = tc.PPO("ALE/Breakout-v5", config).learn(64, history.append)
    observations = agent._trainer.buffer.observations
    assert (observations.shape, observations.dtype) == ((16, 2, 4, 84, 84), np.uint8)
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


def test_batch_normalisation_may_be_frozen_and_survives_a_minibatch_of_one():
    module = torch.nn.Sequential(features(), torch.nn.BatchNorm1d(16).eval())
    tc.PPO("Pendulum-v1", tc.PPOConfig(n_steps=65), policy=module).learn(65)
    assert module[0][1].running_mean.any()
    assert not module[1].running_mean.any()


def test_stacked_colour_frames_get_the_cnn_and_floats_are_refused():
    agent = tc.PPO(
        FindTheSquare, tc.PPOConfig(env_wrapper={"FrameStackObservation": {"stack_size": 2}})
    )
    assert agent._model.policy.network.body.layers[0].in_channels == 6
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
        tc.PPO(
            "MountainCar-v0", policy=TwoNetworks(tc.PPO("MountainCarContinuous-v0")._model.policy)
        )
