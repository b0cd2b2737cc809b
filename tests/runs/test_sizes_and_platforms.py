"""Sizes that cannot fit are refused at once, and odd seeds, consoles and shells work."""

import io
import itertools
import shlex
import signal
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from PIL import Image, ImageSequence
from processes import TRUSTCLIP, run
from toy_envs import Counter

import trustclip as tc
from trustclip.report import write_video

TINY = {"n_steps": 8, "n_epochs": 1, "eval_episodes": 1}


class Spaces(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions


@pytest.fixture
def four_gib(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**32))


FEW, NOISY = Box(-1, 1, (3,)), {"use_sde": True, "net_arch": [2048], "n_steps": 1}


@pytest.mark.usefixtures("four_gib")
@pytest.mark.parametrize(
    ("observations", "actions", "settings", "message"),
    [
        (FEW, Box(-1, 1, (1000,)), NOISY | {"n_envs": 5110}, "noise would need 39.0 GiB"),
        (FEW, MultiBinary(10**9), {}, "an action of 1,000,000,000 entries"),
        (MultiBinary(10**9), FEW, {}, "an observation of 1,000,000,000 entries"),
        (Discrete(10**9), FEW, {"normalize": True}, "normaliser would need"),
        (FEW, FEW, {"net_arch": [1] * 100_000}, "1,000 layers, not 100,000"),
        (FEW, FEW, {"net_arch": {"pi": [1], "vf": [1] * 100_000}}, "1,000 layers"),
    ],
    ids=["noise", "action bits", "observation bits", "normaliser", "layers", "the critic's layers"],
)
def test_what_cannot_fit_is_refused(observations, actions, settings, message):
    with pytest.raises(ValueError, match=message):
        tc.PPO(lambda: Spaces(observations, actions), tc.PPOConfig(**settings))


@pytest.mark.usefixtures("four_gib")
def test_so_are_a_players_noise_and_a_modules_heads():
    agent = tc.PPO(lambda: Spaces(FEW, Box(-1, 1, (1000,))), tc.PPOConfig(**NOISY))
    with pytest.raises(ValueError, match="noise would need"):
        agent.player(deterministic=False, n_envs=1000)
    with pytest.raises(ValueError, match="networks would need"):
        tc.PPO("CartPole-v1", tc.PPOConfig(net_arch=[10**6] * 2), policy=torch.nn.Identity())


@pytest.mark.parametrize("env", ["CartPole-v1", "trustclip/CartPole-v1"])
@pytest.mark.parametrize("seed", [2**64 - 1, 2**70, 2**256])
def test_a_torch_policy_takes_any_seed(env, seed):
    config = tc.PPOConfig(n_steps=8, n_epochs=2)
    agents = [tc.PPO(env, config, seed, torch.nn.Identity()).learn(8) for _ in range(2)]
    np.testing.assert_equal(*(each.predict_batch(np.ones((1, 4))).values for each in agents))
    assert agents[0].evaluate(1, seed=seed).episodes == 1


def test_a_console_that_lacks_a_folders_letters_shows_escapes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    tc.train("CartPole-v1", steps=8, out=tmp_path / "実験", **TINY)
    assert rb"\u5b9f\u9a13" in console.buffer.getvalue()
    film = ["video", "実験", "--out", "実験.gif", "--episodes", "1", "--max-episode-steps", "2"]
    finished = run(*TRUSTCLIP, *film, cwd=tmp_path, PYTHONIOENCODING="cp1252")
    assert (finished.returncode, finished.stdout) == (0, "wrote \\u5b9f\\u9a13.gif\n")


class Flickering(Counter):
    render_mode = "rgb_array"

    def __init__(self, fps):
        super().__init__(250)
        self.metadata, self.shades = {"render_fps": fps}, itertools.count()

    def render(self):
        return np.full((4, 4, 3), next(self.shades), np.uint8)


@pytest.mark.parametrize(
    ("fps", "name"), [(4, "a.gif"), (30, "a.gif"), (125, "a.gif"), (500, "a.webp")]
)
def test_a_film_lasts_as_long_as_its_episode(tmp_path, fps, name):
    trained = tc.train(lambda: Flickering(fps), steps=8, out=tmp_path, **TINY)
    write_video(trained, tmp_path / name, episodes=1)
    with Image.open(tmp_path / name) as film:
        durations = [frame.convert("L").info["duration"] for frame in ImageSequence.Iterator(film)]
    assert min(durations) >= 20  # browsers slow a shorter frame down to 100 ms
    assert sum(durations) == pytest.approx(250_000 / fps, abs=20)


@pytest.mark.parametrize("folder", ["runs/pole", "my runs/a&b", "it's $HOME"])
def test_the_printed_command_suits_the_shell(tmp_path, monkeypatch, capsys, folder):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        tc.train(
            "CartPole-v1", out=folder, callback=lambda _: signal.raise_signal(signal.SIGINT), **TINY
        )
    command = capsys.readouterr().out.rpartition("trustclip ")[2]
    assert shlex.split(command) == ["resume", folder]


def test_so_does_that_of_a_search(tmp_path, monkeypatch, capsys):
    search = {"steps": 256, "trials": 1, "final_seeds": 1, "test_seeds": 2, "jobs": 1}
    monkeypatch.chdir(tmp_path)
    tc.tune("trustclip/CartPole-v1", out="my study", **search)
    assert capsys.readouterr().out.endswith("--config 'my study/best.yml'\n")


class LikeCudnn(torch.nn.LSTM):
    """Has cuDNN's rule, on the CPU."""

    def forward(self, inputs):
        outputs, state = super().forward(inputs)
        if torch.backends.cudnn.enabled and not self.training and outputs.requires_grad:
            outputs.register_hook(lambda _: pytest.fail("cudnn RNN backward needs training mode"))
        return outputs, state


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = LikeCudnn(1, 3, batch_first=True)

    def forward(self, observations):
        return self.lstm(observations[..., None])[0][:, -1]


def test_a_recurrent_layer_in_evaluation_mode_is_differentiated_without_cudnn():
    assert tc.PPO("CartPole-v1", policy=Reader()).explain(np.ones(4), "value").relevance.any()
    (frozen := Reader()).lstm.eval()
    assert tc.PPO("CartPole-v1", tc.PPOConfig(n_steps=8), policy=frozen).learn(8).steps == 8
    assert torch.backends.cudnn.enabled
