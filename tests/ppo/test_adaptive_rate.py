"""`desired_kl`, against the KL of torch.distributions in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from driving import weights
from recorded import Drift
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from toy_envs import ACTION_SPACES
from twins import torch_twin

import trustclip as tc

RATE = 0.002
ONE_BATCH = tc.PPOConfig(
    n_envs=4, n_steps=16, batch_size=64, n_epochs=2, learning_rate=RATE, net_arch=[9], desired_kl=1
)


def distributions(policy, rows):
    """One for each part of the action. A masked bit is certain, so it is left at a half."""
    actor, inputs = torch_twin(policy.actor), torch.tensor(rows.inputs, dtype=torch.float64)
    outputs, masks = actor(inputs), torch.tensor(rows.masks)
    deviations = torch.tensor(policy.log_std, dtype=torch.float64).exp()
    for (kind, _), place in zip(policy.codec.parts, policy.layout.places, strict=True):
        part = outputs[:, place.outputs]
        if kind == "choice":
            legal = masks[:, place.masks] if policy.masked else torch.tensor(True)
            yield Categorical(logits=part.masked_fill(~legal, -torch.inf))
        elif kind == "bits":
            pairs = masks[:, place.masks].view(len(part), -1, 2)
            yield Bernoulli(logits=part * pairs.all(2) if policy.masked else part)
        elif not policy.config.use_sde:
            yield Normal(part, deviations.T)
        else:
            yield Normal(part, (actor[:-1](inputs) ** 2 @ deviations.T**2 + 1e-6).sqrt())


def rate_after(env, config):
    logged = []
    tc.PPO(env, config).learn(1, logged.append)
    return logged[0].learning_rate


@pytest.mark.parametrize(
    ("actions", "mask_size", "settings"),
    [
        ("discrete", 4, {}),
        ("multi_binary", 0, {}),
        ("box", 0, {}),
        ("box", 0, {"n_steps": 150, "batch_size": 600}),  # two shards
        ("mixed", 13, {}),
        ("mixed", 0, {"use_sde": True}),
    ],
)
def test_the_rate_turns_where_the_exact_kl_crosses_twice_and_half_the_target(
    actions, mask_size, settings
):
    env, config = partial(Drift, ACTION_SPACES[actions], mask_size), ONE_BATCH.replace(**settings)
    before, after = tc.PPO(env, config), tc.PPO(env, config.replace(n_epochs=1)).learn(1)
    rows = after.core.trainer.rollout.rows
    before.core.policy.masked = after.core.policy.masked
    pairs = zip(*(distributions(each.core.policy, rows) for each in (before, after)), strict=True)
    kl = sum(kl_divergence(*pair).sum().item() for pair in pairs) / len(rows.inputs)

    # The first minibatch has not moved, so it raises the rate. The second has the KL above.
    targets = [0.495 * kl, 0.505 * kl, 1.98 * kl, 2.02 * kl]
    found = [rate_after(env, config.replace(desired_kl=target)) for target in targets]
    np.testing.assert_allclose(found, RATE * np.array([1, 1.5, 1.5, 2.25]), rtol=1e-12)


@pytest.mark.parametrize(("desired_kl", "bound"), [(1e-12, 1e-5), (1e3, 1e-2)])
def test_the_rate_stays_within_its_bounds(desired_kl, bound):
    config = ONE_BATCH.replace(desired_kl=desired_kl, n_epochs=30)
    assert rate_after("trustclip/Pendulum-v1", config) == bound


@pytest.mark.parametrize("policy", ["mlp", "lstm"])
def test_the_rate_carries_over_and_resumes_exactly(policy, tmp_path):
    config = ONE_BATCH.replace(desired_kl=1e3, learning_rate=1e-5, policy=policy)
    whole, logged = tc.PPO("trustclip/Pendulum-v1", config), []
    whole.learn(256, logged.append)
    np.testing.assert_allclose([m.learning_rate for m in logged], 1e-5 * 2.25 ** np.arange(1, 5))

    tc.PPO("trustclip/Pendulum-v1", config).learn(128).save(tmp_path / "agent")
    np.testing.assert_equal(weights(tc.PPO.load(tmp_path / "agent").learn(128)), weights(whole))
    tc.PPO.load(tmp_path / "agent", settings={"learning_rate": 1e-4}).learn(1, logged.append)
    tc.PPO.load(tmp_path / "agent", settings={"desired_kl": None}).learn(1, logged.append)
    np.testing.assert_allclose([m.learning_rate for m in logged[-2:]], [2.25e-4, 1e-5])
