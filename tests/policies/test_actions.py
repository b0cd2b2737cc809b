"""Each kind of action: its gradients against float64 torch.distributions, and its samples."""

from functools import partial

import numpy as np
import oracle
import pytest
import torch
from gymnasium import spaces
from recorded import CASES, Drift
from torch import distributions
from toy_envs import ACTION_SPACES, MIXED_ACTIONS, Sampled
from twins import randomised, torch_twin

import trustclip as tc
from trustclip.ppo.compiled import shards
from trustclip.ppo.learner import Losses, Rates
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order

POINT = spaces.Box(-1, 1, (1,))


def torch_distributions(parts, outputs, deviations, masks):
    columns, n_reals, n_masks = outputs.split([size for _, size in parts], 1), 0, 0
    for (kind, size), own in zip(parts, columns, strict=True):
        if kind == "reals":
            yield distributions.Normal(own, deviations[..., n_reals : (n_reals := n_reals + size)])
            continue
        # A bit is a choice between the logits 0 and its own.
        logits = own[:, None] if kind == "choice" else torch.stack([0 * own, own], 2)
        if masks.shape[1]:
            legal = masks[:, n_masks : (n_masks := n_masks + logits[0].numel())]
            logits = logits.masked_fill(~legal.reshape(logits.shape), -torch.inf)
        yield distributions.Categorical(logits=logits)


WIDE_AND_DUAL = {"clip_range_high": 0.28, "dual_clip": 3.0}
GRADIENT_CASES = {
    **CASES,
    "wide choice": (spaces.MultiDiscrete([70, 3]), 73, {"activation": "elu"}),
    "wide and dual clip, fused": (spaces.Discrete(5), 0, WIDE_AND_DUAL),
    "wide and dual clip": (MIXED_ACTIONS, 13, WIDE_AND_DUAL),
    "gSDE": (ACTION_SPACES["box"], 0, {"use_sde": True, "activation": "gelu"}),
    "mixed, gSDE": (MIXED_ACTIONS, 13, {"use_sde": True, "activation": "leaky_relu"}),
}


@pytest.mark.parametrize("n_shards", [1, 7])
@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_a_minibatchs_gradient_is_that_of_float64_autograd(case, n_shards, monkeypatch):
    monkeypatch.setattr(shards, "count_shards", lambda *_: n_shards)
    space, mask_size, settings = GRADIENT_CASES[case]
    config = tc.PPOConfig(n_envs=3, n_steps=40, batch_size=120, net_arch=[21, 19], **settings)
    config = config.replace(learning_rate=0, normalize_advantage=False, clip_range_vf=0.3)
    agent, rng = tc.PPO(partial(Drift, space, mask_size), config), np.random.default_rng(0)
    policy = agent.core.policy
    randomised(policy.actor), randomised(policy.critic, seed=1)
    policy.log_std[...] = rng.uniform(-1, 0, policy.log_std.shape)
    rollout = agent.learn(1).core.trainer.rollout
    rows, played = rollout.rows, rollout.rows.log_probs.copy()
    rows.log_probs[...] -= np.log(np.resize([0.5, 0.9, 1.1, 1.25, 2.0, 4.0], 120))
    rows.advantages[::5] *= -1
    rows.values[...] += np.resize([-1, 0.1, 1], 120)
    order = Order.in_batches(rng.permutation(120)[None], 120)
    (found,) = agent.core.trainer.learner.update(rollout, order, Rates(0.0, 0.2, 0.1), Ranks())

    actor, critic = torch_twin(policy.actor), torch_twin(policy.critic)
    inputs, actions, old, advantages, old_values, returns = (
        torch.tensor(getattr(rows, name)).double()
        for name in ("inputs", "actions", "log_probs", "advantages", "values", "returns")
    )
    log_std = torch.tensor(policy.log_std).double().requires_grad_()
    features, deviations = actor[:-1](inputs), log_std[:, 0].exp()
    if config.use_sde:
        deviations = (features.detach() ** 2 @ log_std.exp().T ** 2 + 1e-6).sqrt()
    masks = torch.tensor(rows.masks)
    each = list(torch_distributions(policy.codec.parts, actor[-1](features), deviations, masks))
    taken = actions.split([d.batch_shape[1] for d in each], 1)
    log_probs = sum(d.log_prob(a).sum(1) for d, a in zip(each, taken, strict=True))
    entropy = sum(d.entropy().sum(1) for d in each).mean()
    ratios, high = (log_probs - old).exp(), 1 + (config.clip_range_high or 0.2)
    gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, high) * advantages)
    if config.dual_clip:
        assert ((ratios > 3) & (advantages < 0)).any()
        assert (((ratios - 1.25).abs() < 0.01) & (advantages > 0)).any()
        gains = gains.where(advantages >= 0, gains.maximum(3 * advantages))
    surrogate = -gains.mean()
    values = old_values + (critic(inputs)[:, 0] - old_values).clamp(-0.3, 0.3)
    value_loss = (values - returns).square().mean()
    (surrogate - 0.1 * entropy + 0.5 * value_loss).backward()

    assert oracle.relative_error(played, log_probs) <= 1e-5
    assert found[:3] == pytest.approx([surrogate.item(), value_loss.item(), entropy.item()], 1e-5)
    assert Losses(*found).clip_fraction == pytest.approx(3 / 6 if config.dual_clip else 4 / 6)
    gradients = agent.core.trainer.learner.gradients
    for ours, twin in (policy.actor, actor), (policy.critic, critic):
        expected = torch.cat([each.grad.t().flatten() for each in twin.parameters()])
        assert oracle.relative_error(policy.part_of(gradients, ours), expected) <= 1e-5
    if log_std.numel():
        grad_log_std = policy.named(gradients)["log_std"]
        assert oracle.relative_error(grad_log_std, log_std.grad) <= 1e-5


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_every_ratio_starts_at_exactly_1(case):
    space, mask_size, settings = GRADIENT_CASES[case]
    config, history = tc.PPOConfig(n_envs=7, n_steps=9, batch_size=10, **settings), []
    agent = tc.PPO(partial(Drift, space, mask_size), config.replace(learning_rate=0))
    randomised(agent.core.policy.actor)
    agent.learn(1, history.append)
    assert history[0].approx_kl == 0


def with_outputs(space, outputs, **settings):
    agent = tc.PPO(Sampled(POINT, space), tc.PPOConfig(**settings))
    weight, bias = agent.core.policy.actor.layers()[-1]
    weight[...], bias[...] = 0, outputs
    return agent


def test_samples_follow_the_distribution():
    outputs = np.linspace(-1, 1, 13, dtype=np.float32)
    player = with_outputs(MIXED_ACTIONS, outputs, log_std_init=-1).player(False, n_envs=40_000)
    player(np.zeros((40_000, 1), np.float32))
    actions = player._player.actions
    frequencies = np.bincount(actions[:, 0].astype(int)) / len(actions)
    np.testing.assert_allclose(frequencies, torch.tensor(outputs[:3]).softmax(0), atol=0.01)
    np.testing.assert_allclose(actions[:, 1:3].mean(0), outputs[3:5], atol=0.01)
    np.testing.assert_allclose(actions[:, 1:3].std(0), np.exp(-1), atol=0.01)
    np.testing.assert_allclose(actions[:, 3:5].mean(0), 1 / (1 + np.exp(-outputs[5:7])), atol=0.01)


@pytest.mark.parametrize(("draw", "expected"), [(0.0, [1, 1, 0]), (np.nextafter(1, 0), [3, 1, 0])])
def test_extreme_draws_stay_legal(draw, expected):
    space = spaces.Dict(a=spaces.Discrete(5), b=spaces.MultiBinary(2))
    player = with_outputs(space, [50, 0.1, 0.2, 0.3, 50, -50, 50]).player(deterministic=False)
    player._player.draw_noise = lambda: player._player.distribution.arrays.noise.fill(draw)
    action = player([0.0], {"b": [[0, 1], [1, 0]], "a": np.array([0, 1, 1, 1, 0])})
    assert [action["a"], *action["b"]] == expected


def test_gsde_samples_have_the_variance_that_it_scores_them_by():
    agent = with_outputs(spaces.Box(-np.inf, np.inf, (2,)), [1, -1], use_sde=True, net_arch=[11])
    agent.core.policy.log_std[...] = np.linspace(-2, 1, 22).reshape(2, 11)
    features = np.tanh(0.7 * agent.core.policy.actor.layers()[0][0][0])
    expected = np.sqrt(np.exp(2 * agent.core.policy.log_std) @ features**2)
    actions = agent.predict_batch(np.full((40_000, 1), 0.7), deterministic=False).actions
    np.testing.assert_allclose(actions.mean(0), [1, -1], atol=0.04)
    np.testing.assert_allclose(actions.std(0), expected, rtol=0.02)


@pytest.mark.parametrize(("frequency", "changes"), [(-1, []), (4, [4, 8])])
def test_gsde_keeps_each_envs_noise_for_its_period(frequency, changes):
    env = partial(Sampled, spaces.Box(1, 1, (1,)), POINT)
    config = tc.PPOConfig(n_envs=2, n_steps=10, use_sde=True, sde_sample_freq=frequency)
    agent = tc.PPO(env, config.replace(learning_rate=0))
    first, second = (agent.learn(1).core.trainer.rollout.actions[..., 0].copy() for _ in range(2))
    assert (np.flatnonzero(np.diff(first[:, 0])) + 1).tolist() == changes
    assert len({*first[-1], *second[0]}) == 4


def test_gsde_is_finite_where_all_features_are_0_and_needs_real_actions():
    env, history = Sampled(spaces.Box(0, 0, (2,)), POINT, lambda _, action: action[0]), []
    agent = tc.PPO(env, tc.PPOConfig(n_steps=16, use_sde=True, activation="relu"))
    agent.learn(16, history.append)
    assert history[0].entropy == pytest.approx(0.5 * np.log(2 * np.pi * np.e * 1e-6))
    assert np.isfinite(agent.core.trainer.learner.gradients).all()
    with pytest.raises(ValueError, match="use_sde needs continuous actions"):
        tc.PPO("CartPole-v1", tc.PPOConfig(use_sde=True))
