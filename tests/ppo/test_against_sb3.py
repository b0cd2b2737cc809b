"""One whole update, from the same weights, rollout and minibatch order, against SB3's."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

import trustclip as tc
from trustclip.ppo.learner import Losses, Rates
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order, Rollout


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
        yield theirs.log_std, ours.log_std.T if theirs.use_sde else ours.log_std[:, 0]


def their_order(n_steps, n_envs, n_epochs):
    """SB3 permutes with NumPy's global generator, and lays out rows env by env."""
    rows, state = (
        np.arange(n_steps * n_envs).reshape(n_steps, -1).T.ravel(),
        np.random.RandomState(0),
    )
    return np.stack([rows[state.permutation(len(rows))] for _ in range(n_epochs)])


@pytest.mark.parametrize(
    ("env", "use_sde"), [("CartPole-v1", False), ("Pendulum-v1", False), ("Pendulum-v1", True)]
)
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
def test_one_update_gives_the_same_parameters(env, use_sde, settings):
    settings = {"n_steps": 64, "use_sde": use_sde, **settings}
    model = sb3.PPO("MlpPolicy", make_vec_env(env, 4, seed=0), seed=0, **settings)
    model.set_logger(Logger(None, []))
    _, callback = model._setup_learn(256)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, 64)
    rollout = model.rollout_buffer

    config = tc.PPOConfig(n_envs=4, **settings)
    trainer = tc.PPO(env, config).core.trainer
    policy = trainer.policy
    for theirs, ours in paired_parameters(model.policy, policy):
        ours[...] = theirs.detach().numpy()
    before = policy.parameters.copy()
    ours = Rollout(policy, 64, 4)
    ours.inputs[...], ours.actions[...] = rollout.observations, rollout.actions
    ours.log_probs[...], ours.values[...] = rollout.log_probs, rollout.values
    ended = np.concatenate([rollout.episode_starts[1:], [model._last_episode_starts]])
    last_values = model.policy.predict_values(torch.tensor(model._last_obs)).detach().numpy().T
    next_values = np.concatenate([rollout.values[1:], last_values])
    ours.advantages[...], ours.returns[...] = tc.compute_gae(
        rollout.rewards, rollout.values, next_values, ended, np.zeros_like(ended)
    )
    np.testing.assert_allclose(ours.advantages, rollout.advantages, rtol=1e-5, atol=1e-5)

    order = Order.in_batches(their_order(64, 4, config.n_epochs), config.batch_size)
    history = trainer.learner.update(ours, order, Rates.at(config, 1.0), Ranks())
    np.random.seed(0)  # noqa: NPY002
    model.train()
    assert np.abs(policy.parameters - before).max() > 5e-3
    for theirs, ours in paired_parameters(model.policy, policy):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=0, atol=1e-4)
    logged, means = model.logger.name_to_value, Losses(*np.mean(history, axis=0))
    assert means.value_loss == pytest.approx(logged["train/value_loss"], rel=1e-4)
    assert means.entropy == pytest.approx(-logged["train/entropy_loss"], rel=1e-4)
    assert means.policy_loss == pytest.approx(logged["train/policy_gradient_loss"], rel=1e-3)
    assert (len(history) < 40) == ("target_kl" in settings)
