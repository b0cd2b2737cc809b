"""The loop over a batch of compiled envs, and their random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from gymnasium import spaces

from trustclip.backends.compiling.cache import keep_on_disk
from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Routine
from trustclip.backends.tensors import Array
from trustclip.envs.spaces.actions import ActionCodec

STEP, RESET, OBSERVE, MASK, NONE = range(5)
_SHARED = ("info_at", "scales", "offsets", "bounds")
_FUNCTIONS = ("step", "reset", "observe", "mask")


def cached(function: Any) -> Any:
    return keep_on_disk(numba.njit(function))


@cached
def uniform(rng: Array, low: float, high: float) -> float:
    """A random number in [low, high) from one env's stream (SplitMix64: Steele et al. 2014)."""
    rng[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = rng[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return low + (high - low) * (np.float64(bits >> np.uint64(11)) * 2.0**-53)


@cached
def observe_state(state: Array, out: Array) -> None:
    for index in range(len(out)):
        out[index] = state[index]


@cached
def mask_nothing(state: Array, out: Array) -> None:
    pass


def no_actions(space: spaces.Space[Any], n_envs: int) -> Array:
    """Actions as `step` takes them: a whole number for Discrete, and otherwise a row."""
    is_real = ActionCodec(space).is_real[0]
    return np.zeros((n_envs, *(space.shape or ())), np.float32 if is_real else np.int64)


@inlined
def _zeroed(row: Array) -> Array:
    for at in range(len(row)):
        row[at] = 0.0
    return row


class Simulator(Bundle):
    """It calls an env's functions by their addresses, so a new env compiles only those."""

    reset_one: Routine
    step_one: Routine
    observe_one: Routine
    mask_one: Routine
    time_limit: int
    state_size: int  # the parameters follow, and a reset leaves them alone
    info_at: Array  # the entries of a state that are its episode's info
    # Each env's state. Its order says whether `advance` is to step, reset or only observe it.
    states: Array
    streams: Array
    elapsed: Array
    orders: Array
    running: Array  # which function each env is in, for the message if that fails
    # What `advance` takes and gives.
    actions: Array
    observations: Array
    final_observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    masks: Array
    final_info: Array
    # For `take_sampled`: an action's entry is sampled * `scales` + `offsets`, within `bounds`.
    sampled: Array
    entries: Array
    scales: Array
    offsets: Array
    bounds: Array

    def of_rows(self, rows: slice) -> "Simulator":
        """One that advances only some of the envs, in the same arrays."""
        view = Simulator()
        for name in Simulator.__annotations__:
            value = getattr(self, name)
            is_for_each_env = isinstance(value, np.ndarray) and name not in _SHARED
            setattr(view, name, value[rows] if is_for_each_env else value)
        return view

    @compiled
    def advance(self, resets_at_once: bool) -> None:
        for env in range(len(self.states)):
            state, stream, restarts = self.states[env], self.streams[env], self.orders[env] == RESET
            reward, terminated, truncated = 0.0, False, False
            if self.orders[env] == STEP:
                self.running[env] = STEP
                reward, terminated = self.step_one(state, self.actions[env], stream)
                self.elapsed[env] += 1
                truncated = self.elapsed[env] == self.time_limit
                if terminated or truncated:
                    self.running[env] = OBSERVE
                    self.observe_one(state, _zeroed(self.final_observations[env]))
                    for at in range(len(self.info_at)):
                        self.final_info[env, at] = state[self.info_at[at]]
                    self.orders[env], restarts = RESET, resets_at_once != 0
            self.rewards[env] = reward
            # Other threads' envs share these lines of the cache, so each write is dear.
            if terminated or truncated or self.terminated[env] or self.truncated[env]:
                self.terminated[env], self.truncated[env] = terminated, truncated
            if restarts:
                self.running[env] = RESET
                _zeroed(state[: self.state_size])
                self.reset_one(state, stream)
                self.elapsed[env], self.orders[env] = 0, STEP
            self.running[env] = OBSERVE
            self.observe_one(state, _zeroed(self.observations[env]))
            if self.masks.shape[1]:
                for at in range(self.masks.shape[1]):
                    self.masks[env, at] = True
                self.running[env] = MASK
                self.mask_one(state, self.masks[env])
            self.running[env] = NONE

    @compiled
    def take_sampled(self) -> None:
        """One step, on a policy's action rows."""
        for env in range(len(self.sampled)):
            for at in range(len(self.offsets)):
                value = self.sampled[env, at] * self.scales[at] + self.offsets[at]
                self.entries[env, at] = min(max(value, self.bounds[0, at]), self.bounds[1, at])
        self.advance(True)


@contextmanager
def naming_errors(simulator: Simulator) -> Iterator[None]:
    """Numba's error says only "index is out of bounds". Add where."""
    try:
        yield
    except (IndexError, ZeroDivisionError) as error:
        for function in simulator.running[simulator.running != NONE][:1]:
            where = f"in the compiled env's {_FUNCTIONS[function]}: {error}"
            sizes = f"; state has {simulator.states.shape[1]} entries"
            sizes += f", and an observation {simulator.observations.shape[1]}"
            error.args = (where + sizes * isinstance(error, IndexError),)
        simulator.running[:] = NONE
        raise
