"""The ready CNN: against plain convolutions, inside a Dict, on stacked frames and in bfloat16."""

import sys
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from driving import weights
from gymnasium import spaces
from processes import TESTS
from torch.nn.functional import conv2d, linear
from toy_envs import FindTheSquare, Sampled

import trustclip as tc
from trustclip.policies.choose import cnn_needs_torch

TINY = tc.PPOConfig(n_steps=8, n_epochs=1)


@pytest.mark.parametrize(
    ("shape", "n_frames", "as_channels"),
    [
        ((4, 84, 84), 1, lambda x: x[:, 0]),
        ((84, 84, 1), 4, lambda x: x[..., 0]),
        ((40, 36, 3), 2, lambda x: torch.cat(x.unbind(1), dim=-1).permute(0, 3, 1, 2)),
        ((5, 3), 4, lambda x: x),
        ((2, 6, 6, 3), 2, lambda x: x.permute(0, 1, 2, 5, 3, 4).reshape(-1, 12, 6, 6)),
    ],
)
def test_features_and_gradients_equal_plain_float64_convolutions(
    shape, n_frames, as_channels, on_torch
):
    env = Sampled(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    config = TINY.replace(frame_stack=n_frames, ortho_init=False)
    whole = on_torch(tc.PPO, env, config).core.policy.network.train()
    network, seen = whole.body, []
    whole.heads[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    torch.manual_seed(0)
    images = torch.randint(0, 256, (77, n_frames, *shape), dtype=torch.uint8)  # two Atari chunks
    whole(images)
    (found,) = seen
    (found**2).sum().backward()

    own = [each.detach().double().requires_grad_() for each in network.parameters()]
    values = as_channels(images).double() / 255
    for layer, weight, bias in zip(network.layers[:-3:2], own[::2], own[1::2], strict=False):
        values = conv2d(values, weight, bias, layer.stride, layer.padding).relu()
    expected = linear(values.flatten(1), *own[-2:]).relu()
    torch.testing.assert_close(found, expected.float())
    gradients = torch.autograd.grad((expected**2).sum(), own)
    for parameter, gradient in zip(network.parameters(), gradients, strict=True):
        # A unit that rounds to the other side of 0 changes its whole share of the gradient.
        assert (parameter.grad - gradient).norm() < 1e-3 * gradient.norm()


class SquareAndSwitch(gym.Wrapper):
    """The square's quadrant pays or, if the switch is on, the opposite one."""

    def __init__(self):
        super().__init__(FindTheSquare())
        self.observation_space = spaces.Dict(
            switch=spaces.Box(1000, 1001, (1,)), view=spaces.Tuple([self.env.observation_space])
        )

    def reset(self, **options):
        image, info = self.env.reset(**options)
        self.on = self.np_random.integers(2)
        self.observation = {"switch": np.float32([1000 + self.on]), "view": (image,)}
        return self.observation, info

    def step(self, action):
        return self.observation, *self.env.step(3 - action if self.on else action)[1:]


def test_an_image_in_a_dict_goes_through_the_cnn_and_is_combined_with_the_rest(tmp_path):
    config = tc.PPOConfig(n_envs=8, n_steps=32, n_epochs=4, learning_rate=1e-3, norm_obs=True)
    tc.PPO(SquareAndSwitch, config).learn(8192).save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent", SquareAndSwitch)
    assert weights(agent)["body.entries.1.layers.0.weight"].shape == (16, 3, 3, 3)
    assert agent.evaluate(200).mean_return > 0.9  # either entry alone is worth 0.5 at most

    env = SquareAndSwitch()
    observations = [env.reset(seed=seed)[0] for seed in range(5)]
    assert agent.explain(observations[0]).relevance.shape == (1 + 12 * 12 * 3,)
    agent.export(tmp_path / "agent.onnx", values=True)
    feed = {
        "observation.switch": np.stack([each["switch"] for each in observations]),
        "observation.view.0": np.stack([each["view"][0] for each in observations]),
    }
    actions, values = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(None, feed)
    expected = agent.predict_batch(observations)
    np.testing.assert_array_equal(actions, expected.actions)
    np.testing.assert_allclose(values, expected.values, atol=1e-5)
    with pytest.raises(ValueError, match=r"the image holds 0\.5"):
        agent.predict({"switch": [1000], "view": [np.full((12, 12, 3), 0.5)]})


def test_each_image_of_a_stacked_dict_gets_its_own_frames_scaled(on_torch):
    images = spaces.Box(0, 255, (6, 6, 3), np.uint8), spaces.Box(0, 255, (5, 5), np.uint8)
    space = spaces.Tuple([images[0], spaces.Discrete(3), images[1]])
    agent, seen = (
        on_torch(tc.PPO, Sampled(space, spaces.Discrete(2)), TINY.replace(frame_stack=2)),
        [],
    )
    for entry in agent.learn(8).core.policy.network.body.entries.children():
        entry.layers[0].register_forward_pre_hook(lambda _, x: seen.append(x[0][0, :, 0, 0] * 255))
    player = agent.player()
    for frame in 10, 20, 30:
        player((np.full((6, 6, 3), frame) + np.arange(3), 0, np.full((5, 5), frame + 5)))
    np.testing.assert_allclose(seen[-2], [20, 21, 22, 30, 31, 32], atol=1e-4)
    np.testing.assert_allclose(seen[-1], [25, 35], atol=1e-4)


def test_torch_trains_a_cnn_only_on_a_gpu_or_in_bfloat16(monkeypatch):
    assert not cnn_needs_torch(TINY.replace(device="cpu"))
    assert cnn_needs_torch(TINY.replace(device="cuda:1"))
    assert cnn_needs_torch(TINY.replace(device="cpu", bfloat16=True))
    for has_gpu in False, True:
        monkeypatch.setattr(torch.cuda, "is_available", lambda has_gpu=has_gpu: has_gpu)
        assert cnn_needs_torch(TINY) == has_gpu


def test_a_cnn_trains_and_is_explained_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    agent = tc.PPO(SquareAndSwitch, TINY).learn(8)
    assert "body.entries.1.layers.0.weight" in weights(agent)
    assert agent.rank_features(episodes=1).shares["view.0"] > 0
    with pytest.raises(ValueError, match="A CNN on a GPU or in bfloat16"):
        tc.PPO(SquareAndSwitch, TINY.replace(bfloat16=True))


STORED = {
    "board": spaces.Box(0, 1, (3, 3), np.uint8),
    "dict": spaces.Dict(a=spaces.Box(0, 255, (2, 2), np.uint8), b=spaces.Discrete(2)),
}


@pytest.mark.parametrize(
    ("name", "observation", "action"),
    [
        ("board", np.eye(3, dtype=np.uint8), -5.466071e-07),
        ("dict", {"a": [[1, 2], [3, 0]], "b": 1}, 9.131168e-03),
    ],
)
def test_version_1_agents_keep_their_networks(name, observation, action):
    """`action` is what that version predicted."""
    env = partial(Sampled, STORED[name], spaces.Box(-1, 1, (1,)))
    agent = tc.PPO.load(TESTS / "fixtures" / f"version1-{name}.safetensors", env)
    assert agent.predict(observation)[0] == pytest.approx(action, rel=1e-4)
    assert agent.learn(8).steps == 8


def test_bfloat16_runs_the_body_in_it_and_stays_near_float32(on_torch):
    def trained(bfloat16):
        agent = on_torch(tc.PPO, FindTheSquare, TINY.replace(bfloat16=bfloat16))
        history, types = [], set()
        for name in "body.layers.5", "heads.0":
            agent.core.policy.network.get_submodule(name).register_forward_hook(
                lambda _, inputs, output, name=name: types.add((name, output.dtype))
            )
        agent.learn(8, history.append)
        return agent, history[0], types

    (_, expected, _), (agent, found, types) = trained(False), trained(True)
    assert types == {("body.layers.5", torch.bfloat16), ("heads.0", torch.float32)}
    assert {each.dtype for each in weights(agent).values()} == {np.dtype(np.float32)}
    assert found.value_loss == pytest.approx(expected.value_loss, rel=0.05)
    assert found.approx_kl < 1e-8  # it learns from the policy that it played
    with pytest.raises(ValueError, match="bfloat16 needs a CNN or torch policy"):
        tc.PPO("CartPole-v1", tc.PPOConfig(bfloat16=True))
