"""EnvPool, which steps its envs on threads of its own: a ready pool, or the id `envpool/NAME`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from trustclip.backends.cpu.threads import OPENMP_LIMIT
from trustclip.backends.tensors import Array
from trustclip.envs import checks
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.adapters.batched import BatchDriver
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.spaces.tree import Space
from trustclip.errors import UsageError, require_extra

PREFIX = "envpool/"
LEGAL_ACTIONS = "legal_action_mask"
_OUR_SETTINGS = {"num_envs": "n_envs", "batch_size": "n_envs", "seed": "seed", "env_seed": "seed"}
_NOT_THE_TASK = {*_OUR_SETTINGS, "num_threads", "thread_affinity_offset", "base_path"}


class UnseededPool:
    """A pool takes its seed when it is made. So an id gives this, and the driver makes the pool."""

    def __init__(self, task: str, n_envs: int, kwargs: Mapping[str, Any]) -> None:
        require_extra("envpool", PREFIX + task, "envpool")
        import envpool

        if task not in envpool.list_all_envs():
            raise ValueError("EnvPool has no such task: see envpool.list_all_envs()")
        for name in _OUR_SETTINGS.keys() & kwargs:
            raise ValueError(f"set {_OUR_SETTINGS[name]}, and leave {name} out of env_kwargs")
        self.task = task
        self.num_envs = n_envs
        self.kwargs = {**kwargs, "num_envs": n_envs}
        if OPENMP_LIMIT:  # by default, a pool has a thread for each core
            self.kwargs.setdefault("num_threads", min(OPENMP_LIMIT, n_envs))
        try:
            self.spec = envpool.make_spec(task, **self.kwargs)
        except (AssertionError, TypeError) as error:  # their messages list all of C++'s types
            raise ValueError(f"EnvPool refuses the env_kwargs {checks.shown(kwargs)}") from error

    def seeded(self, seed: int) -> Any:
        import envpool

        # Env i gets this seed plus i, which must fit in 32 bits with a sign.
        seed %= 2**31 - self.num_envs
        with _quiet_about_bounds():
            pool = envpool.make_gymnasium(self.task, seed=seed, **self.kwargs)
            _ = pool.observation_space  # or its first reset would make it
        return pool


@contextmanager
def _quiet_about_bounds() -> Iterator[None]:
    """Gymnasium warns of the type of EnvPool's own bounds, which no user can change."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        yield


def _with_zero(space: Space) -> Space:
    """ViZDoom's buttons start at the least number above 0, and are released only by 0 itself."""
    if isinstance(space, spaces.Box) and (space.low == np.finfo(float).tiny).all():
        return spaces.Box(0, np.inf, space.shape, np.float64)
    return space


class EnvPoolAdapter(Adapter):
    """A synchronous pool of single-player envs."""

    is_batch = True
    has_alike_envs = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._config = config = env.spec.config
        if not hasattr(env, "num_envs"):
            raise UsageError("this pool has dm_env's interface: make it with make_gymnasium")
        if config.batch_size not in (0, config.num_envs):
            raise UsageError("this pool is asynchronous: make it with no batch_size")
        if config.max_num_players > 1:
            raise UsageError("EnvPool's envs of several players are not supported: use PettingZoo")

    @staticmethod
    def accepts(thing: Any) -> bool:
        is_pool = any(kind.__module__ == "envpool.python.envpool" for kind in type(thing).__mro__)
        return is_pool or isinstance(thing, UnseededPool)

    @staticmethod
    def make(env_id: str, n_envs: int, kwargs: Mapping[str, Any]) -> Any:
        name = env_id.rpartition(":")[2]
        is_ours = name.startswith(PREFIX)
        return UnseededPool(name.removeprefix(PREFIX), n_envs, kwargs) if is_ours else None

    def spaces(self) -> tuple[Space, Space]:
        with _quiet_about_bounds():
            return self.env.spec.observation_space, _with_zero(self.env.spec.action_space)

    def identity(self) -> dict[str, str]:
        task = {k: str(v) for k, v in self._config._asdict().items() if k not in _NOT_THE_TASK}
        return {"its id": "", "its class": type(self.env.spec).__name__.removesuffix("Spec")} | task

    def render_modes(self) -> list[str]:
        return ["rgb_array"]

    def time_limit(self) -> int:
        return int(self._config.max_episode_steps)

    def close(self) -> None:
        if not isinstance(self.env, UnseededPool):
            self.env.close()

    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        return EnvPoolDriver(self.env, config)


class EnvPoolDriver(BatchDriver):
    """A pool spends an env's next step on its reset. Those envs take that step at once, alone.

    Its `reset` would not do: after a lost life, that starts a new game.
    """

    def __init__(self, env: Any, config: DriverConfig) -> None:
        super().__init__(env, config)
        self._unseeded = env if isinstance(env, UnseededPool) else None
        # An Atari game may clip its rewards, and end an episode at each lost life.
        self._is_atari = {"info:reward", "info:terminated"} <= env.spec.state_array_spec.keys()
        self._scores, self._lengths = np.zeros((2, self.n_envs))
        self._has_masks = "info:" + LEGAL_ACTIONS in env.spec.state_array_spec

    def reset(self, seed: int | None) -> None:
        if isinstance(self.env, UnseededPool):
            self.env = self.env.seeded(int(seed or 0))
        self._scores[:] = self._lengths[:] = 0
        self._forget_ends()
        self._expect_masks(self._has_masks or bool(self.codec.mask_columns))
        with checks.calling("reset"):
            observations, info = self.env.reset()
            self._read(observations, info, slice(None))

    def step(self, actions: Array) -> None:
        self._n_steps += 1
        with checks.calling("step"):
            result = self.env.step(self.codec.batch(actions))
            observations, self.rewards[:], self.terminated[:], self.truncated[:], info = result
            self._read(observations, info, slice(None))
            self._tally([info])
            if self._is_atari:
                self._scores += info["reward"]
                self._lengths += 1
            if not len(ended := np.flatnonzero(self.terminated | self.truncated)):
                return
            self.final_observations[ended] = self.observations[ended]
            if self._is_atari:
                self._note_games(ended, info)
            else:
                self._note_ends(ended, [info])
            observations, *_, info = self.env.step(self.codec.batch(actions[ended]), ended)
            self._read(observations, info, ended)

    def _note_games(self, ended: Array, info: Mapping[str, Any]) -> None:
        is_over = (info["terminated"][ended] != 0) | self.truncated[ended]
        self._note_ends(ended, [info], is_over, self._scores[ended], self._lengths[ended])
        self._scores[ended[is_over]] = self._lengths[ended[is_over]] = 0

    def _read(self, batch: Any, info: Mapping[str, Any], envs: Array | slice) -> None:
        """A pool answers for the `envs` that it was asked about, in that order."""
        self.encoder.write_batch(self._leaves(batch, len(info["env_id"])), self.observations, envs)
        if self.masks is not None and self._has_masks:
            self.masks[envs] = info[LEGAL_ACTIONS]
        elif self.masks is not None:
            self.masks[envs] = self.observations[:, self.codec.mask_columns][envs]

    def recorded_scores(self) -> dict[int, float]:
        return dict(enumerate(self._scores.tolist())) if self._is_atari else {}

    def env_to_draw(self) -> Any:
        return _FirstEnv(self)

    def close(self) -> None:
        self.env = self._unseeded or self.env  # a pool's threads end only when it is dropped
        super().close()


class _FirstEnv:
    """A pool draws a batch of pictures. This draws one, as a Gymnasium env does."""

    def __init__(self, driver: EnvPoolDriver) -> None:
        self._driver = driver
        self.unwrapped = self
        env = driver.env
        is_made = not isinstance(env, UnseededPool)
        self.render_mode = env.render_mode if is_made else env.kwargs.get("render_mode")

    def render(self) -> Any:
        return self._driver.env.render(0)[0]
