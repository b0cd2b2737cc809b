"""Calls a task's methods in order, and holds what they give against what is expected."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.envs.checks import shown
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.tree import Space
from trustclip.errors import UsageError, users_code


class Episodes:
    """The episodes of one `MujocoTask`. The caller applies the time limit, and restarts them."""

    def __init__(self, task: Any, settings: Mapping[str, Any]) -> None:
        self.task = task
        self.settings = settings
        """Those that the task was made with."""
        self.n_envs = task.num_envs
        self.terms: Mapping[str, Any] = {}
        """The named parts of the last rewards."""
        self.blown_up: Array | None = None
        """The envs that blew up in the last step, if any did. Their results mean nothing."""
        with users_code():
            self.spaces = self._rehearse()
        self._seed(None)

    def start(self, seed: int | None) -> Any:
        """Start every episode, and give the observations. Env i draws from `seed + i`."""
        envs = np.arange(self.n_envs)
        if seed is None:
            return self.restart(envs)
        task = self.task
        task.sim.clear(envs)
        task.steps[:] = 0
        # One at a time, so that an episode's start does not depend on the size of its batch.
        for env in envs:
            self._seed(seed + int(env))
            task.reset(envs[env : env + 1])
        task.sim.settle(envs)
        return task.observe()

    def restart(self, envs: Array) -> Any:
        """Start new episodes in these envs. Only their rows of the observations count."""
        task = self.task
        task.sim.clear(envs)
        task.steps[envs] = 0
        task.reset(envs)
        task.sim.settle(envs)
        return task.observe()

    def step(self, actions: Any, moving: Array | None = None) -> tuple[Any, Array, Array]:
        """Gives observations, rewards and terminations. Envs that are not `moving` stay still."""
        task = self.task
        task.act(actions)
        self.blown_up = task.sim.advance(moving, task.substeps, task.max_speed)
        task.steps += 1
        rewards = task.reward()
        if isinstance(rewards, dict):
            self.terms, rewards = rewards, np.zeros(self.n_envs)
            for name, term in self.terms.items():
                # A sum with no axis is one number too, but it is one of NumPy's.
                is_constant = type(term) in (int, float)
                rewards += term if is_constant else self._column("reward", term, name)
        terminated = self._column("terminated", task.terminated())
        return task.observe(), self._column("reward", rewards), terminated

    def info(self) -> dict[str, Array]:
        """Of the last step. It includes the terms, under the names that Gymnasium gives them."""
        if not isinstance(given := self.task.info(), Mapping):
            raise self._mistake("info", f"gave {shown(given)}: return a dict of arrays")
        terms = {f"reward_{name}": np.full(self.n_envs, term) for name, term in self.terms.items()}
        return terms | {name: self._column("info", each, name) for name, each in given.items()}

    def _seed(self, seed: int | None) -> None:
        self.task.rng.bit_generator.state = np.random.PCG64(seed).state

    def _rehearse(self) -> tuple[Space, Space]:
        """Take a step, to find the spaces and any mistake before training starts."""
        task = self.task
        observation_space = self._space_of(self.restart(np.arange(self.n_envs)))
        action_space = task.action_space
        if action_space is None:
            action_space = self._control_space()
        codec = ActionCodec(action_space)
        has_own_act = type(task).act.__qualname__ != "MujocoTask.act"
        if not has_own_act and action_space.shape != (n_controls := task.sim.model.nu,):
            raise self._mistake("action_space", f"is not for {n_controls} controls: write act")
        self.step(codec.batch(np.zeros((self.n_envs, codec.action_size), np.float32)))
        self.info()
        others = task.sim.state[1:].copy()
        self.restart(np.arange(1))
        if not np.array_equal(others, task.sim.state[1:], equal_nan=True):
            raise self._mistake("reset", "changed other envs: write only the rows `envs`")
        return observation_space, action_space

    def _control_space(self) -> Space:
        model = self.task.sim.model
        if not model.nu:
            raise self._mistake("model", "has no actuators: add some, or set action_space and act")
        is_limited = model.actuator_ctrllimited[:, None]
        low, high = np.where(is_limited, model.actuator_ctrlrange, [-np.inf, np.inf]).T
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))

    def _space_of(self, given: Any, name: str | None = None) -> Space:
        if isinstance(given, Mapping) and given:
            return spaces.Dict([(key, self._space_of(each, key)) for key, each in given.items()])
        if not (_holds_numbers(given) and given.shape[:1] == (self.n_envs,)):
            cure = f"return an array with a row for each of the {self.n_envs} envs"
            raise self._mistake("observe", f"gave {_described(given, name)}: {cure}")
        if not np.isfinite(given).all():
            raise self._mistake("observe", f"gave NaN or infinity in {_described(given, name)}")
        return spaces.Box(-np.inf, np.inf, given.shape[1:], self.task.observation_dtype)

    def _column(self, method: str, given: Any, name: str | None = None) -> Array:
        if getattr(given, "shape", None) != (self.n_envs,):
            cure = f"return an array of shape ({self.n_envs},), with a number for each env"
            raise self._mistake(method, f"gave {_described(given, name)}: {cure}")
        column: Array = given
        return column

    def _mistake(self, part: str, problem: str) -> UsageError:
        return UsageError(f"{type(self.task).__name__}.{part} {problem}")


def _holds_numbers(given: Any) -> bool:
    return isinstance(given, np.ndarray) and given.dtype.kind in "biuf"


def _described(given: Any, name: str | None) -> str:
    what = f"an array of shape {given.shape}" if _holds_numbers(given) else shown(given)
    return what if name is None else f"{what} for {name!r}"
