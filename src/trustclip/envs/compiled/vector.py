"""Gymnasium envs, vector and single, around the functions of a compiled env."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import gymnasium as gym
import numba
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numba.core import types

from trustclip.backends.cpu.calls import address_of
from trustclip.backends.tensors import Array
from trustclip.envs.actions import ActionCodec
from trustclip.envs.compiled.kernel import STEP_RESULT, advance_envs, observe_state
from trustclip.errors import UsageError

Results: TypeAlias = tuple[Array, Array, Array, Array]
"""Where a step is written: current and final observations, rewards, flags and masks."""
_STEP, _RESET, _OBSERVE = range(3)


@dataclass(frozen=True, kw_only=True)
class CompiledEnv:
    """One environment, as Numba functions over a float64 array of `state_size` values.

    reset(state, rng) fills a zeroed state. step(state, action, rng) changes it and gives
    (reward, terminated). observe(state, out) fills the flat observation; by default that is the
    start of the state. mask(state, out) clears the illegal actions. render(state) is plain Python
    and gives an RGB frame.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    state_size: int
    observation_space: spaces.Box
    action_space: spaces.Space[Any]
    observe: Callable[..., None] = observe_state
    mask: Callable[..., None] | None = None
    render: Callable[[Array], Array] | None = None
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        observed = self.observation_space
        if not (isinstance(observed, spaces.Box) and observed.dtype == np.float32):
            raise UsageError("a compiled env's observation space must be a float32 Box")
        if (
            not isinstance(self.action_space, spaces.Discrete)
            and len(self.action_space.shape or ()) != 1
        ):
            raise UsageError("a compiled env's action space must be Discrete or have one dimension")

    def __deepcopy__(self, memo: Any) -> "CompiledEnv":
        return self  # Gymnasium copies specs; this is immutable, and compiled once

    def make_vec(self, num_envs: int = 1, **options: Any) -> "CompiledVectorEnv":
        """A `VectorEnv`. The options are `max_episode_steps` and `autoreset_mode`."""
        return CompiledVectorEnv(self, num_envs, **options)

    def register(self, env_id: str) -> None:
        """Make the id known to `gymnasium.make`, `gymnasium.make_vec` and the trainer."""
        gym.register(
            env_id,
            entry_point=lambda **options: SingleCompiledEnv(self, **options),
            vector_entry_point=VectorEntryPoint(self),
            max_episode_steps=self.max_episode_steps,
        )

    @cached_property
    def _functions(self) -> list[Any]:
        """Compiled for exactly the types that the loop passes, with bounds checks."""
        state, stream = types.float64[::1], types.uint64[::1]
        action = numba.typeof(_no_actions(self.action_space, 1)[0])
        signatures = [
            (self.reset, types.none(state, stream)),
            (self.step, STEP_RESULT(state, action, stream)),
            (self.observe, types.none(state, types.float32[::1])),
            (self.mask, types.none(state, types.boolean[::1])),
        ]
        return [function and _compile(function, signature) for function, signature in signatures]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_functions"}


def _compile(function: Any, signature: Any) -> Any:
    cache = hasattr(function, "stats") and function.stats.cache_path is not None
    compiled = numba.njit(signature, cache=cache, boundscheck=True)(
        getattr(function, "py_func", function)
    )
    result = compiled.overloads[signature.args]
    if result.signature.return_type != signature.return_type:
        raise UsageError(f"{function.__name__} was cached returning {result.signature.return_type}")
    return result


def _no_actions(space: spaces.Space[Any], n_envs: int) -> Array:
    return np.zeros(
        (n_envs, *(space.shape or ())), np.float32 if isinstance(space, spaces.Box) else np.int64
    )


@dataclass(frozen=True)
class VectorEntryPoint:
    env: CompiledEnv

    def __call__(self, num_envs: int = 1, **options: Any) -> "CompiledVectorEnv":
        return self.env.make_vec(num_envs, **options)


class CompiledVectorEnv(VectorEnv[Array, Array, Array]):
    def __init__(
        self,
        env: CompiledEnv,
        num_envs: int,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        self.num_envs, self.autoreset_mode = num_envs, AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = (
            env.observation_space,
            env.action_space,
        )
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        self.mask_size = ActionCodec(env.action_space).mask_size if env.mask else 0
        self.states = np.zeros((num_envs, env.state_size))
        self.definition = env
        self._time_limit = max_episode_steps or env.max_episode_steps or -1
        self._streams = np.random.SeedSequence().generate_state(num_envs, np.uint64)[:, None].copy()
        self._elapsed, self._orders = np.zeros(num_envs, np.int64), np.full(num_envs, _RESET)
        self._actions = _no_actions(env.action_space, num_envs)

    @cached_property
    def _addresses(self) -> tuple[int, ...]:
        return tuple(address_of(each) if each else 0 for each in self.definition._functions)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_addresses"}

    def advance(self, actions: Array, results: Results, same_step: bool) -> None:
        self._actions[...] = actions
        advance_envs(
            self._addresses,
            self.states,
            self._streams,
            self._elapsed,
            self._orders,
            self._actions,
            *results,
            self._time_limit,
            same_step,
        )

    def restart(self, seed: Any, results: Results, chosen: Array | bool = True) -> None:
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed or ()
        earlier, self._orders[:] = self._orders.copy(), np.where(chosen, _RESET, _OBSERVE)
        for index, each in enumerate(seeds):
            if each is not None and self._orders[index] == _RESET:
                self._streams[index] = np.random.SeedSequence(each).generate_state(1, np.uint64)
        self.advance(self._actions, results, same_step=False)
        self._orders[:] = np.where(chosen, _STEP, earlier)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        results = self._new_results()
        self.restart(seed, results, (options or {}).get("reset_mask", True))
        return self._observations(results)[0], self._info(results)

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        actions, same_step = np.asarray(actions), self.autoreset_mode is AutoresetMode.SAME_STEP
        unbounded = isinstance(self.single_action_space, spaces.Box)
        if actions.shape != self._actions.shape or not (unbounded or actions in self.action_space):
            raise UsageError(f"the actions {actions} are not in {self.action_space}")
        if self.autoreset_mode is not AutoresetMode.NEXT_STEP and self._orders.any():
            raise gym.error.ResetNeeded("reset each env before its first step and after its last")
        results = self._new_results()
        self.advance(actions, results, same_step)
        (observations, finals), info = self._observations(results), self._info(results)
        terminated, truncated = results[2]
        for index in np.flatnonzero((terminated | truncated) & same_step):
            info = self._add_info(info, {"final_obs": finals[index], "final_info": {}}, int(index))
        return observations, results[1], terminated, truncated, info

    def _new_results(self) -> Results:
        n, size = self.num_envs, self.definition.observation_space.low.size
        observations, masks = (
            np.zeros((2, n, size), np.float32),
            np.zeros((n, self.mask_size), bool),
        )
        return observations, np.zeros(n), np.zeros((2, n), bool), masks

    def _observations(self, results: Results) -> Array:
        return results[0].reshape(2, self.num_envs, *self.definition.observation_space.shape)

    def _info(self, results: Results) -> dict[str, Any]:
        if not self.mask_size:
            return {}
        return {
            "action_mask": results[3].view(np.int8),
            "_action_mask": np.ones(self.num_envs, bool),
        }

    def _state_arrays(self) -> dict[str, Array]:
        return {
            "states": self.states,
            "streams": self._streams,
            "elapsed": self._elapsed,
            "orders": self._orders,
        }

    def save_state(self) -> dict[str, Array]:
        return {name: array.copy() for name, array in self._state_arrays().items()}

    def load_state(self, state: dict[str, Array]) -> None:
        for name, array in self._state_arrays().items():
            array[...] = state[name]


class SingleCompiledEnv(gym.Env[Array, Any]):
    """For wrappers and rendering. `gymnasium.make` adds the time limit."""

    def __init__(self, env: CompiledEnv, render_mode: str | None = None) -> None:
        self.metadata = {"render_modes": ["rgb_array"] if env.render else [], "render_fps": 30}
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.render_mode, self._render = render_mode, env.render
        self._vector = env.make_vec(1, max_episode_steps=-1, autoreset_mode=AutoresetMode.DISABLED)

    def save_state(self) -> dict[str, Array]:
        return self._vector.save_state()

    def load_state(self, state: dict[str, Array]) -> None:
        self._vector.load_state(state)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._vector.reset(seed=seed)
        return observations[0], _single(info)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, _, info = self._vector.step(np.array([action]))
        return observations[0], float(rewards[0]), bool(terminated[0]), False, _single(info)

    def render(self) -> Any:
        return self._render(self._vector.states[0]) if self._render and self.render_mode else None


def _single(info: dict[str, Any]) -> dict[str, Any]:
    return {"action_mask": info["action_mask"][0]} if info else {}
