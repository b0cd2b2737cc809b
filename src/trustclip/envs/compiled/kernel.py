"""The loop over a batch of compiled envs, and their random numbers."""

from typing import Any

import numba
import numpy as np
from numba.core import types

from trustclip.backends.cpu.calls import call, caller
from trustclip.backends.cpu.jit import kernel
from trustclip.backends.tensors import Array

STEP_RESULT = types.Tuple((types.float64, types.boolean))
_call_step = caller(STEP_RESULT)


@numba.njit(cache=True)
def uniform(rng: Array, low: float, high: float) -> float:
    """A random number in [low, high) from one env's stream (SplitMix64: Steele et al. 2014)."""
    rng[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = rng[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return low + (high - low) * (np.float64(bits >> np.uint64(11)) * 2.0**-53)


@kernel
def advance_envs(
    addresses: Any,
    states: Array,
    streams: Array,
    elapsed: Array,
    orders: Array,
    actions: Array,
    observations: Array,
    rewards: Array,
    flags: Array,
    masks: Array,
    time_limit: int,
    same_step: bool,
) -> None:
    """Step (order 0), reset (1) or only observe (2) each env. An ended episode leaves order 1.

    `observations` holds the current and the final ones; `flags` holds terminated and truncated.
    """
    reset, step, observe, mask = addresses
    for env in range(len(states)):
        state, restart = states[env], orders[env] == 1
        rewards[env], flags[0, env], flags[1, env] = 0.0, False, False
        if orders[env] == 0:
            rewards[env], flags[0, env] = _call_step(step, (state, actions[env], streams[env]))
            elapsed[env] += 1
            flags[1, env] = elapsed[env] == time_limit
            if flags[0, env] or flags[1, env]:
                call(observe, (state, observations[1, env]))
                orders[env], restart = 1, same_step
        if restart:
            state[:] = 0.0
            call(reset, (state, streams[env]))
            elapsed[env] = orders[env] = 0
        call(observe, (state, observations[0, env]))
        if masks.shape[1]:
            masks[env] = True
            call(mask, (state, masks[env]))


@numba.njit(cache=True)
def observe_state(state: Array, out: Array) -> None:
    for index in range(len(out)):
        out[index] = state[index]
