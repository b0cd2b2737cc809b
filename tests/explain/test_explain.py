"""Relevance: against Zennit, conserved, and faithful to what the agent does."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from oracle import relative_error
from PIL import Image
from toy_envs import (
    ACTION_SPACES,
    MIXED_ACTIONS,
    NESTED_OBSERVATIONS,
    FindTheSquare,
    Sampled,
    WithNoise,
)
from twins import TwoNetworks, randomised, torch_twin

import trustclip as tc
from trustclip import nn
from trustclip.cli import main
from trustclip.explain.survey import as_planes
from trustclip.report import write_saliency
from trustclip.report.relevance import relevance_over_time

RULES = [nn.Epsilon(), nn.Epsilon(0.1), nn.Gamma(0.25), nn.AlphaBeta(2, 1), nn.AlphaBeta(1, 0)]


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rules_match_zennit(zennit_rules, rule, activation):
    fused = randomised(nn.MLP([6, 20, 20, 3], activation, dtype=np.float64))
    between = nn.Tanh if activation == "tanh" else nn.ReLU
    linears = [nn.Linear(*shape, dtype=np.float64) for shape in [(6, 20), (20, 20), (20, 3)]]
    layered = nn.Sequential(linears[0], between(), linears[1], between(), linears[2])
    layered.parameters[:] = fused.parameters
    x, twin = np.random.default_rng(0).standard_normal((9, 6)), torch_twin(fused)
    theirs = getattr(zennit_rules, type(rule).__name__)
    hooks = [theirs(**vars(rule)) if index % 2 == 0 else zennit_rules.Pass() for index in range(5)]
    for hook, layer in zip(hooks, twin, strict=True):
        hook.register(layer)
    output = twin(leaf := torch.tensor(x, requires_grad=True))
    (expected,) = torch.autograd.grad(output, leaf, output.detach())
    for module in fused, layered:
        assert relative_error(module.propagate_relevance(module.forward(x), rule), expected) <= 1e-5


@pytest.mark.parametrize("target", ["action", "value"])
@pytest.mark.parametrize("rule", [nn.Epsilon(1e-12), nn.Gamma(), nn.AlphaBeta()], ids=str)
def test_relevance_is_conserved_and_only_biases_absorb(rule, target):
    # With 30 inputs every unit has contributions of both signs, which alpha-beta needs.
    agent = tc.PPO(Sampled(Box(-1, 1, (30,)), ACTION_SPACES["discrete"]))
    policy, observation = agent.core.policy, np.linspace(-1, 1, 30)
    policy.actor.layers()[-1][0][...] *= 100
    found = agent.explain(observation, target, rule=rule)
    assert found.relevance.sum() == pytest.approx(found.output, rel=1e-4)
    randomised(policy.actor), randomised(policy.critic)
    found = agent.explain(observation, target, rule=rule)
    assert abs(found.absorbed) > 1e-3 * abs(found.output)


def test_what_is_absorbed_is_each_bias_times_its_gradient():
    """Through ReLUs, the epsilon rule gives gradient times input, and so it does for biases."""
    agent = tc.PPO("CartPole-v1", tc.PPOConfig(activation="relu"))
    twin, observation = torch_twin(randomised(agent.core.policy.critic)), [0.5, -1.0, 0.2, 0.7]
    twin(torch.tensor(observation).double()).backward()
    expected = sum((layer.bias * layer.bias.grad).sum().item() for layer in twin[::2])
    found = agent.explain(observation, "value", rule=nn.Epsilon(1e-12))
    assert found.absorbed == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_margin_is_over_legal_actions_and_ignores_a_shared_shift(rule):
    agent, mask = tc.PPO("Taxi-v4"), np.array([1, 0, 1, 1, 0, 0])
    actor = randomised(agent.core.policy.actor)
    logits = torch_twin(actor)(torch.eye(500, dtype=torch.float64)[7]).detach().numpy()
    legal = np.sort(logits[mask == 1])
    before = agent.explain(7, action_mask=mask, rule=rule)
    assert before.output == pytest.approx(legal[2] - legal[:2].mean())
    assert before.action == agent.predict(7, action_mask=mask)
    weight, bias = actor.layers()[-1]
    weight += np.linspace(-1, 1, 64)[:, None]
    bias += 3
    assert (
        relative_error(agent.explain(7, action_mask=mask, rule=rule).relevance, before.relevance)
        < 1e-4
    )
    assert agent.explain(7, action_mask=[0, 1, 0, 0, 0, 0], rule=rule).relevance.tolist() == [0]


def test_names_and_parts():
    agent, observation = (
        tc.PPO(Sampled(NESTED_OBSERVATIONS, MIXED_ACTIONS)),
        NESTED_OBSERVATIONS.sample(),
    )
    mean = agent.explain(observation, part=1)
    assert mean.output == pytest.approx(agent.predict(observation)["rest"][0][0])
    assert mean.target == "the action's mean (entry 1)"
    assert {"cards.0", "cards.1[1]", "lamps[0]", "position[1, 0]"} < set(mean.feature_names)
    assert len(mean.relevance) == len(mean.feature_names) == 9
    assert agent.explain(observation, part=3).output >= 0
    assert agent.explain(observation, feature_names=list("abcdefghi")).feature_names[0] == "a"
    with pytest.raises(ValueError, match="9 different names"):
        agent.explain(observation, feature_names=["a"])
    with pytest.raises(ValueError, match="part must be from 0 to 6"):
        agent.explain(observation, part=7)


@pytest.fixture(scope="module")
def noisy_agent():
    names = (*tc.PPOConfig.preset("CartPole-v1").feature_names, "noise")
    return tc.PPO(WithNoise, tc.PPOConfig.preset("CartPole-v1", feature_names=names)).learn(100_000)


@pytest.fixture(scope="module")
def observations(noisy_agent):
    return noisy_agent.core.trainer.rollout.rows.inputs


def test_a_noise_feature_ranks_last_and_is_worth_nothing(noisy_agent):
    ranking = noisy_agent.rank_features(episodes=2, measured_episodes=2)
    assert list(ranking.shares)[-1] == "noise"
    assert ranking.lost_return["noise"] == (0, 0)
    assert ranking.lost_return["pole angle"].mean > 100


@pytest.mark.parametrize(
    "settings", [{"normalize": True}, {"frame_stack": 3}, {"policy": "lstm", "lstm_hidden_size": 8}]
)
def test_the_lost_return_is_that_of_an_env_that_shows_the_mean(settings):
    def make():
        return gym.make("Pendulum-v1", max_episode_steps=20)

    agent = tc.PPO(make, tc.PPOConfig(n_steps=64, feature_names=list("abc"), **settings)).learn(64)
    randomised(agent.core.policy.actor)
    env, player, seen, actions = make(), agent.player(), [], []
    observation, _ = env.reset(seed=0)
    for _ in range(20):
        seen.append(observation)
        actions.append(player(observation))
        observation = env.step(actions[-1])[0]

    ranking = agent.rank_features(episodes=1, measured_episodes=3)
    for name, held in zip("abc", np.eye(3, dtype=bool), strict=True):

        def showing_the_mean(held=held):
            return TransformObservation(make(), lambda x: np.where(held, np.mean(seen, 0), x), None)

        lost = agent.evaluate(3).returns - agent.evaluate(3, env=showing_the_mean).returns
        assert np.abs(lost).max() > 0.01
        expected = lost.mean(), lost.std(ddof=1) / 3**0.5
        assert ranking.lost_return[name] == pytest.approx(expected, abs=1e-3)
    (line,) = relevance_over_time(ranking).axes[1].lines
    np.testing.assert_array_equal(line.get_data(), [range(20), np.ravel(actions)])


def test_an_image_is_one_feature_and_its_saliency_lies_on_what_matters(tmp_path):
    config = tc.PPOConfig(policy="mlp", n_envs=8, n_steps=64, learning_rate=1e-3, normalize=True)
    agent = tc.PPO(FindTheSquare, config).learn(4096)
    ranking = agent.rank_features(episodes=8)
    assert list(ranking.shares) == ["image"]
    assert ranking.lost_return["image"].mean == pytest.approx(0.75, abs=0.15)  # down to guessing
    assert len(ranking.moments) == 4
    for moment in ranking.moments:
        square = FindTheSquare().reset(seed=moment.episode)[0].min(axis=2) == 255
        assert square.flat[moment.saliency.argmax()]
        assert square.flat[moment.frame.sum(axis=2).argmax()]
    assert Image.open(write_saliency(ranking, tmp_path / "saliency.png")).size == (1080, 552)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((5, 6), None), ((5, 6, 3), (0, 1, 2)), ((3, 5, 6), (1, 2, 0)), ((2, 5, 6, 3), (0, 1, 2, 3))],
)
def test_an_images_axes_are_told_apart(shape, axes):
    image = np.arange(np.prod(shape)).reshape(shape)
    planes = as_planes(image.ravel(), shape)
    assert planes.shape[1:3] == (5, 6)
    np.testing.assert_array_equal(planes.squeeze(), image.transpose(axes or (0, 1)))


def test_random_weights_change_the_explanation(noisy_agent, observations):
    scrambled = tc.PPO(WithNoise)
    randomised(scrambled.core.policy.actor)
    both = [
        np.ravel([agent.explain(each).relevance for each in observations])
        for agent in (noisy_agent, scrambled)
    ]
    assert np.corrcoef(both)[0, 1] < 0.8


def test_removing_the_top_feature_changes_more_decisions_than_a_random_one(
    noisy_agent, observations
):
    changed = np.zeros(2)
    for observation in observations:
        found = noisy_agent.explain(observation)
        flips = [noisy_agent.predict(observation * keep) != found.action for keep in 1 - np.eye(5)]
        changed += flips[found.relevance.argmax()], np.mean(flips)
    assert changed[0] > 2 * changed[1]


def test_torch_policies_get_integrated_gradients(on_torch):
    module = TwoNetworks(tc.PPO("CartPole-v1").core.policy)
    found = tc.PPO("CartPole-v1", policy=module).explain([0.1, -0.5, 0.0, 0.3], "value")
    assert found.method == "integrated gradients (Captum)"
    assert found.relevance.sum() == pytest.approx(found.output, rel=1e-4)  # no biases: f(0) = 0
    assert found.relevance[2] == 0
    image = FindTheSquare().reset(seed=0)[0]
    found = on_torch(tc.PPO, FindTheSquare).explain(image, "value")
    assert found.relevance.shape == (image.size,)
    assert found.relevance.sum() == pytest.approx(found.output, rel=1e-3)


def test_the_command_ranks_named_features(tmp_path, capsys):
    main.run(["train", "CartPole-v1", "--steps", "5000", "--out", str(tmp_path)])
    main.run(["explain", str(tmp_path), "--rule", "gamma"])
    assert "pole angle" in capsys.readouterr().out
    main.run(["explain", str(tmp_path), "--json", "--episodes", "1"])
    ranking = json.loads(capsys.readouterr().out)
    shares = list(ranking["shares"].values())
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) + ranking["bias_share"] == pytest.approx(1)
    assert ranking["lost_return"]["pole angular velocity"]["mean"] > 0
