"""`MujocoTask`, the class that a user fills in."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.mujoco.episodes import Episodes
from trustclip.envs.mujoco.vector import MujocoVectorEnv, SingleMujocoEnv
from trustclip.errors import UsageError, require_extra, users_code

_OURS = (
    *("num_envs", "model", "sim", "rng", "action_space", "observation_space"),
    *("_from_setup", "_episodes"),
)
_CONTAINERS, _CONSTANTS = (dict, list, tuple), (slice, range, PurePath, type)
Place = tuple[Any, ...]
"""An attribute's name, and then the keys and indices that lead to a value inside it."""


class MujocoTask:
    """A task on many MuJoCo simulations at once: see `docs/robots.md`.

    A subclass gives a `model`, and writes `reset`, `observe` and `reward` in NumPy. Every array
    has a row for each env. Give `train` the class, an instance, or an id from `register`.

    Args:
        num_envs: the number of simulations.
        settings: new values for the class's attributes, such as `max_episode_steps`.
    """

    model: Any = None
    """The path of an MJCF file, MJCF text, an `MjSpec` or an `MjModel`."""
    keyframe: str | None = None
    """The name of the keyframe at which episodes start. None means the model's defaults."""
    substeps = 1
    """Steps of the physics in a step of the task."""
    max_episode_steps = 1000
    action_space: Any = None
    """Of one env. None means the actuators' control ranges."""
    observation_dtype: type = np.float32
    """Of the observation space, and so of an exported policy's inputs."""
    max_speed = 1e4
    """A simulation has blown up if any entry of its `qvel` is larger."""
    camera: str | None = None
    """The camera for videos. None means the model's first."""
    has_alike_envs = False
    """No env is special for its row, so an evaluation need not play them all."""
    _keeps_data = False  # an MjData for each env, and not one for each thread

    def __init__(self, num_envs: int, **settings: Any) -> None:
        name = type(self).__name__
        require_extra("mujoco", name, "mujoco", "mujoco.batch")
        from trustclip.envs.mujoco.simulations import Simulations

        for key, value in settings.items():
            if key == "dt" or not hasattr(type(self), key):
                raise UsageError(f"{name} has no attribute {key!r} to set")
            setattr(self, key, value)
        self.num_envs = num_envs
        for key in "num_envs", "substeps", "max_episode_steps":
            if not (isinstance(value := getattr(self, key), Integral) and int(value) > 0):
                raise UsageError(f"{name}.{key} must be a whole number above 0, not {value!r:.40}")
        if self.observation_dtype not in (np.float32, np.float64):
            raise UsageError(f"{name}.observation_dtype must be np.float32 or np.float64")
        try:
            self.sim: Any = Simulations(self.model, num_envs, self.keyframe, self._keeps_data)
            """A `mujoco.batch.Batch`."""
        except ValueError as error:
            problem = " ".join(str(error).split())
            raise UsageError(f"{name}.model cannot be used: {problem:.300}") from error
        self.rng = np.random.default_rng(0)
        """Draw all random numbers from this."""
        self.steps = np.zeros(num_envs, np.int64)
        """The steps that each env's episode has taken."""
        as_copied = self.sim.model_bytes()
        with users_code():
            self.setup()
        self.sim.keep_model_fields()
        self._from_setup = dict(_leaves(vars(self)))
        self._episodes = Episodes(self, settings)
        self.observation_space, self.action_space = self._episodes.spaces
        if changed := self.sim.model_bytes().items() - as_copied.items():
            raise UsageError(
                f"{name} changed sim.model.{(field := min(changed)[0])}, but the simulations run "
                f"on a copy: write to self.sim.expand({field!r}), or change the model beforehand"
            )

    @property
    def dt(self) -> float:
        """The seconds in a step."""
        return float(self.sim.model.opt.timestep * self.substeps)

    def setup(self) -> None:
        """Make the task's own arrays. This is called once, when `sim` is ready."""

    def reset(self, envs: Array) -> None:
        """Start an episode in the rows `envs`. They are at the keyframe, with the model as new."""

    def act(self, actions: Any) -> None:
        """Apply the actions, before the substeps. By default they are the controls."""
        self.sim.ctrl[:] = actions

    def reward(self) -> Array | dict[str, Any]:
        """Each env's reward for the step, or a dict of terms, which are added up and logged."""
        raise UsageError(f"{type(self).__name__} needs a method reward(self)")

    def terminated(self) -> Array:
        """Whether each env has failed or reached its goal. By default none ever does."""
        return np.zeros(self.num_envs, bool)

    def observe(self) -> Array | dict[str, Array]:
        """The observations, or a dict of them. It may be called again, so it changes nothing."""
        raise UsageError(f"{type(self).__name__} needs a method observe(self)")

    def info(self) -> Mapping[str, Array]:
        """A number for each env under each name, for the setting `info_keys` to choose from."""
        return {}

    @classmethod
    def make_vec(cls, num_envs: int, **settings: Any) -> MujocoVectorEnv:
        """The task as a Gymnasium `VectorEnv`. It also takes `render_mode`."""
        render_mode = settings.pop("render_mode", None)
        return MujocoVectorEnv(cls(num_envs, **settings)._episodes, render_mode)

    @classmethod
    def register(cls, env_id: str) -> None:
        """Make the id known to `gymnasium.make`, `gymnasium.make_vec` and the trainer."""
        gym.register(
            env_id,
            entry_point=partial(_make_single, cls),
            vector_entry_point=cls.make_vec,  # type: ignore[arg-type]
            max_episode_steps=cls.max_episode_steps,
        )

    def save_state(self) -> dict[str, Any]:
        """The simulations, the generator and the instance's attributes, for an exact resume."""
        own, in_place = {}, []
        for name in [name for name in vars(self) if name not in _OURS]:
            leaves = dict(_leaves(value := getattr(self, name), (name,)))
            are_fixtures = {self._is_fixture(*each) for each in leaves.items()}
            if are_fixtures == {True}:
                continue
            # A copy would no longer follow the simulations, and a named tuple would lose its names.
            has_subclass = any(isinstance(leaf, _CONTAINERS) for leaf in leaves.values())
            own[name] = _Unsavable(name) if True in are_fixtures or has_subclass else value
            in_place += [
                place
                for place, leaf in leaves.items()
                if isinstance(leaf, np.ndarray) and leaf is self._from_setup.get(place)
            ]
        rng = self.rng.bit_generator.state
        return {"sim": self.sim.save_state(), "rng": rng, "own": own, "in_place": in_place}

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore what `save_state` gave."""
        self.sim.load_state(state["sim"])
        self.rng.bit_generator.state = state["rng"]

        def restored(value: Any, place: Place) -> Any:
            if isinstance(value, dict):
                return {key: restored(each, (*place, key)) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(restored(each, (*place, at)) for at, each in enumerate(value))
            if place not in state["in_place"]:
                return value
            self._from_setup[place][...] = value  # other arrays from `setup` may be views of it
            return self._from_setup[place]

        vars(self).update(restored(state["own"], ()))

    def _is_fixture(self, place: Place, value: Any) -> bool:
        """Whether this holds no state of its own, as with a view of the simulations."""
        if isinstance(value, np.ndarray):
            is_simulations, is_constant = self.sim.owns(value), not value.flags.writeable
        else:
            is_simulations = type(value).__module__.partition(".")[0] == "mujoco"
            is_constant = isinstance(value, _CONSTANTS) or inspect.isroutine(value)
        return is_simulations or (is_constant and value is self._from_setup.get(place))


@dataclass
class _Unsavable:
    """Stands for an attribute that a copy would not restore, so that the saver warns of it."""

    attribute: str


def _leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if type(value) in _CONTAINERS:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, (*place, key))
    else:
        yield place, value


def _make_single(task: type[MujocoTask], **settings: Any) -> SingleMujocoEnv:
    return SingleMujocoEnv(task.make_vec(1, **settings))
