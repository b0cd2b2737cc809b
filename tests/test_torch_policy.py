"""Torch modules as the policy."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from recorded import CASES, Drift
from toy_envs import FindTheSquare, Sampled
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
    module = TwoNetworks(ours._policy).to(device)
    adapted = tc.PPO(env, config.replace(activation="tanh"), policy=module).learn(128, found.append)
    trained = TwoNetworks(ours.learn(128, expected.append)._policy)
    for one, other in zip(module.parameters(), trained.parameters(), strict=True):
        np.testing.assert_allclose(one.detach().cpu(), other.detach(), atol=1e-5)
    log_std = adapted._policy.weights()["log_std"]
    np.testing.assert_allclose(log_std, ours._policy.log_std, atol=1e-5)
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
    learner, reads = agent.learn(64)._trainer.learner, []
    steps_of_adam = {id(state["step"]) for state in learner.optimizer.state.values()}
    for name in "item", "tolist", "__float__", "__bool__", "cpu":
        original = getattr(torch.Tensor, name)

        def recorded(tensor, original=original):
            reads.extend([] if id(tensor) in steps_of_adam else [learner.steps])
            return original(tensor)

        monkeypatch.setattr(torch.Tensor, name, recorded)
    update = learner.update
    monkeypatch.setattr(learner, "update", lambda *given: reads.clear() or update(*given))
    agent.learn(64)
    assert set(reads) == {160}


@pytest.mark.parametrize("layer", [torch.nn.Dropout(0.1), torch.nn.BatchNorm1d(8)])
def test_a_layer_that_changes_in_training_is_named_once(layer):
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), layer)
    with pytest.warns(UserWarning, match=rf"'1' \({type(layer).__name__}\)") as caught:
        tc.PPO("CartPole-v1", tc.PPOConfig(n_steps=8), policy=module).learn(24)
    assert len(caught) == 1


def test_the_cnn_takes_hidden_layers_gsde_and_stacked_frames(tmp_path):
    config = tc.PPOConfig(
        net_arch={"pi": [7], "vf": [5]}, activation="gelu", ortho_init=False, use_sde=True
    ).replace(frame_stack=2, n_steps=8)
    env = partial(Sampled, FindTheSquare.observation_space, Box(-1, 1, (3,)))
    tc.PPO(env, config).learn(8).save(tmp_path / "agent")
    weights = tc.PPO.load(tmp_path / "agent")._policy.weights()
    assert [weights[f"heads.{n}.weight"].shape for n in "01"] == [(3, 7), (1, 5)]
    assert weights["log_std"].shape == (3, 7)
    assert weights["log_std"].any()


@pytest.mark.parametrize("device", DEVICES)
def test_the_cnn_learns_from_images_kept_as_bytes(tmp_path, device):
    config = tc.PPOConfig(n_envs=8, n_steps=32, n_epochs=4, learning_rate=1e-3, device=device)
    agent = tc.PPO(FindTheSquare, config).learn(4096)
    assert agent._trainer.rollout.inputs.dtype == np.uint8
    agent.save(tmp_path / "agent")
    assert tc.PPO.load(tmp_path / "agent", FindTheSquare).evaluate(200).mean_return > 0.9


def test_atari_runs_with_the_standard_wrappers():
    config, history = tc.PPOConfig.preset("ALE/Breakout-v5", n_envs=2, n_steps=16, n_epochs=1), []
    agent = tc.PPO("ALE/Breakout-v5", config).learn(64, history.append)
    observations = agent._trainer.rollout.inputs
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


def test_batch_normalisation_may_be_frozen_and_survives_a_minibatch_of_one():
    module = torch.nn.Sequential(features(), torch.nn.BatchNorm1d(16).eval())
    tc.PPO("Pendulum-v1", tc.PPOConfig(n_steps=65), policy=module).learn(65)
    assert module[0][1].running_mean.any()
    assert not module[1].running_mean.any()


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
        tc.PPO("MountainCar-v0", policy=TwoNetworks(tc.PPO("MountainCarContinuous-v0")._policy))
