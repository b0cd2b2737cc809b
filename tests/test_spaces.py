"""Observation and action spaces, their heads, and masks."""

import copy

import gymnasium as gym
import numpy as np
import oracle
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import distributions
from toy_envs import ACTION_SPACES, MIXED_ACTIONS, NESTED_OBSERVATIONS, Masked, Sampled

import trustclip as tc
from trustclip.envs.actions import ActionCodec
from trustclip.envs.observations import ObservationEncoder
from trustclip.policies.heads import head_for

POINT = spaces.Box(-1, 1, (1,))
SHORT = tc.PPOConfig(n_envs=2, n_steps=64, n_epochs=2)
GOALS = {
    "discrete": (-1, 2),
    "multi_discrete": (np.array([[0, 3], [-2, 1]]), np.array([[1, 1], [1, 0]])),
    "multi_binary": ([1, 0, 1], [0, 1, 0]),
    "box": ([[0.5, -0.5], [-0.5, 0.5]], [[-0.5, 0.5], [0.5, -0.5]]),
    "mixed": (
        {"move": -1, "rest": ([0.5, -0.5], [1, 0], np.array([0, 3]))},
        {"move": 1, "rest": ([-0.5, 0.5], [0, 1], np.array([1, 0]))},
    ),
}


def torch_distributions(parts, outputs, log_std):
    columns, deviations = iter(outputs.split([size for _, size in parts], 1)), iter(log_std.exp())
    for kind, size in parts:
        if kind == "choice":
            yield distributions.Categorical(logits=next(columns)[:, None])
        elif kind == "bits":
            yield distributions.Bernoulli(logits=next(columns))
        else:
            yield distributions.Normal(
                next(columns), torch.stack([next(deviations) for _ in range(size)])
            )


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_each_head_gives_the_clipped_loss_of_torch_distributions(name):
    rng, parts = np.random.default_rng(0), ActionCodec(ACTION_SPACES[name]).parts
    head = head_for(parts)
    head.move_to(*np.zeros((2, head.parameters.size)))
    head.parameters[:] = rng.uniform(-1, 1, head.parameters.size)
    outputs = rng.standard_normal((64, head.n_outputs))
    actions = head.sample(outputs, head.noise(rng, (64,)))

    leaves = [torch.tensor(each, requires_grad=True) for each in (outputs, head.parameters)]
    each = list(torch_distributions(parts, *leaves))
    taken = torch.tensor(actions).double().split([d.batch_shape[1] for d in each], 1)
    log_probs = sum(d.log_prob(a).sum(1) for d, a in zip(each, taken, strict=True))
    entropy = sum(d.entropy().sum(1) for d in each).mean()
    old = log_probs.detach() - torch.tensor(np.log(np.resize([0.5, 0.9, 1.1, 2.0], 64)))
    advantages = torch.tensor(rng.standard_normal(64))
    expected = oracle.clipped_terms(log_probs, old, advantages).mean() - 0.1 * entropy
    gradients = torch.autograd.grad(expected, leaves, materialize_grads=True)

    loss = tc.PPOClippedLoss()
    value, stats = head.loss_forward(
        loss, outputs, actions, old.numpy(), advantages.numpy(), 0.2, 0.1
    )
    assert (value, stats.entropy) == pytest.approx((expected.item(), entropy.item()), rel=1e-12)
    assert stats.clip_fraction == 0.5
    assert oracle.relative_error(head.loss_backward(loss), gradients[0]) <= 1e-12
    assert oracle.relative_error(head.gradients, gradients[1]) <= 1e-12


def test_samples_follow_the_distribution():
    head, n = head_for(ActionCodec(MIXED_ACTIONS).parts, log_std_init=-1.0), 40_000
    outputs = np.tile(np.linspace(-1, 1, head.n_outputs, dtype=np.float32), (n, 1))
    actions = head.sample(outputs, head.noise(np.random.default_rng(0), (n,)))
    frequencies = np.bincount(actions[:, 0].astype(int)) / n
    np.testing.assert_allclose(frequencies, torch.tensor(outputs[0, :3]).softmax(0), atol=0.01)
    np.testing.assert_allclose(actions[:, 1:3].mean(0), outputs[0, 3:5], atol=0.01)
    np.testing.assert_allclose(actions[:, 1:3].std(0), np.exp(-1), atol=0.01)
    np.testing.assert_allclose(
        actions[:, 3:5].mean(0), 1 / (1 + np.exp(-outputs[0, 5:7])), atol=0.01
    )


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("name", ACTION_SPACES)
def test_each_action_space_learns_and_stays_in_bounds(name, vector):
    """A lamp says which of two opposite goals pays, so no fixed action can pass."""
    space, goals = (
        ACTION_SPACES[name],
        [spaces.flatten(ACTION_SPACES[name], x) for x in GOALS[name]],
    )

    def score(observation, action):
        return -np.square(spaces.flatten(space, action) - goals[observation["lamps"][0]]).sum()

    make = lambda: Sampled(copy.deepcopy(NESTED_OBSERVATIONS), space, score)  # noqa: E731
    config = tc.PPOConfig(
        n_envs=2, n_steps=64, learning_rate="lin_0.003", normalize=True, log_std_init=-1
    )
    wrapped = gym.vector.VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode="Disabled"))
    agent = tc.PPO(wrapped if vector else make, config).learn(6000)
    for lamp, goal in enumerate(goals):
        action = agent.predict(make().reset(seed=0)[0] | {"lamps": np.array([lamp, 0])})
        assert action in space
        np.testing.assert_allclose(spaces.flatten(space, action), goal, atol=0.3)


def test_a_discrete_start_is_honoured():
    env = Sampled(POINT, spaces.Discrete(3, start=-1))
    tc.PPO(env, tc.PPOConfig(n_steps=64)).learn(64)
    assert set(env.seen) == {-1, 0, 1}


def test_box_actions_are_clipped_for_the_env_and_stored_whole():
    env = Sampled(POINT, spaces.Box(-0.1, 0.1, (1,)))
    stored = tc.PPO(env, tc.PPOConfig(n_steps=64)).learn(64)._trainer.buffer.actions[:, 0]
    assert np.abs(stored).max() > 1
    np.testing.assert_array_equal(env.seen, stored.clip(-0.1, 0.1))


def test_the_encoding_is_gymnasiums_flatten():
    assert ObservationEncoder(gym.make("Blackjack-v1").observation_space).size == 45
    encoder = ObservationEncoder(NESTED_OBSERVATIONS)
    NESTED_OBSERVATIONS.seed(0)
    for observation in (NESTED_OBSERVATIONS.sample() for _ in range(20)):
        expected = spaces.flatten(NESTED_OBSERVATIONS, observation)
        np.testing.assert_array_equal(encoder.encode(observation)[0], expected)


def test_the_order_of_dict_keys_is_saved_with_the_model(tmp_path):
    entries = [("b", POINT), ("a", spaces.Box(5, 6, (1,)))]
    agent = tc.PPO(lambda: Sampled(spaces.Dict(entries), POINT), SHORT).learn(128)
    agent.save(tmp_path / "agent")
    reordered = Sampled(spaces.Dict(entries[::-1]), POINT)
    loaded = tc.PPO.load(tmp_path / "agent", SyncVectorEnv([lambda: reordered]))
    loaded.evaluate(1, seed=7)
    observation = {"a": [5.5], "b": [0.25]}
    assert loaded._model.inputs(observation).tolist() == [[0.25, 5.5]]
    assert reordered.seen[0] == agent.predict(reordered.reset(seed=7)[0])


@pytest.mark.parametrize("by_method", [False, True])
@pytest.mark.parametrize("driver", ["serial", "workers", "NextStep", "SameStep", "wrapped"])
@pytest.mark.parametrize("space", [spaces.Discrete(5, start=2), spaces.MultiDiscrete([4, 3])])
def test_masks_are_found_and_honoured(space, driver, by_method):
    env = make = lambda: Masked(Sampled(POINT, space), by_method)
    if driver == "wrapped":
        env = gym.vector.VectorWrapper(SyncVectorEnv([make] * 2))
    elif driver.endswith("Step"):
        env = AsyncVectorEnv([make] * 2, autoreset_mode=driver)
    agent = tc.PPO(
        env, SHORT.model_copy(update={"async_envs": driver == "workers", "ent_coef": 0.1})
    )
    history = []
    agent.learn(128, history.append)  # the env fails on an illegal action
    assert history[0].entropy == pytest.approx(np.log(2), abs=0.01)
    assert agent.evaluate(6, deterministic=False).episodes == 6
    (agent if env is make else env).close()


def test_taxi_never_takes_an_illegal_action():
    agent, env = tc.PPO("Taxi-v4", SHORT).learn(512), gym.make("Taxi-v4")
    assert set(agent._trainer.buffer.rewards.flat) <= {-1, 20}  # an illegal pick-up costs 10
    assert agent.evaluate(2).mean_return >= -200
    for seed in range(30):
        observation, info = env.reset(seed=seed)
        for deterministic in True, False:
            assert info["action_mask"][
                agent.predict(observation, deterministic, info["action_mask"])
            ]


@pytest.mark.parametrize(("draw", "expected"), [(0.0, [1, 1, 0]), (np.nextafter(1, 0), [3, 1, 0])])
def test_extreme_draws_stay_legal(draw, expected):
    codec = ActionCodec(spaces.Dict(a=spaces.Discrete(5), b=spaces.MultiBinary(2)))
    mask, head = (
        codec.flat_mask({"b": [[0, 1], [1, 0]], "a": np.array([0, 1, 1, 1, 0])}),
        head_for(codec.parts),
    )
    outputs = head.masked(np.array([[50, 0.1, 0.2, 0.3, 50, -50, 50]], np.float32), mask[None])
    assert head.sample(outputs, np.full((1, 3), draw)).tolist() == [expected]


def test_bad_masks_are_named():
    with pytest.raises(ValueError, match="env 0 gave a mask with no legal action at its step 0"):
        tc.PPO(lambda: Masked(Sampled(POINT, spaces.Discrete(1)))).learn(1)
    agent = tc.PPO("CartPole-v1")
    with pytest.raises(ValueError, match="no legal action"):
        agent.predict(np.zeros(4), action_mask=[0, 0])
    with pytest.raises(ValueError, match=r"3 entries, but Discrete\(2\) needs 2"):
        agent.predict(np.zeros(4), action_mask=[1, 1, 1])


@pytest.mark.parametrize(
    ("env", "observation", "message"),
    [
        ("CartPole-v1", np.zeros((2, 4)), r"shape \(2, 4\) is not in Box"),
        ("CartPole-v1", [0, np.nan, 0, 0], "NaN"),
        ("Taxi-v4", 500, r"500 is not in Discrete\(500\)"),
        ("Taxi-v4", -1, "-1 is not in"),
        ("Blackjack-v1", (1, 2), "no entry '2'"),
    ],
)
def test_bad_observations_are_named(env, observation, message):
    with pytest.raises(ValueError, match=message):
        tc.PPO(env).predict(observation)


def test_unsupported_spaces_name_the_cure():
    with pytest.raises(ValueError, match=r"observation space holds Text.*wrap the env"):
        tc.PPO(Sampled(spaces.Dict(name=spaces.Text(5)), POINT))
    with pytest.raises(ValueError, match="use a float Box, and round"):
        tc.PPO(Sampled(POINT, spaces.Box(0, np.inf, (2,), int)))
