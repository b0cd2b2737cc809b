"""rsl_rl's configs, held against what rsl_rl itself builds from them."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from toy_robots import Clocks, for_rsl_rl, their_algorithm

import trustclip as tc
from trustclip.errors import UsageError
from trustclip.runs.records.folder import read_config
from trustclip.settings.yaml_files import read_mapping

FILE = Path(__file__).parents[1] / "fixtures" / "rsl_rl" / "agent.yaml"
BARE = {
    "num_steps_per_env": 24,
    "obs_groups": {},
    "algorithm": {"class_name": "PPO"},
    "actor": {"class_name": "MLPModel", "distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": {"class_name": "MLPModel"},
}


def changed(**changes):
    """The file's config. A name's double underscores lead into its sections."""
    config = read_mapping(FILE)
    for path, value in changes.items():
        *sections, key = path.split("__")
        section = config
        for name in sections:
            section = section[name]
        section[key] = value
    return config


def recurrent():
    lstm = {"class_name": "RNNModel", "rnn_hidden_dim": 8}
    return changed(**{f"{net}__{key}": lstm[key] for net in ("actor", "critic") for key in lstm})


def test_a_file_as_isaac_lab_writes_it():
    assert tc.PPOConfig.from_rsl_rl(FILE, n_epochs=9) == tc.PPOConfig(
        **{"n_steps": 16, "batch_size": "1/2", "n_epochs": 9, "gamma": 0.98, "gae_lambda": 0.9},
        **{"learning_rate": 5e-4, "desired_kl": 0.02, "clip_range": 0.25, "clip_range_vf": 0.25},
        **{"ent_coef": 0.005, "vf_coef": 2, "max_grad_norm": 0.8, "on_bad_step": "skip"},
        **{"net_arch": {"pi": [24, 16], "vf": [32]}, "activation": "leaky_relu", "norm_obs": True},
        **{"actor_keys": ["policy"], "critic_keys": ["policy", "critic"], "ortho_init": False},
        log_std_init=math.log(0.5),
        rescale_actions=False,
    )


@pytest.mark.filterwarnings("ignore:The observation configuration")
@pytest.mark.parametrize("train_cfg", [BARE, changed(), recurrent()], ids=["bare", "file", "lstm"])
def test_rsl_rl_reads_the_same(train_cfg):
    theirs = their_algorithm(for_rsl_rl(Clocks(8)), train_cfg)
    agent = tc.PPO(Clocks(8), tc.PPOConfig.from_rsl_rl(train_cfg))
    ours, seen = agent.config, []
    agent.learn(1, seen.append)
    assert seen[0].minibatches == theirs.num_mini_batches * theirs.num_learning_epochs
    assert agent.steps == theirs.storage.rewards.numel()
    assert (ours.gamma, ours.gae_lambda) == (theirs.gamma, theirs.lam)
    assert (ours.learning_rate, ours.desired_kl) == (theirs.learning_rate, theirs.desired_kl)
    assert (ours.vf_coef, ours.ent_coef) == (theirs.value_loss_coef, theirs.entropy_coef)
    assert ours.clip_range == ours.clip_range_vf == theirs.clip_param
    assert ours.max_grad_norm == theirs.max_grad_norm
    assert bool(ours.norm_obs) == theirs.actor.obs_normalization
    assert list(ours.actor_keys) == list(theirs.actor.obs_groups)
    assert list(ours.critic_keys) == list(theirs.critic.obs_groups)
    assert ours.activation.replace("_", "") == type(theirs.actor.mlp[1]).__name__.lower()
    matrices = [x for x in agent.core.policy.weights().values() if x.ndim == 2 and x.size > 2]
    their_matrices = [x for x in theirs.optimizer.param_groups[0]["params"] if x.ndim == 2]
    assert sum(x.size for x in matrices) == sum(x.numel() for x in their_matrices)


def test_the_loss_and_its_gradient_are_rsl_rls_own():
    """From the same weights and rollout, every weight gets the same gradient."""
    train_cfg = copy.deepcopy(BARE) | {"obs_groups": {"actor": ["policy"], "critic": ["critic"]}}
    train_cfg["algorithm"] |= {"num_learning_epochs": 1, "num_mini_batches": 1}
    train_cfg["algorithm"] |= {"max_grad_norm": 1e9, "schedule": "fixed", "value_loss_coef": 0.3}
    train_cfg["actor"]["hidden_dims"] = train_cfg["critic"]["hidden_dims"] = [8]
    train_cfg["actor"]["distribution_cfg"] |= {"std_type": "log", "init_std": 0.7}
    env = for_rsl_rl(Clocks())
    theirs, agent = (
        their_algorithm(env, train_cfg),
        tc.PPO(Clocks(), tc.PPOConfig.from_rsl_rl(train_cfg)),
    )
    policy, parameters = agent.core.policy, theirs.optimizer.param_groups[0]["params"]
    np.testing.assert_allclose(policy.weights()["log_std"].ravel(), parameters[0].detach(), 1e-6)
    for parameter, name in zip(parameters, names := ordered(policy.weights()), strict=True):
        parameter.data = torch.tensor(policy.weights()[name].T).reshape(parameter.shape)

    taken = iter(torch.tensor(agent.learn(1).core.trainer.rollout.actions))
    theirs.actor.distribution.sample = lambda: next(taken)
    observations = env.get_observations()
    for _ in range(24):
        observations, rewards, dones, extras = env.step(theirs.act(observations))
        extras["time_outs"] = extras["time_outs"] & dones.bool()
        theirs.process_env_step(observations, rewards, dones, extras)
    theirs.compute_returns(observations)
    del theirs.actor.distribution.sample
    theirs.update()
    gradients = policy.named(agent.core.trainer.learner.gradients)
    for parameter, name in zip(parameters, names, strict=True):
        found = gradients[name].T.reshape(parameter.shape)
        np.testing.assert_allclose(found, parameter.grad, rtol=1e-3, atol=1e-5, err_msg=name)


def ordered(weights):
    return ["log_std", *(name for name in weights if name != "log_std")]


def test_the_layout_before_version_4():
    policy = {"actor_hidden_dims": [24, 16], "critic_hidden_dims": [32], "activation": "lrelu"}
    policy |= {"class_name": "ActorCritic", "init_noise_std": 0.5, "noise_std_type": "scalar"}
    old = changed(actor={}, critic={}, policy=policy, empirical_normalization=True)
    old["obs_groups"]["policy"] = old["obs_groups"].pop("actor")
    assert tc.PPOConfig.from_rsl_rl(old) == tc.PPOConfig.from_rsl_rl(FILE)
    assert tc.PPOConfig.from_rsl_rl({"runner": old}) == tc.PPOConfig.from_rsl_rl(FILE)
    policy |= {"class_name": "ActorCriticRecurrent", "rnn_type": "lstm", "rnn_hidden_size": 8}
    assert tc.PPOConfig.from_rsl_rl(old) == tc.PPOConfig.from_rsl_rl(recurrent())


def test_what_may_be_turned_off():
    given = changed(algorithm__schedule="fixed", algorithm__use_clipped_value_loss=False)
    before, config = copy.deepcopy(given), tc.PPOConfig.from_rsl_rl(given)
    assert (config.desired_kl, config.clip_range_vf, given) == (None, None, before)
    assert tc.PPOConfig.from_rsl_rl(changed(algorithm__desired_kl=None)).desired_kl is None


def test_everything_that_cannot_be_honoured_is_named_at_once():
    given = changed(
        algorithm__rnd_cfg={"weight": 1},
        algorithm__optimizer="sgd",
        algorithm__lamda=0.9,
        actor__distribution_cfg__learn_std=False,
        critic__class_name="CNNModel",
        critic__obs_normalization=False,
        class_name="DistillationRunner",
    )
    with pytest.raises(UsageError, match="cannot honour") as caught:
        tc.PPOConfig.from_rsl_rl(given)
    words = "rnd_cfg", "sgd", "lamda", "learn_std", "CNNModel", "obs_normalization", "Distillation"
    assert [word for word in words if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm__lam": 2}, "algorithm.lam: .* not 2"),
        ({"algorithm__num_mini_batches": 0}, "algorithm.num_mini_batches: .* not 0"),
        ({"algorithm__schedule": "linear"}, "algorithm.schedule = 'linear'"),
        ({"algorithm": [1]}, "algorithm must hold names and values"),
        ({"actor__activation": "mish"}, "actor.activation: .*'mish'"),
        ({"actor__hidden_dims": [-1]}, "actor.hidden_dims: "),
        ({"actor__class_name": "RNNModel", "actor__rnn_type": "gru"}, "actor.rnn_type = 'gru'"),
        ({"resume": True}, "rsl_rl's checkpoints cannot be read"),
        ({"num_steps_per_env": {}}, "num_steps_per_env is missing"),
    ],
)
def test_a_bad_value_is_named_by_rsl_rls_key(changes, message):
    with pytest.raises(UsageError, match=message):
        tc.PPOConfig.from_rsl_rl(changed(**changes))


def test_other_keys_at_the_top_are_warned_of():
    with pytest.warns(UserWarning, match="left out .*: obs_group = 1"):
        tc.PPOConfig.from_rsl_rl(changed(obs_group=1))


def test_a_tag_runs_nothing(tmp_path):
    (path := tmp_path / "agent.yaml").write_text(
        FILE.read_text() + f"hook: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]\n"
    )
    with pytest.raises(UsageError, match=r"line 63: .*python/object/apply"):
        tc.PPOConfig.from_rsl_rl(path)
    assert not (tmp_path / "made").exists()


def test_a_run_takes_the_file_and_its_seed(tmp_path):
    assert tc.train(Clocks(), FILE, steps=1, out=tmp_path).agent.steps == 64
    config = read_config(tmp_path, allow_import=False)
    assert (config.seed, config.n_envs, config.n_steps, config.gamma) == (7, 4, 16, 0.98)


def test_a_run_is_as_long_as_max_iterations_says(tmp_path):
    (path := tmp_path / "agent.yaml").write_text(yaml.dump(changed(max_iterations=3)))
    tc.train(env := Clocks(), path, out=tmp_path / "ready", eval_episodes=0)
    assert len(env.actions) == 3 * 16
    with pytest.raises(UsageError, match="give n_envs, or steps"):
        tc.train(Clocks, path, out=tmp_path / "made")
    assert tc.train(Clocks, path, n_envs=4, out=tmp_path / "made").agent.steps == 3 * 16 * 4


@pytest.mark.parametrize(
    ("name", "groups", "critic"),
    [
        ("policy", ["policy", "scan"], ("policy", "scan")),
        ("policy", ["policy", "scan", "critic"], ("critic",)),
        ("actor", ["policy", "scan"], ("policy",)),  # version 4 changed the rule with the name
    ],
)
def test_obs_groups_that_name_only_the_actors(name, groups, critic):
    class Grouped(Clocks):
        def get_observations(self):
            return dict.fromkeys(groups, super().get_observations()["policy"])

    config = tc.PPOConfig.from_rsl_rl(BARE | {"obs_groups": {name: ["policy", "scan"]}})
    config = tc.PPO(Grouped(), config).config
    assert (config.actor_keys, config.critic_keys) == (("policy", "scan"), critic)
