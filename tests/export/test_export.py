"""onnxruntime against `predict`, on 1,000 observations."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from toy_envs import ACTION_SPACES, NESTED_OBSERVATIONS, FindTheSquare, Sampled
from twins import randomised

import trustclip as tc
from trustclip.cli import main
from trustclip.export.model import to_onnx


def assert_same_actions(agent, model_bytes):
    model, session = agent.core.policy, onnxruntime.InferenceSession(model_bytes)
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
    randomised(agent.core.policy.actor)
    agent.core.policy.masked = masked
    assert_same_actions(agent, to_onnx(agent.core.policy).SerializeToString())


@pytest.mark.parametrize("env", ["Taxi-v4", "Blackjack-v1", "Pendulum-v1"])
def test_the_command(tmp_path, env):
    steps = "12000" if env == "Blackjack-v1" else "1"  # at first it learns always to stick
    main.run(["train", env, "--steps", steps, "--eval-episodes", "0", "--out", str(tmp_path)])
    main.run(["export", str(tmp_path), "--out", str(tmp_path / "agent.onnx")])
    agent = tc.PPO.load(tmp_path)
    assert agent.core.policy.masked == (env == "Taxi-v4")
    assert_same_actions(agent, (tmp_path / "agent.onnx").read_bytes())


def test_a_torch_policy(on_torch):
    agent = on_torch(tc.PPO, Sampled(FindTheSquare.observation_space, spaces.Box(-1, 1, (2,))))
    assert_same_actions(agent, to_onnx(agent.core.policy).SerializeToString())


def exported(agent, folder, **options):
    agent.export(folder / "agent.onnx", **options)
    assert onnx.load(folder / "agent.onnx").ir_version == 8
    return onnxruntime.InferenceSession(folder / "agent.onnx")


@pytest.mark.parametrize("activation", ["gelu", "elu", "leaky_relu"])
def test_probabilities_and_values(tmp_path, activation):
    space = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([3, 2])])
    agent = tc.PPO(Sampled(spaces.Box(-3, 3, (4,)), space), tc.PPOConfig(activation=activation))
    randomised(agent.core.policy.actor), randomised(agent.core.policy.critic)
    agent.core.policy.masked = True
    observations = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    masks = np.resize([[1, 0, 1, 1, 1, 0, 1, 1, 1], [1, 1, 0, 1, 1, 1, 1, 0, 1]], (6, 9)) == 1
    found = exported(agent, tmp_path, probabilities=True, values=True).run(
        ["probabilities", "value"], {"observation": observations, "action_mask": masks}
    )
    expected = agent.predict_batch(observations, action_masks=masks)
    np.testing.assert_allclose(found[0], expected.probabilities, atol=1e-5)
    np.testing.assert_allclose(found[1], expected.values, atol=1e-5)
    with pytest.raises(ValueError, match="no probabilities"):
        exported(tc.PPO("Pendulum-v1"), tmp_path, probabilities=True)


def test_stacked_frames_are_a_state_that_the_caller_carries(tmp_path):
    agent = tc.PPO("Pendulum-v1", tc.PPOConfig(n_steps=64, frame_stack=3, normalize=True)).learn(64)
    session, player, state = exported(agent, tmp_path), agent.player(), np.zeros((1, 6), "f4")
    for observation in np.random.default_rng(0).standard_normal((5, 3), np.float32):
        action, state = session.run(None, {"observation": observation[None], "state": state})
        np.testing.assert_allclose(action[0], player(observation), atol=1e-6)
