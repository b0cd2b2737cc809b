"""A `MujocoTask`, given as it is or in its own `VectorEnv`."""

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs import checks
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.adapters.batched import BatchDriver
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.mujoco.episodes import Episodes
from trustclip.envs.mujoco.task import MujocoTask
from trustclip.envs.mujoco.vector import MujocoVectorEnv
from trustclip.envs.spaces.tree import Space
from trustclip.settings.stored import to_plain

_LOGGED = "reward/"
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples, modulo 1, scatter evenly


class MujocoAdapter(Adapter):
    """A batch of MuJoCo simulations, which steps on threads of its own."""

    is_batch = True
    has_single_form = True
    can_blow_up = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._episodes: Episodes = env._episodes if isinstance(env, MujocoTask) else env.episodes
        self._task = self._episodes.task
        self.has_alike_envs = self._task.has_alike_envs

    @staticmethod
    def accepts(thing: Any) -> bool:
        return isinstance(thing, MujocoTask | MujocoVectorEnv)

    @staticmethod
    def make(env_id: str, n_envs: int, kwargs: Mapping[str, Any]) -> Any:
        spec = gym.registry.get(name := env_id.rpartition(":")[2])
        owner = spec and getattr(spec.vector_entry_point, "__self__", None)
        is_task = isinstance(owner, type) and issubclass(owner, MujocoTask)
        return gym.make_vec(name, n_envs, **kwargs) if is_task else None

    def spaces(self) -> tuple[Space, Space]:
        return self._episodes.spaces

    def identity(self) -> dict[str, str]:
        spec, kind = getattr(self.env, "spec", None), type(self._task)
        settings = {"max_episode_steps": kind.max_episode_steps, **self._episodes.settings}
        return {"its id": spec.id if spec else "", "its class": kind.__name__} | {
            name: f"{to_plain(value)!s:.200}" for name, value in settings.items()
        }

    def render_modes(self) -> list[str]:
        return []  # the driver draws without being asked

    def time_limit(self) -> int:
        return int(self._task.max_episode_steps)

    def close(self) -> None:
        self._task.sim.close_renderer()

    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        return MujocoDriver(self._episodes, config)


class MujocoDriver(BatchDriver):
    """In training, the first episodes are cut at different steps, and count in no score.

    Otherwise every rollout would show the same part of all the episodes.
    """

    def __init__(self, episodes: Episodes, config: DriverConfig) -> None:
        super().__init__(episodes.task, config)
        self._task_episodes = episodes
        self._limits = np.zeros(self.n_envs, np.int64)
        """The step at which each env's episode will be cut."""
        self._moving: Array | None = None
        """Once an evaluation's first episode has ended, the envs that are still playing."""
        self._term_sums = defaultdict[str, Array](partial(np.zeros, self.n_envs))
        self._n_summed = 0
        self._has_warned = False

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        """The terms are logged once a rollout, since a small batch feels each call of NumPy."""
        self._term_sums.clear()
        self._n_summed = 0
        with super().playing():
            yield
        for name, sums in self._term_sums.items():
            self.numbers.average(f"{_LOGGED}{name}", sums.sum() / max(self._n_summed, 1))

    def reset(self, seed: int | None) -> None:
        self._forget_ends()
        self._moving = None
        self._limits[:] = limit = self.env.max_episode_steps
        if not self._evaluating:  # the first env's episode is whole, for films
            order = np.arange(self.n_envs)
            if not self.env.has_alike_envs:  # or the first scores would be of the last rows alone
                order = np.argsort(order * _GOLDEN_RATIO % 1)
            self._limits -= order * limit // self.n_envs
        self._expect_masks(bool(self.codec.mask_columns))
        with checks.calling("observe"):
            self._read(self._task_episodes.start(seed))

    def step(self, actions: Array) -> None:
        try:
            self._step(actions)
        except (Exception, SystemExit):
            with checks.calling("observe"):  # entering this would slow every step
                raise

    def _step(self, actions: Array) -> None:
        self._n_steps += 1
        episodes = self._task_episodes
        results = episodes.step(self.codec.batch(actions), self._moving)
        observations, self.rewards[:], self.terminated[:] = results
        self._read(observations)
        np.greater_equal(self.env.steps, self._limits, self.truncated)
        terms = episodes.terms if episodes.blown_up is None else self._drop(episodes.blown_up)
        for name, term in terms.items():
            self._term_sums[name] += term
        self._n_summed += self.n_envs
        if self._moving is not None:
            self.terminated &= self._moving
            self.truncated &= self._moving
            self.rewards[~self._moving] = 0
        if self._tallies:
            self._tally([episodes.info()])
        if np.count_nonzero(ended := self.terminated | self.truncated):
            self._end(ended)

    def _read(self, observations: Any, envs: Array | slice = slice(None)) -> None:
        if self.encoder.is_box and getattr(observations, "shape", ()) == self.observations.shape:
            self.observations[envs] = observations[envs]
            return
        leaves = [leaf[envs] for leaf in self._leaves(observations)]
        self.encoder.write_batch(leaves, self.observations, envs)
        if self.masks is not None:
            self.masks[...] = self.observations[:, self.codec.mask_columns] != 0

    def _drop(self, blown_up: Array) -> dict[str, Array]:
        """Have the screen skip these envs' step, and their episodes. Gives the others' terms."""
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a simulation of {type(self.env).__name__} blew up, so its step has a reward of "
                "NaN and its episode restarts. If that is frequent, shorten the model's timestep, "
                "and check that act writes no NaN",
                stacklevel=1,
            )
        self.rewards[blown_up] = math.nan
        self.terminated[blown_up], self.truncated[blown_up] = False, True
        self._n_summed -= len(blown_up)
        is_sound, terms = ~np.isnan(self.rewards), self._task_episodes.terms
        return {name: np.where(is_sound, term, 0) for name, term in terms.items()}

    def _end(self, ended: Array) -> None:
        envs, limit = np.flatnonzero(ended), self.env.max_episode_steps
        self.final_observations[envs] = self.observations[envs]
        whole = self.terminated[envs] | (self._limits[envs] >= limit)
        self._note_ends(envs, [self._task_episodes.info()], whole)
        self._restart_tallies(envs)
        self._limits[envs] = limit
        if self._evaluating:
            # A reset would draw random numbers, and so change the episodes of the other envs.
            self._moving = ~ended if self._moving is None else self._moving & ~ended
        else:
            self._read(self._task_episodes.restart(envs), envs)

    def env_to_draw(self) -> Any:
        return _FirstEnv(self.env)

    def close(self) -> None:
        self.env.sim.close_renderer()
        super().close()

    def save_state(self) -> Any:
        saved = super().save_state()
        return saved and saved | {"limits": self._limits.copy()}

    def load_state(self, state: Any) -> bool:
        if is_restored := super().load_state(state):
            self._limits[:] = state["limits"]
        return is_restored


class _FirstEnv:
    """Draws one env of a task."""

    render_mode = "rgb_array"

    def __init__(self, task: MujocoTask) -> None:
        self._task = task
        self.metadata = {"render_fps": 1 / task.dt}

    def render(self) -> Any:
        return self._task.sim.picture(0, self._task.camera)
