"""onnxruntime against `predict`, on 1,000 observations."""

import copy

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from toy_envs import ACTION_SPACES, NESTED_OBSERVATIONS, FindTheSquare, Sampled
from twins import randomised

import trustclip as tc
from trustclip.cli import main
from trustclip.export.model import to_onnx


def assert_same_actions(agent, model_bytes):
    model, session = agent._model, onnxruntime.InferenceSession(model_bytes)
    space, rng = copy.deepcopy(model.encoder.space), np.random.default_rng(0)
    space.seed(0)
    observations, masks = [space.sample() for _ in range(1000)], [None] * 1000
    feed = [
        np.array([leaf.pick(each) for each in observations], leaf.space.dtype)
        for leaf in model.encoder.leaves
    ]
    if model.masked:
        masks = rng.random((1000, model.codec.mask_size)) < 0.8
        masks[model.codec.rows_without_action(masks)] = True
        feed.append(masks)
    names = [each.name for each in session.get_inputs()]
    assert names[0].startswith("observation")
    found = session.run(None, dict(zip(names, feed, strict=True)))
    expected = [
        agent.predict(each, action_mask=mask)
        for each, mask in zip(observations, masks, strict=True)
    ]
    for leaf, actions in zip(model.codec.leaves, found, strict=True):
        assert (actions.dtype, len(np.unique(actions)) > 1) == (leaf.space.dtype, True)
        np.testing.assert_allclose(actions, [leaf.pick(each) for each in expected], atol=1e-5)
    single = session.run(None, {name: values[:1] for name, values in zip(names, feed, strict=True)})
    np.testing.assert_allclose(single[0], found[0][:1], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "masked"),
    [(name, masked) for name in ACTION_SPACES for masked in {False, name != "box"}],
)
def test_each_action_space(name, masked):
    config = tc.PPOConfig(n_steps=64, normalize=True, activation="relu" if masked else "tanh")
    agent = tc.PPO(Sampled(NESTED_OBSERVATIONS, ACTION_SPACES[name]), config).learn(64)
    randomised(agent._model.policy.actor)
    agent._model.masked = masked
    assert_same_actions(agent, to_onnx(agent).SerializeToString())


@pytest.mark.parametrize("env", ["Taxi-v4", "Blackjack-v1", "Pendulum-v1"])
def test_the_command(tmp_path, env):
    main.run(["train", env, "--steps", "1", "--eval-episodes", "0", "--out", str(tmp_path)])
    main.run(["export", str(tmp_path), "--out", str(tmp_path / "agent.onnx")])
    agent = tc.PPO.load(tmp_path)
    assert agent._model.masked == (env == "Taxi-v4")
    assert_same_actions(agent, (tmp_path / "agent.onnx").read_bytes())


def test_a_torch_policy():
    agent = tc.PPO(Sampled(FindTheSquare.observation_space, spaces.Box(-1, 1, (2,))))
    assert_same_actions(agent, to_onnx(agent).SerializeToString())
