"""Trains on a simulator that is written in C, with no Python between its steps. Build it first:

cc -O2 -shared -fPIC examples/c_simulator.c -o examples/libpuck.so -lm
"""

import ctypes
import math
from ctypes import c_double, c_size_t, c_void_p
from pathlib import Path

import numba
import numpy as np
from gymnasium import spaces

import trustclip as tc
from trustclip.envs import CompiledEnv, uniform

library = ctypes.CDLL(str(Path(__file__).absolute().with_name("libpuck.so")))
# Numba needs each function under a name of its own, with its result's and its arguments' types.
puck_bytes = ctypes.CFUNCTYPE(c_size_t)(("puck_bytes", library))
puck_reset = ctypes.CFUNCTYPE(None, c_void_p, c_double, c_double)(("puck_reset", library))
puck_step = ctypes.CFUNCTYPE(c_double, c_void_p, c_void_p)(("puck_step", library))


@numba.njit
def reset(state, rng):
    puck_reset(state.ctypes.data, uniform(rng, -1, 1), uniform(rng, -1, 1))


@numba.njit
def step(state, action, rng):
    return -puck_step(state.ctypes.data, action.ctypes.data), False


CompiledEnv(
    reset=reset,
    step=step,
    state_size=math.ceil(puck_bytes() / 8),  # the struct lives in the state
    observation_space=spaces.Box(-np.inf, np.inf, (4,)),
    action_space=spaces.Box(-1, 1, (2,)),
    max_episode_steps=50,
).register("Puck-v0")

if __name__ == "__main__":
    tc.train("Puck-v0", steps=100_000)
