"""One whole update, from the same weights, rollout and minibatch order, against SB3's."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

import trustclip as tc
from trustclip.ppo import loop
from trustclip.ppo.ranks import Ranks


def paired_parameters(theirs, ours):
    """(their tensor, our view of the same parameter)."""
    networks = [
        ([*theirs.mlp_extractor.policy_net[::2], theirs.action_net], ours.actor),
        ([*theirs.mlp_extractor.value_net[::2], theirs.value_net], ours.critic),
    ]
    for layers, network in networks:
        for layer, (weight, bias) in zip(layers, network.layers(), strict=True):
            yield from [(layer.weight, weight.T), (layer.bias, bias)]
    if hasattr(theirs, "log_std"):
        yield theirs.log_std, ours.head.parameters


class TheirOrder:
    """SB3 permutes with NumPy's global generator, and lays out rows env by env."""

    def __init__(self, n_steps, n_envs):
        self.rows = np.arange(n_steps * n_envs).reshape(n_steps, n_envs).T.ravel()
        self.permutation = lambda n, state=np.random.RandomState(0): self.rows[state.permutation(n)]  # noqa: B008


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"learning_rate": 1e-3, "batch_size": 256, "n_epochs": 40},
        {
            "learning_rate": 3e-3,
            "ent_coef": 0.05,
            "clip_range": 0.1,
            "clip_range_vf": 0.3,
            "batch_size": 51,
        },
        {"learning_rate": 3e-3, "target_kl": 0.002, "normalize_advantage": False, "vf_coef": 0.01},
    ],
)
def test_one_update_gives_the_same_parameters(env, settings):
    settings = {"n_steps": 64, **settings}
    model = sb3.PPO("MlpPolicy", make_vec_env(env, 4, seed=0), seed=0, **settings)
    model.set_logger(Logger(None, []))
    _, callback = model._setup_learn(256)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, 64)
    rollout = model.rollout_buffer

    config = tc.PPOConfig(n_envs=4, **settings)
    policy = tc.PPO(env, config)._model.policy
    for theirs, ours in paired_parameters(model.policy, policy):
        ours[...] = theirs.detach().numpy()
    before = policy.parameters.copy()
    buffer = tc.RolloutBuffer(64, 4, rollout.obs_shape, (1,), action_dtype=policy.head.action_dtype)
    ended = np.concatenate([rollout.episode_starts[1:], [model._last_episode_starts]])
    for step in range(64):
        actions = rollout.actions[step].astype(policy.head.action_dtype)
        buffer.add(rollout.observations[step], actions, rollout.rewards[step], ended[step], False)
    last_values = model.policy.predict_values(torch.tensor(model._last_obs)).detach().numpy().T
    buffer.finish(
        rollout.log_probs, rollout.values, np.concatenate([rollout.values[1:], last_values])
    )
    np.testing.assert_allclose(
        buffer.rows.advantages, rollout.advantages.ravel(), rtol=1e-5, atol=1e-5
    )

    history = loop.update(
        policy, buffer, config, loop.Rates.at(config, 1.0), TheirOrder(64, 4), Ranks()
    )
    np.random.seed(0)  # noqa: NPY002
    model.train()
    assert np.abs(policy.parameters - before).max() > 5e-3
    for theirs, ours in paired_parameters(model.policy, policy):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=0, atol=1e-4)
    logged, means = model.logger.name_to_value, loop.Losses(*np.mean(history, axis=0))
    assert means.value_loss == pytest.approx(logged["train/value_loss"], rel=1e-4)
    assert means.entropy == pytest.approx(-logged["train/entropy_loss"], rel=1e-4)
    assert means.policy_loss == pytest.approx(logged["train/policy_gradient_loss"], rel=1e-3)
    assert (len(history) < 40) == ("target_kl" in settings)
