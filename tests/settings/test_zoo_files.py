"""Files in the form of RL Zoo's, read as Zoo reads them."""

from collections import OrderedDict

import pytest
import torch
import yaml

import trustclip as tc
from trustclip.errors import UsageError
from trustclip.runs.configure import configure

FILE = """
default:
  n_timesteps: !!float 3e4
  policy: 'MlpPolicy'

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        noop_max: 5
  frame_stack: 3
  policy: 'CnnPolicy'
  learning_rate: lin_1.5e-4

Pendulum-v1: &swing
  policy: 'MlpPolicy'
  n_steps: 16
  n_timesteps: !!float 3.2e1
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  policy_kwargs: "dict(log_std_init=-1.5,
                       activation_fn=nn.ReLU,
                       net_arch=dict(pi=[8, 4], vf=[6]),
                       )"

MountainCarContinuous-v0:
  <<: *swing
  use_sde: True
  normalize: dict(norm_obs=False)
  policy_kwargs: dict(ortho_init=False, activation_fn=th.nn.LeakyReLU, net_arch=[dict(pi=[5])])
  env_wrapper:
    - gymnasium.wrappers.transform_action.ClipAction
    - gym.wrappers.FlattenObservation:
"""


@pytest.fixture
def read(tmp_path):
    def read(env, text=FILE, section=None):
        (tmp_path / "ppo.yml").write_text(text)
        return configure(env, tmp_path / "ppo.yml", {}, section, True, True)[0]

    return read


def test_a_section_starts_from_sb3s_defaults_and_trains(read, tmp_path):
    assert read("Pendulum-v1").algorithm() == tc.PPOConfig(
        policy="mlp", n_steps=16, normalize=True, norm_obs=True, norm_reward=False,
        rescale_actions=False,
        log_std_init=-1.5, activation="relu", net_arch={"pi": [8, 4], "vf": [6]},
    )  # fmt: skip
    run = tc.train("Pendulum-v1", tmp_path / "ppo.yml", out=tmp_path / "run", eval_episodes=0)
    assert run.metrics["steps"].tolist() == [16, 32]


@pytest.mark.parametrize("kind", [OrderedDict, dict])
@pytest.mark.parametrize(
    "policy_kwargs", ["dict(activation_fn=nn.ReLU)", {"activation_fn": torch.nn.ReLU}]
)
def test_the_settings_saved_beside_an_agent_start_from_sb3s_defaults(read, kind, policy_kwargs):
    saved = kind(gamma=0.9, n_timesteps=1e5, policy="MlpPolicy", policy_kwargs=policy_kwargs)
    config = read("CartPole-v1", yaml.dump(saved))
    assert (config.gamma, config.activation, config.n_timesteps) == (0.9, "relu", 100_000)
    assert (config.gae_lambda, config.n_steps, config.n_envs) == (0.95, 2048, 1)


def test_our_own_keys_with_no_section_start_from_the_preset(read):
    assert read("CartPole-v1", "gamma: 0.9").gae_lambda == 0.8


@pytest.mark.parametrize("pairs", ["[[[a, 1], [a, 2]]]", "[[[[a], 1]]]", "[[a]]", "[]", "{a: 1}"])
def test_an_ordered_dict_of_anything_but_pairs_is_refused(read, pairs):
    with pytest.raises(UsageError, match=r"ppo\.yml, line 1: "):
        read("CartPole-v1", f"!!python/object/apply:collections.OrderedDict {pairs}")


def test_merges_and_older_spellings(read):
    assert read("MountainCarContinuous-v0").algorithm() == tc.PPOConfig(
        policy="mlp", n_steps=16, use_sde=True, normalize=True, norm_obs=False, ortho_init=False,
        activation="leaky_relu", net_arch={"pi": [5], "vf": []},
        env_wrapper=["ClipAction", {"FlattenObservation": {}}], rescale_actions=False,
    )  # fmt: skip


def test_other_envs_fall_back_on_atari_or_default(read):
    for env in "ALE/Pong-v5", "BreakoutNoFrameskip-v4":
        assert (read(env).frame_stack, read(env).n_envs, read(env).env_kwargs) == (3, 1, {})
    assert (read("CartPole-v1").n_timesteps, read("CartPole-v1").n_steps) == (30_000, 2048)
    assert read("trustclip/Pendulum-v1").n_steps == 16
    with pytest.raises(UsageError, match="--section Pendulum-v1"):
        read("Pendulum-v2")
    assert read("Pendulum-v2", section="default").n_steps == 2048
    assert read("Pendulum-v2", section="Pendulum-v1").n_steps == 16
    with pytest.raises(UsageError, match="no section for CartPole-v1"):
        read("CartPole-v1", "Taxi-v4: {gamma: 0.5}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("policy_kwargs: dict(net_arch=open('MARKER', 'w'))", "never run"),
        ("normalize: dict(norm_obs=open('MARKER', 'w'))", "never run"),
        ("env_kwargs: dict(g=open('MARKER', 'w'))", "never run"),
        ("policy_kwargs: dict(activation_fn=nn.ReLU())", "never run"),
        ("policy_kwargs: dict(**{})", "never run"),
        ("policy_kwargs: dict(net_arch=[8] * 2)", "never run"),
        ("policy_kwargs: dict(net_arch=[8]", "policy_kwargs: .*never closed"),
        ("policy_kwargs: dict(activation_fn=nn.SiLU)", "activation: .*silu"),
        ("policy_kwargs: dict(squash_output=True)", "squash_output is not supported"),
        ("policy_kwargs: dict(net_arch=[8, dict(pi=[4])])", "cannot share layers"),
        ("policy_kwargs: dict(net_arch=[8])\nnet_arch: [4]", "net_arch is given twice"),
        ("normalize: dict(clip_obs=5)", "clip_obs is not supported"),
        ("policy_kwargs: dict(n_lstm_layers=2)", "n_lstm_layers is not supported"),
    ],
)
def test_anything_else_is_refused_and_never_run(read, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        read("CartPole-v1", line)
    assert not (tmp_path / "MARKER").exists()


def test_a_recurrent_section_starts_from_recurrent_ppos_defaults(read):
    text = """
CartPole-v1:
  policy: 'MlpLstmPolicy'
  policy_kwargs: "dict(enable_critic_lstm=False, lstm_hidden_size=8, net_arch=dict(pi=[], vf=[]))"
"""
    config = read("CartPole-v1", text).algorithm()
    assert (config.n_steps, config.batch_size) == (128, 128)
    weights = tc.PPO("CartPole-v1", config).core.policy.weights()
    assert weights["critic_linear.0.weight"].shape == (4, 8)
    assert weights["actor.0.weight"].shape == (8, 2)
