"""Compiled envs, step for step against Gymnasium's, and as standard vector envs."""

import dataclasses
import sys

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from numba.core import event
from processes import python

import trustclip as tc
from trustclip.envs import CompiledEnv
from trustclip.envs.compiled.classic_control import ENVS


def energetic_action(name, observation, rng):
    """Mostly pushes along the motion, so that goals, walls and speed limits are all reached."""
    forward = observation[-1] > 0 if rng.random() < 0.85 else rng.random() < 0.5
    if name == "Pendulum-v1":
        return np.float32([rng.uniform(1, 3) * (1 if forward else -1)])
    return int(forward) * (1 if name == "CartPole-v1" else 2)


@pytest.mark.parametrize("name", ENVS)
def test_each_step_equals_gymnasiums(name):
    ours, theirs = gym.make_vec(f"trustclip/{name}", 1, autoreset_mode="Disabled"), gym.make(name)
    assert ours.single_observation_space == theirs.observation_space
    assert ours.single_action_space == theirs.action_space
    rng, endings = np.random.default_rng(0), set()
    for episode in range(8):
        (observation,), _ = ours.reset(seed=episode)
        theirs.reset()
        ended = (False, False)
        while not any(ended):
            theirs.unwrapped.state = ours.states[0].copy()  # or chaos would amplify the rounding
            action = (
                energetic_action(name, observation, rng)
                if episode
                else theirs.action_space.sample() * 0
            )
            (observation,), (reward,), *flags, _ = ours.step(np.array([action]))
            expected, expected_reward, *ended, _ = theirs.step(action)
            np.testing.assert_allclose(observation, expected, rtol=1e-6, atol=1e-7)
            assert reward == pytest.approx(expected_reward, rel=1e-7)
            assert [flag[0] for flag in flags] == ended
        endings.add(tuple(ended))
    assert (False, True) in endings or name == "CartPole-v1"
    assert (True, False) in endings or name == "Pendulum-v1"


@pytest.mark.parametrize("name", ENVS)
def test_first_states_are_spread_like_gymnasiums(name):
    ours, theirs = gym.make_vec(f"trustclip/{name}", 4000).reset(seed=0)[0], gym.make(name)
    expected = np.array([theirs.reset(seed=seed)[0] for seed in range(4000)])
    deciles = [np.quantile(each, np.linspace(0, 1, 11), axis=0) for each in (ours, expected)]
    assert (np.abs(deciles[0] - deciles[1]) <= 0.06 * np.ptp(expected, axis=0)).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ENVS)
def test_single_envs_pass_gymnasiums_checker(name):
    env = gym.make(f"trustclip/{name}", render_mode="rgb_array")
    check_env(env.unwrapped, skip_render_check=True)
    env.reset()
    assert env.render().shape[2] == 3


@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_seeding_and_time_limits_equal_sync_vector_envs(mode):
    ours = gym.make_vec("trustclip/CartPole-v1", 3, max_episode_steps=15, autoreset_mode=mode)
    theirs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("trustclip/CartPole-v1", max_episode_steps=15)] * 3, autoreset_mode=mode
    )
    np.testing.assert_equal(ours.reset(seed=5), theirs.reset(seed=5))
    for actions in np.random.default_rng(0).integers(2, size=(100, 3)):
        found, expected = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(found[:4], expected[:4])
        np.testing.assert_equal(*(list(each[4].get("final_obs", [])) for each in (found, expected)))
        if mode is AutoresetMode.DISABLED and (ended := found[2] | found[3]).any():
            np.testing.assert_equal(
                *(env.reset(options={"reset_mask": ended}) for env in (ours, theirs))
            )


def test_mistakes_raise_instead_of_corrupting_memory():
    @numba.njit
    def past_the_end(state, action, rng):
        state[9] = 1.0
        return 0, False

    env = dataclasses.replace(ENVS["CartPole-v1"], step=past_the_end).make_vec(2)
    env.reset()
    with pytest.raises(ValueError, match="are not in"):
        env.step(np.array([0, 2]))
    with pytest.raises(IndexError):
        env.step(np.array([0, 1]))
    with pytest.raises(ValueError, match="float32 Box"):
        CompiledEnv(
            reset=None,
            step=None,
            state_size=1,
            observation_space=env.action_space,
            action_space=None,
        )


def test_a_gymnasium_id_is_never_swapped():
    agent = tc.PPO("CartPole-v1", tc.PPOConfig(n_steps=8)).learn(8)
    assert type(agent.core.training.envs.batch.driver.envs[0].unwrapped).__module__.startswith(
        "gymnasium"
    )


def test_a_second_process_compiles_nothing():
    code = """
import gymnasium as gym, trustclip as tc
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    env = gym.make_vec("trustclip/Pendulum-v1", 2)
    tc.PPO(env, tc.PPOConfig(n_steps=8, normalize=True)).learn(8)
print(len(recorder.buffer))
"""
    python(code)
    assert python(code).strip() == "0"


@numba.njit
def poke(state, index):
    state[index] = 1.0


@numba.njit("void(float64[:], int64)")
def poke_through(state, index):
    poke(state, index)


@pytest.mark.parametrize("route", ["global", "module", "closure"])
def test_helpers_are_bounds_checked_too(route):
    this, helper = sys.modules[__name__], poke_through
    steps = {
        "global": lambda state, action, rng: (poke(state, 3 + action), (0.0, False))[1],
        "module": lambda state, action, rng: (this.poke(state[1:], 2 + action), (0.0, False))[1],
        "closure": lambda state, action, rng: (helper(state, 3.0 + action), (0.0, False))[1],
    }
    env = dataclasses.replace(ENVS["CartPole-v1"], step=numba.njit(steps[route])).make_vec(2)
    env.reset(seed=np.int64(0))
    env.step(np.array([0, 0]))
    neighbour = env.states[1].copy()
    with pytest.raises(IndexError):
        env.step(np.array([1, 0]))
    np.testing.assert_array_equal(env.states[1], neighbour)


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Discrete(3, start=-1),
        gym.spaces.Box(-0.25, 0.5, (2,)),
        gym.spaces.MultiDiscrete([2, 3], start=[5, -1]),
        gym.spaces.MultiBinary(2),
    ],
)
def test_a_users_env_gets_decoded_actions_and_compiles_only_itself(space):
    def remember(state, action, rng):
        state[0] = np.asarray(action).sum()
        return state[0], False

    env = dataclasses.replace(ENVS["CartPole-v1"], step=remember, action_space=space)
    config = tc.PPOConfig(n_steps=50)
    tc.PPO(env.make_vec(1), config).learn(1)
    with event.install_recorder("numba:compile") as recorder:
        agent = tc.PPO(dataclasses.replace(env, max_episode_steps=7).make_vec(1), config).learn(1)
    compiled = {each.data["dispatcher"].py_func.__name__ for _, each in recorder.buffer}
    assert compiled == {"remember"}
    rows = agent.core.trainer.rollout.rows
    decoded = np.reshape(agent.core.policy.codec.batch(rows.actions), (50, -1))
    np.testing.assert_array_equal(agent.core.trainer.rollout.rewards[:, 0], decoded.sum(1))


def test_a_vector_env_draws_each_env():
    env = gym.make_vec("trustclip/CartPole-v1", 2, render_mode="rgb_array")
    env.reset()
    assert [frame.shape for frame in env.render()] == [(400, 600, 3)] * 2
