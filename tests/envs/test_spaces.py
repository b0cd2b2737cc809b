"""Observation and action spaces, and masks."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from toy_envs import ACTION_SPACES, NESTED_OBSERVATIONS, Masked, Sampled

import trustclip as tc
from trustclip.envs.spaces.observations import ObservationEncoder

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
    config = tc.PPOConfig(n_steps=64, rescale_actions=False)
    stored = tc.PPO(env, config).learn(64).core.trainer.rollout.actions[:, 0]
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
    assert loaded.core.policy.encoded(observation).tolist() == [[0.25, 5.5]]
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
    assert set(agent.core.trainer.rollout.rewards.flat) <= {-1, 20}  # an illegal pick-up costs 10
    assert agent.evaluate(2).mean_return >= -200
    for seed in range(30):
        observation, info = env.reset(seed=seed)
        for deterministic in True, False:
            assert info["action_mask"][
                agent.predict(observation, deterministic, info["action_mask"])
            ]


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
