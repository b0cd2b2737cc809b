"""`agent.imitate`: what it fits and reports, and the critic's warm-up that follows."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import weights
from experts import Recall, at_random, balance, demonstrate, recall
from gymnasium import spaces
from recorded import Drift
from torch import distributions, nn
from toy_envs import (
    ACTION_SPACES,
    MIXED_ACTIONS,
    NESTED_OBSERVATIONS,
    FindTheSquare,
    Paid,
    Reaching,
    Sampled,
)
from toy_games import Roles, Toy
from twins import as_torchs

import trustclip as tc
from trustclip.imitation import cloning
from trustclip.ppo.learner import Learner

SMALL = tc.PPOConfig(n_envs=2, n_steps=16, batch_size=16, n_epochs=2, net_arch=[9])
MIXED = partial(Drift, MIXED_ACTIONS, 13)
LSTM = {"policy": "lstm", "lstm_hidden_size": 8}


def copied(agent):
    return copy.deepcopy(weights(agent))


def moved(before, agent):
    return {name for name, now in weights(agent).items() if not np.array_equal(now, before[name])}


def test_the_gradient_is_that_of_the_negative_log_likelihood(monkeypatch):
    agent, seen = tc.PPO(MIXED, SMALL.replace(batch_size=256, net_arch=[])), []
    agent.core.policy.weights()["actor.0.weight"] *= 100
    update = Learner.update

    def recorded(learner, rollout, order, *rest):
        before, rows = copied(agent), order.rows[0]
        history = update(learner, rollout, order, *rest)
        columns = [getattr(rollout.rows, name)[rows] for name in ("inputs", "actions", "masks")]
        seen.append((before, columns, copy.deepcopy(agent.core.policy.named(learner.gradients))))
        return history

    monkeypatch.setattr(Learner, "update", recorded)
    agent.imitate(demonstrate(MIXED, at_random()), epochs=1)
    before, (inputs, actions, masks), found = seen[0]
    tensors = {name: torch.tensor(each).double().requires_grad_() for name, each in before.items()}
    outputs = torch.tensor(inputs).double() @ tensors["actor.0.weight"] + tensors["actor.0.bias"]
    move, means, bits, first, second = outputs.split([3, 2, 2, 2, 4], dim=1)
    actions, masks = torch.tensor(actions).double(), torch.tensor(masks).split([3, 4, 2, 4], dim=1)
    normal = distributions.Normal(means, tensors["log_std"].exp().T)
    total = normal.log_prob(actions[:, 1:3]).sum()
    both = torch.stack([torch.zeros_like(bits), bits], dim=2)
    choices = [(move, 0), (both, slice(3, 5)), (first, 5), (second, 6)]
    for (logits, column), mask in zip(choices, masks, strict=True):
        legal = logits.masked_fill(~mask.reshape(logits.shape), -torch.inf)
        total = total + distributions.Categorical(logits=legal).log_prob(actions[:, column]).sum()
    (-total / len(inputs)).backward()
    for name, tensor in tensors.items():
        expected = 0 if name.startswith("critic") else tensor.grad
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("actions", "mask_size", "settings"),
    [
        ("discrete", 4, {"normalize": True, "target_kl": 1e-9}),
        ("box", 0, {"use_sde": True, "desired_kl": 0.01}),
        ("mixed", 13, {"frame_stack": 2, "batch_size": "1/2"}),
    ],
)
def test_both_engines_clone_warm_up_and_go_on_alike(actions, mask_size, settings):
    env, config = partial(Drift, ACTION_SPACES[actions], mask_size), SMALL.replace(**settings)
    episodes = demonstrate(env, at_random())
    compiled, with_torch = tc.PPO(env, config), tc.PPO(env, config, policy=nn.Identity())
    with_torch.core.policy.load_weights(as_torchs(compiled))
    for agent in compiled, with_torch:
        agent.imitate(episodes, epochs=3, warmup_steps=32)
        agent.learn(64)
    for name, tensor in as_torchs(compiled).items():
        np.testing.assert_allclose(weights(with_torch)[name], tensor, atol=1e-5)


def test_a_random_experts_probabilities_and_noise_are_recovered():
    rng, n = np.random.default_rng(0), 3000
    space = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(1), spaces.Box(-9, 9, (2,))])
    choices, bits = rng.choice(3, n, p=[0.1, 0.6, 0.3]), rng.random((n, 1)) < 0.8
    actions = choices, bits, rng.normal([1, -2], [0.5, 1.5], (n, 2))
    for settings in {}, {"use_sde": True}:
        env = partial(Sampled, Paid.observation_space, space)
        agent = tc.PPO(env, SMALL.replace(batch_size=128, **settings))
        result = agent.imitate([{"observations": np.ones((n, 1)), "actions": actions}])
        drawn = agent.predict_batch(np.ones((20_000, 1), np.float32), deterministic=False).actions
        np.testing.assert_allclose(np.bincount(drawn[0]) / 20_000, [0.1, 0.6, 0.3], atol=0.05)
        assert drawn[1].mean() == pytest.approx(0.8, abs=0.05)
        np.testing.assert_allclose(drawn[2].mean(axis=0), [1, -2], atol=0.2)
        np.testing.assert_allclose(drawn[2].std(axis=0), result.deviations, rtol=0.03)
        np.testing.assert_allclose(result.deviations, [0.5, 1.5], rtol=0.15)


@pytest.mark.parametrize("settings", [{"frame_stack": 3}, LSTM | {"chunk_length": 3}], ids=str)
def test_the_reported_errors_are_those_of_a_player_on_the_same_episodes(settings):
    episodes = demonstrate(MIXED, at_random(), 70)  # more than are laid side by side
    agent = tc.PPO(MIXED, SMALL.replace(normalize=True, **settings))
    result, squares, agreed = agent.imitate(episodes, epochs=3, learning_rate=0.01), [], []
    player = agent.player()
    for episode in episodes:
        player.reset()
        for shown, taken, mask in zip(
            *map(episode.get, ("observations", "actions", "action_masks")), strict=True
        ):
            action = player(shown, mask)
            squares += [*np.square(action["rest"][0] - taken["rest"][0])]
            agreed += [action["move"] == taken["move"]]
            agreed.extend(np.hstack(action["rest"][1:]) == np.hstack(taken["rest"][1:]))
    share = result.held_out_steps / result.steps
    assert (result.episodes, result.steps) == (70, len(squares) // 2)
    assert 0.05 < share < 0.15
    found = share * result.error**2 + (1 - share) * result.training_error**2
    assert found == pytest.approx(np.mean(squares), rel=1e-5)
    found = share * result.accuracy + (1 - share) * result.training_accuracy
    assert found == pytest.approx(np.mean(agreed))


def test_held_out_episodes_are_not_trained_on():
    rng = np.random.default_rng(0)
    # Each episode repeats one step, so a split within episodes would score perfectly.
    episodes = [
        {"observations": [rng.normal(size=60)] * 5, "actions": [rng.integers(4)] * 5}
        for _ in range(100)
    ]
    env = partial(Sampled, spaces.Box(-9, 9, (60,)), spaces.Discrete(4))
    result = tc.PPO(env, tc.PPOConfig(net_arch=[])).imitate(episodes)
    assert result.held_out_steps == 50
    assert result.accuracy < 0.7
    assert result.epochs < 300  # it stopped once that share stopped improving


class Remembering(nn.Module):
    memory_size = 8

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(1, 8)

    def forward(self, observations, memory):
        return (self.cell(observations, memory),) * 2


@pytest.mark.parametrize(
    "settings", [{"frame_stack": 3}, LSTM | {"chunk_length": 4}, None], ids=str
)
def test_an_expert_that_remembers_is_cloned(settings):
    torch.manual_seed(0)
    config = SMALL.replace(norm_obs=True, batch_size=64, **settings or {"chunk_length": 4})
    agent = tc.PPO(Recall, config, policy=None if settings else Remembering())
    episodes = [each | {"rewards": None} for each in demonstrate(Recall, recall, 60)]
    assert agent.imitate(episodes, epochs=25, learning_rate=0.02).accuracy == 1
    assert agent.evaluate(20).mean_return == 0


def test_images_are_cloned():
    episodes = demonstrate(FindTheSquare, lambda env, _: env.quadrant, 150)
    agent = tc.PPO(FindTheSquare, tc.PPOConfig(batch_size=32, n_steps=32, n_epochs=1))
    assert agent.imitate(episodes, epochs=6).accuracy > 0.9
    assert agent.evaluate(50).mean_return > 0.9
    before = copied(agent)
    assert moved(before, agent.learn(1)) == {"heads.1.weight", "heads.1.bias"}  # not the shared CNN


def test_nested_observations_may_come_step_by_step_or_as_nested_arrays():
    NESTED_OBSERVATIONS.seed(0)
    steps = [NESTED_OBSERVATIONS.sample() for _ in range(201)]
    actions = [each["cards"][0] - 6 for each in steps[:-1]]
    arrays = gym.vector.utils.create_empty_array(NESTED_OBSERVATIONS, 201)
    arrays = gym.vector.utils.concatenate(NESTED_OBSERVATIONS, steps, arrays)
    env = partial(Sampled, NESTED_OBSERVATIONS, spaces.Discrete(3, start=-1))
    one, other = (tc.PPO(env, SMALL.replace(normalize=True)) for _ in range(2))
    one.imitate([{"observations": steps[:-1], "actions": actions}], epochs=40)
    other.imitate([{"observations": arrays, "actions": np.array(actions)}], epochs=40)
    np.testing.assert_equal(weights(one), weights(other))
    assert one.predict_batch(steps[:-1]).actions.tolist() == actions


def test_a_games_episode_is_one_agents_decisions():
    agent = tc.PPO(Roles, SMALL.replace(agent_index=True, critic_state=True, normalize=True))
    shown, before = [Toy.observations.low * 0] * 10, copied(agent)
    episodes = [
        {"observations": shown, "actions": [action] * 10, "rewards": [1] * 10, "agent": name}
        for name, action in [("A", 1), ("B", 0)]
    ]
    agent.imitate(episodes, epochs=50)
    assert [agent.predict(shown[0], agent=name) for name in "AB"] == [1, 0]
    assert not any("critic" in name for name in moved(before, agent))  # it has no states to read
    agent.learn(1)


def test_the_normalisers_and_the_critic_take_the_datas_values():
    config = SMALL.replace(normalize=True, gamma=0.5)
    ending = {"observations": [[0, 7], [1, 7], [2, 7]], "actions": [0] * 3, "rewards": [4, 0, 2]}
    cut = {"observations": [[5, 7]], "actions": [1], "rewards": [3], "truncations": [True]}
    agent = tc.PPO(Reaching, config)
    agent.imitate([ending, cut] * 20, learning_rate=0.01)
    normalizers = agent.core.policy.normalizers
    np.testing.assert_allclose(normalizers["observations"].mean, [2, 7], rtol=1e-5)
    np.testing.assert_allclose(normalizers["observations"].spread, [np.std([0, 1, 2, 5]), 1], 1e-5)
    spread = np.std([4, 2, 3, 3])  # of the discounted sums so far
    assert normalizers["rewards"].spread == pytest.approx(spread, rel=1e-4)
    values = agent.predict_batch([*ending["observations"], [5, 7]]).values
    np.testing.assert_allclose(values * spread, [4.5, 1, 2, 3 / (1 - 0.5)], atol=0.1)
    agent.learn(1000)  # on observations of up to 167, which must not outweigh the data at once
    assert normalizers["observations"].mean[1] == pytest.approx(7, abs=0.5)


@pytest.mark.parametrize("settings", [{}, {"frame_stack": 2}], ids=str)
def test_a_critic_with_its_own_entries_is_fitted_only_if_the_episodes_hold_them(settings):
    space = spaces.Dict(seen=spaces.Box(-1, 1), secret=spaces.Box(90, 110))
    keys = {"actor_keys": ["seen"], "critic_keys": ["secret"], "on_bad_step": "skip"}
    config = SMALL.replace(norm_obs=True, gamma=0, **keys, **settings)
    env = partial(
        Sampled, space, spaces.Discrete(2), lambda shown, _: (shown["secret"][0] - 100) / 9
    )
    episodes = demonstrate(env, lambda _, shown: int(shown["seen"][0] > 0), 200)
    full, blind = tc.PPO(env, config), tc.PPO(env, config)
    before = copied(blind)
    assert full.imitate(episodes, epochs=30, learning_rate=0.01).accuracy > 0.9
    assert full.core.policy.state_normalizer.mean == pytest.approx(100, abs=2)
    rows = full.learn(1).core.trainer.rollout.rows
    np.testing.assert_allclose(rows.values, rows.rewards, atol=0.15)

    for episode in episodes:
        del episode["observations"][0]["secret"]
    assert blind.imitate(episodes, epochs=30, learning_rate=0.01).accuracy > 0.9
    assert not any("critic" in name for name in moved(before, blind))


# Half of the actions' deviation, which is size / sqrt(3), up to an eighth of their range of 4.
@pytest.mark.parametrize(("size", "noise"), [(1, 0.289), (2, 0.5)])
def test_a_perfect_clone_still_explores(size, noise):
    readings = np.linspace(-1, 1, 500)[:, None] * [1, 0, 0]
    agent = tc.PPO("Pendulum-v1")
    episode = {"observations": readings, "actions": readings[:, :1] * size}
    result = agent.imitate([episode], epochs=60)
    assert result.error < 0.1
    np.testing.assert_allclose(result.deviations, noise, rtol=0.05)


class Pair(nn.Module):
    """Gives its own outputs and values, from a shared layer with running statistics."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
        self.actor, self.critic = nn.Linear(5, 13), nn.Linear(5, 1)

    def forward(self, observations):
        features = self.shared(observations)
        outputs = self.actor(features)
        return outputs - outputs.mean(1, keepdim=True), self.critic(features)


@pytest.mark.parametrize(
    ("settings", "module", "critics"),
    [
        ({"batch_size": 1024, "n_steps": 512, "net_arch": [64, 64]}, None, "critic"),  # in shards
        (LSTM, None, "critic"),
        (LSTM | {"shared_lstm": True, "enable_critic_lstm": False}, None, "critic"),
        ({}, partial(nn.Linear, 3, 5), ("hidden.1", "heads.1")),
        ({"net_arch": (64, 64)}, Pair, "body.critic"),
    ],
)
def test_only_the_critic_moves_until_the_warm_up_ends(settings, module, critics):
    config = tc.PPOConfig.from_stored(SMALL.replace(ent_coef=0.1, **settings).stored())
    agent, rollout = tc.PPO(MIXED, config, policy=module and module()), 2 * config.n_steps
    agent.imitate(demonstrate(MIXED, at_random()), epochs=1, warmup_steps=rollout + 1)
    before = copied(agent)
    assert moved(before, agent.learn(2 * rollout)) == {n for n in before if n.startswith(critics)}
    statistics = {name for name in before if "running_" in name or "num_batches" in name}
    assert moved(before, agent.learn(1)) == before.keys() - statistics


def test_the_rate_does_not_adapt_while_the_actor_is_still():
    agent, seen = tc.PPO(MIXED, SMALL.replace(desired_kl=0.01)), []
    agent.imitate(demonstrate(MIXED, at_random()), epochs=1, warmup_steps=64)
    agent.learn(96, seen.append)
    assert [each.learning_rate == 3e-4 for each in seen] == [True, True, False]


@pytest.mark.parametrize("module", [None, partial(nn.Linear, 4, 5)])
def test_the_warm_up_survives_saving_exactly_also_after_earlier_training(tmp_path, module):
    config = SMALL.replace(normalize=True, frame_stack=1 if module else 2)
    episodes = demonstrate(partial(gym.make, "CartPole-v1", max_episode_steps=20), balance)
    agent = tc.PPO("CartPole-v1", config, policy=module and module()).learn(32)
    agent.imitate(episodes, epochs=2, warmup_steps=64)
    for number in range(3):
        agent.save(tmp_path / str(number))
        agent.learn(32)
    for number in range(3):
        loaded = tc.PPO.load(tmp_path / str(number), policy=module and module())
        np.testing.assert_equal(weights(loaded.learn(96 - 32 * number)), weights(agent))


def test_an_interrupted_cloning_leaves_the_agent_as_it_was(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    agent = tc.PPO(MIXED, SMALL.replace(normalize=True))
    before = copy.deepcopy(agent.core.state())
    monkeypatch.setattr(cloning.Cloning, "_critic_loss", interrupt)
    with pytest.raises(KeyboardInterrupt):
        agent.imitate(demonstrate(MIXED, at_random()), epochs=2)
    np.testing.assert_equal(agent.core.state(), before)
