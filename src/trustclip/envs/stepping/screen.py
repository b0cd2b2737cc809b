"""Finds the steps that nothing can be learned from, and refuses or skips them."""

import math
from collections.abc import Callable

import numpy as np

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.tensors import Array
from trustclip.envs.drivers import Driver
from trustclip.errors import UsageError

LARGEST = 1e15
"""The bound on a reward or a value: the loss squares it, and adds up many rows, in float32."""

_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Screen(Bundle):
    """Call `run` after each step. Python is called only while some env is in trouble.

    A skipped step is not `valid`, and its values that are not finite become 0. Nor is the step
    after a bad observation valid, since its action was chosen blind.
    """

    # The driver's arrays. Observations that are bytes cannot be bad, and have no columns here.
    observations: Array
    final_observations: Array
    all_readings: Array  # a flat view of the observations
    rewards: Array
    terminated: Array
    truncated: Array
    masks: Array
    mask_bounds: Array
    completed: Array  # the step completed a transition, be it sound or not
    valid: Array
    is_bad: Array  # the observation that the policy acts on next
    n_bad: int
    inspect: Task

    def __init__(
        self, driver: Driver, skips: bool, locate: Callable[[int], tuple[str, int]]
    ) -> None:
        """`locate` gives an env's name and its present step."""
        n_envs, codec = driver.n_envs, driver.codec
        self.observations, self.final_observations = (
            each.reshape(n_envs, -1) if each.dtype == np.float32 else np.zeros((n_envs, 0), "f4")
            for each in (driver.observations, driver.final_observations)
        )
        self.all_readings = self.observations.reshape(-1)
        self.rewards, self.masks, self.completed = driver.rewards, driver.arrays.masks, driver.valid
        self.terminated, self.truncated = driver.terminated, driver.truncated
        bounds = [] if driver.masks is None else [*codec.mask_starts, codec.mask_size]
        self.mask_bounds = np.array(bounds, np.int64)
        self.valid, self.is_bad = np.ones(n_envs, bool), np.zeros(n_envs, bool)
        self.skips = skips
        self._locate = locate
        self.inspect = self._inspect
        self.on_skip: Callable[[Array], None] = lambda skipped: None
        self.n_skipped = 0
        self.first_problem: str | None = None
        self._codec = codec

    @compiled
    def run(self) -> None:
        copy(self.valid, self.completed)
        is_sound = self.n_bad == 0
        bounds = self.mask_bounds
        is_sound &= _is_finite(self.all_readings)
        for env in range(len(self.valid)):
            is_sound &= abs(self.rewards[env]) <= _LARGEST_REWARD
            if self.terminated[env] or self.truncated[env]:
                is_sound &= _is_finite(self.final_observations[env])
            for choice in range(len(bounds) - 1):
                has_legal = False
                for at in range(bounds[choice], bounds[choice + 1]):
                    has_legal |= self.masks[env, at]
                is_sound &= has_legal
        if not is_sound:
            self.inspect()

    def _inspect(self) -> None:
        ends = self.terminated | self.truncated
        is_bad, has_bad_final = _bad_rows(self.observations), ends.copy()
        has_bad_final[ends] = _bad_rows(self.final_observations[ends])
        has_bad_reward = ~(abs(self.rewards) <= _LARGEST_REWARD)
        self._report(is_bad | has_bad_final, "a NaN or infinite observation")
        self._report(has_bad_reward, "a NaN or infinite reward")
        if len(self.mask_bounds):
            self._codec.allow_for_empty_sets(self.observations, self.masks)
            is_stuck = ~np.logical_or.reduceat(self.masks, self.mask_bounds[:-1], 1).all(1)
            self._report(is_stuck & ~is_bad, "a mask with no legal action", can_skip=False)
            self.masks[is_stuck] = True

        # After an episode's end, the observation belongs to the next step alone.
        skipped = self.is_bad | has_bad_reward | np.where(ends, has_bad_final, is_bad)
        self.observations[is_bad] = self.final_observations[has_bad_final] = 0
        self.rewards[skipped] = 0
        skipped &= self.valid
        self.valid[skipped] = False
        self.n_skipped += int(skipped.sum())
        self.mark_bad(is_bad)
        self.on_skip(skipped)

    def _report(self, envs: Array, problem: str, can_skip: bool = True) -> None:
        if envs.any():
            name, step = self._locate(int(envs.argmax()))
            message = f"{name} gave {problem} at its step {step}"
            if not can_skip:
                raise UsageError(message)
            if not self.skips:
                raise UsageError(f"{message}: correct the env, or set on_bad_step to skip")
            self.first_problem = self.first_problem or message

    def mark_bad(self, is_bad: Array | bool) -> None:
        self.is_bad[:] = is_bad
        self.n_bad = int(self.is_bad.sum())

    def sanitize_actions(self, actions: Array, first: int, stop: int) -> None:
        """In the bad ones among these envs, real numbers become 0. Choices stay, and are legal."""
        actions[first:stop][np.ix_(self.is_bad[first:stop], self._codec.is_real)] = 0


def _bad_rows(observations: Array) -> Array:
    return np.asarray(~np.isfinite(observations).all(axis=1))


@kernel
def _is_finite(values: Array) -> bool:
    is_finite = True
    for at in range(len(values)):  # with no early exit, this loop is vectorised
        is_finite &= abs(values[at]) < math.inf
    return is_finite
