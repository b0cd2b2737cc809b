"""Slips in a compiled env's functions give the right result, or a message that names them."""

import numba
import numpy as np
import pytest
from gymnasium import spaces

import trustclip as tc
from trustclip.envs import CompiledEnv


@numba.njit
def start(state, rng):
    pass


@numba.njit
def walk(state, action, rng):
    state[0] += 1
    return 1.0, state[0] == 2


def corridor(**functions):
    both = {"observation_space": spaces.Box(0, 9, (3,)), "action_space": spaces.Discrete(2)}
    return CompiledEnv(**{"reset": start, "step": walk} | functions, state_size=3, **both)


def test_entries_that_observe_does_not_set_are_zero():
    def observe(state, out):
        out[int(state[0])] = 1

    env = corridor(observe=numba.njit(observe)).make_vec(1, autoreset_mode="SameStep")
    seen = [env.reset(seed=0)[0][0], env.step([0])[0][0]]
    first, *_, info = env.step([0])
    np.testing.assert_equal([*seen, info["final_obs"][0], first[0]], np.eye(3)[[0, 1, 2, 0]])


@pytest.mark.parametrize(
    "step", [lambda state, action, rng: (state[0] > 2, 1.0), lambda state, action, rng: 1.0]
)
def test_a_step_with_the_wrong_result_is_refused(step):
    with pytest.raises(ValueError, match=r"step gives .*: return \(reward, terminated\)"):
        corridor(step=numba.njit(step)).make_vec(1).reset()


def test_an_overrun_names_its_function():
    step = numba.njit(lambda state, action, rng: (state[3], False))
    agent = tc.PPO(corridor(step=step).make_vec(2), tc.PPOConfig(n_steps=4))
    for call in agent.evaluate, agent.learn:
        with pytest.raises(IndexError, match="env's step: index is out of bounds; state has 3"):
            call(8)


def test_global_random_numbers_are_refused():
    step = numba.njit(lambda state, action, rng: (np.random.random(), True))  # noqa: NPY002
    with pytest.raises(ValueError, match=r"step draws from np\.random.*use uniform"):
        corridor(step=step).make_vec(1).reset()
