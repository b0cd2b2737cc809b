"""Gymnasium envs, vector and single, around the functions of a compiled env."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import gymnasium as gym
import numba
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numba.core import types

from trustclip.backends.cpu.loops.calls import Routine
from trustclip.backends.tensors import Array
from trustclip.envs.compiled.checked import checked_routine
from trustclip.envs.compiled.kernel import (
    NONE,
    OBSERVE,
    RESET,
    STEP,
    Simulator,
    mask_nothing,
    naming_errors,
    no_actions,
    observe_state,
)
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.errors import UsageError

# A parameter is an argument and an attribute of the envs below, beside these.
_TAKEN = (
    *("env", "num_envs", "max_episode_steps", "autoreset_mode", "states", "definition"),
    *("time_limit", "mask_size", "parameters", "observation_space", "action_space"),
)


def _checked_value(name: str, value: Any) -> float:
    if not isinstance(value, Real | np.bool_):
        raise UsageError(f"the parameter {name} must be one number, not {value!r:.80}")
    return float(value)


@dataclass(frozen=True, kw_only=True)
class CompiledEnv:
    """One environment, as Numba functions over a float64 array of `state_size` values.

    reset(state, rng) fills a zeroed state. step(state, action, rng) changes it and gives
    (reward, terminated). observe(state, out) fills a zeroed observation; by default that is the
    start of the state. mask(state, out) clears the illegal actions. render(state) is plain Python
    and gives an RGB frame.

    `parameters` are names with their defaults. Their values follow the state's own, in the same
    array and in that order, and outlast a reset. `info` names entries of that array, by index.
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
    parameters: Mapping[str, float] = field(default_factory=dict)
    info: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        observed = self.observation_space
        if not (isinstance(observed, spaces.Box) and observed.dtype == np.float32):
            raise UsageError("a compiled env's observation space must be a float32 Box")
        if (
            not isinstance(self.action_space, spaces.Discrete)
            and len(self.action_space.shape or ()) != 1
        ):
            raise UsageError("a compiled env's action space must be Discrete or have one dimension")
        for name, default in self.parameters.items():
            is_name = isinstance(name, str) and name.isidentifier() and not name.startswith("_")
            if not is_name or name in _TAKEN or hasattr(gym.Env, name) or hasattr(VectorEnv, name):
                raise UsageError(f"a compiled env's parameter cannot be called {name!r}")
            _checked_value(name, default)
        size = self.state_size + len(self.parameters)
        for name, index in self.info.items():
            if not (isinstance(index, Integral) and 0 <= int(index) < size):
                raise UsageError(
                    f"info[{name!r}] must be an index from 0 to {size - 1}, not {index!r}"
                )

    def __deepcopy__(self, memo: Any) -> "CompiledEnv":
        return self  # Gymnasium copies specs; this is immutable, and compiled once

    def make_vec(self, num_envs: int = 1, **options: Any) -> "CompiledVectorEnv":
        """A `VectorEnv`. It takes the arguments of `CompiledVectorEnv`, and the parameters."""
        return CompiledVectorEnv(self, num_envs, **options)

    def register(self, env_id: str) -> None:
        """Make the id known to `gymnasium.make`, `gymnasium.make_vec` and the trainer."""
        gym.register(
            env_id,
            entry_point=lambda **options: SingleCompiledEnv(self, **options),
            vector_entry_point=self.make_vec,
            max_episode_steps=self.max_episode_steps,
        )

    @cached_property
    def _functions(self) -> list[Routine]:
        state, stream = types.float64[::1], types.uint64[::1]
        action = numba.typeof(no_actions(self.action_space, 1)[0])
        outcome = types.Tuple((types.float64, types.boolean))
        mask = self.mask or mask_nothing
        return [
            checked_routine("reset", self.reset, types.none(state, stream)),
            checked_routine("step", self.step, outcome(state, action, stream)),
            checked_routine("observe", self.observe, types.none(state, types.float32[::1])),
            checked_routine("mask", mask, types.none(state, types.boolean[::1])),
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_functions"}


class _Parameters:
    """Makes each parameter an attribute, which is one number for all the envs."""

    def __getattr__(self, name: str) -> Any:
        if (column := self._column_of(name)) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return float(column[0])

    def __setattr__(self, name: str, value: Any) -> None:
        if (column := self._column_of(name)) is None:
            super().__setattr__(name, value)
        else:
            column[:] = _checked_value(name, value)

    def _column_of(self, name: str) -> Array | None:
        known = vars(vars(self).get("_vector", self))
        if "definition" not in known or name not in (env := known["definition"]).parameters:
            return None
        column: Array = known["states"][:, env.state_size + list(env.parameters).index(name)]
        return column


class CompiledVectorEnv(_Parameters, VectorEnv[Array, Array, Array]):
    """A Gymnasium `VectorEnv` of copies of a `CompiledEnv`, in any autoreset mode."""

    def __init__(
        self,
        env: CompiledEnv,
        num_envs: int,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **parameters: float,
    ) -> None:
        if unknown := parameters.keys() - env.parameters.keys():
            known = ", ".join(env.parameters) or "none"
            raise TypeError(f"the env has no parameter {min(unknown)!r}; it has {known}")
        self.num_envs, self.autoreset_mode = num_envs, AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode, **_drawing(env)}
        self.render_mode = render_mode
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        self.mask_size = ActionCodec(env.action_space).mask_size if env.mask else 0
        self.states = np.zeros((num_envs, env.state_size + len(env.parameters)))
        self.definition = env
        if env.parameters:
            self.parameters = {**env.parameters, **parameters}
            """As it was made. They tell it from an env whose saved state it must not get."""
            for name, value in self.parameters.items():
                setattr(self, name, value)
        self.time_limit = max_episode_steps or env.max_episode_steps or -1
        self._streams = np.random.SeedSequence().generate_state(num_envs, np.uint64)[:, None].copy()
        self._elapsed, self._orders = np.zeros(num_envs, np.int64), np.full(num_envs, RESET)

    def new_simulator(self) -> Simulator:
        """A simulator that advances this env's state, with new arrays for the results."""
        env, n_envs, simulator = self.definition, self.num_envs, Simulator()
        reset, step, observe, mask = env._functions
        simulator.reset_one, simulator.step_one = reset, step
        simulator.observe_one, simulator.mask_one = observe, mask
        simulator.time_limit, simulator.running = self.time_limit, np.full(n_envs, NONE)
        simulator.state_size = env.state_size
        simulator.info_at = np.array([*env.info.values()], np.int64)
        simulator.final_info = np.zeros((n_envs, len(env.info)))
        for name, array in self._state_arrays().items():
            setattr(simulator, name, array)

        both = np.zeros((2, n_envs, env.observation_space.low.size), np.float32)
        simulator.observations, simulator.final_observations = both
        simulator.rewards = np.zeros(n_envs)
        simulator.terminated, simulator.truncated = np.zeros((2, n_envs), bool)
        simulator.masks = np.zeros((n_envs, self.mask_size), bool)

        simulator.actions = no_actions(env.action_space, n_envs)
        simulator.entries = simulator.actions.reshape(n_envs, -1)
        simulator.sampled = np.zeros(simulator.entries.shape, np.float32)
        (leaf,) = ActionCodec(env.action_space).leaves
        simulator.offsets = np.array([first for first, _ in leaf.choices] or [0] * leaf.size, float)
        simulator.scales = np.ones(leaf.size)
        simulator.bounds = np.repeat([[-np.inf], [np.inf]], leaf.size, axis=1)
        if isinstance(leaf.space, spaces.Box):
            simulator.bounds[...] = leaf.space.low, leaf.space.high
        return simulator

    @cached_property
    def _simulator(self) -> Simulator:
        return self.new_simulator()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_simulator"}

    def restart(self, seed: Any, simulator: Simulator, chosen: Array | bool = True) -> None:
        if isinstance(seed, Integral):
            seed = range(int(seed), int(seed) + self.num_envs)
        earlier, self._orders[:] = self._orders.copy(), np.where(chosen, RESET, OBSERVE)
        if seed is not None:
            for index, each in enumerate(seed):
                if each is not None and self._orders[index] == RESET:
                    self._streams[index] = np.random.SeedSequence(each).generate_state(1, np.uint64)
        with naming_errors(simulator):
            simulator.advance(False)
        self._orders[:] = np.where(chosen, STEP, earlier)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        self.restart(seed, self._simulator, (options or {}).get("reset_mask", True))
        return self._shaped(self._simulator.observations), self._info()

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        actions, same_step = np.asarray(actions), self.autoreset_mode is AutoresetMode.SAME_STEP
        simulator, unbounded = self._simulator, isinstance(self.single_action_space, spaces.Box)
        if actions.shape != simulator.actions.shape or not (
            unbounded or actions in self.action_space
        ):
            raise UsageError(f"the actions {actions} are not in {self.action_space}")
        if self.autoreset_mode is not AutoresetMode.NEXT_STEP and self._orders.any():
            raise gym.error.ResetNeeded("reset each env before its first step and after its last")
        simulator.actions[...] = actions
        with naming_errors(simulator):
            simulator.advance(same_step)
        terminated, truncated = simulator.terminated.copy(), simulator.truncated.copy()
        info, finals = self._info(), self._shaped(simulator.final_observations)
        for index in np.flatnonzero(terminated | truncated).tolist():
            last = _named(self.definition, simulator.final_info[index])
            entries = {"final_obs": finals[index], "final_info": last} if same_step else last
            info = self._add_info(info, entries, index)
        observations = self._shaped(simulator.observations)
        return observations, simulator.rewards.copy(), terminated, truncated, info

    def render(self) -> Any:
        draw = self.definition.render
        return tuple(map(draw, self.states)) if draw and self.render_mode else None

    def _shaped(self, observations: Array) -> Array:
        return observations.reshape(self.num_envs, *self.definition.observation_space.shape).copy()

    def _info(self) -> dict[str, Any]:
        if not self.mask_size:
            return {}
        return {
            "action_mask": self._simulator.masks.astype(np.int8),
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


class SingleCompiledEnv(_Parameters, gym.Env[Array, Any]):
    """For wrappers and rendering. `gymnasium.make` adds the time limit."""

    def __init__(
        self, env: CompiledEnv, render_mode: str | None = None, **parameters: float
    ) -> None:
        self.metadata = _drawing(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.render_mode, self._render = render_mode, env.render
        self._vector = env.make_vec(
            1, max_episode_steps=-1, autoreset_mode=AutoresetMode.DISABLED, **parameters
        )

    def save_state(self) -> dict[str, Array]:
        return self._vector.save_state()

    def load_state(self, state: dict[str, Array]) -> None:
        self._vector.load_state(state)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=None if seed is None else int(seed))
        observations, info = self._vector.reset(seed=seed)
        return observations[0], _single(info)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, _, info = self._vector.step(np.array([action]))
        # Any step may be the last, since the time limit is a wrapper's.
        env, (state,) = self._vector.definition, self._vector.states
        info = _single(info) | _named(env, state[[*env.info.values()]])
        return observations[0], float(rewards[0]), bool(terminated[0]), False, info

    def render(self) -> Any:
        return self._render(self._vector.states[0]) if self._render and self.render_mode else None


def _drawing(env: CompiledEnv) -> dict[str, Any]:
    return {"render_modes": ["rgb_array"] if env.render else [], "render_fps": 30}


def _single(info: dict[str, Any]) -> dict[str, Any]:
    return {"action_mask": info["action_mask"][0]} if "action_mask" in info else {}


def _named(env: CompiledEnv, values: Array) -> dict[str, float]:
    return dict(zip(env.info, values.tolist(), strict=True))
