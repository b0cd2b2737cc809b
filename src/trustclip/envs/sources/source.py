"""How to make an env: from an id, a function or a ready one. `loop.envs` owns what is made."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import gymnasium as gym
from gymnasium.vector import VectorEnv

from trustclip.backends.cpu.threads import thread_count
from trustclip.envs.adapters.base import Adapter, Description
from trustclip.envs.sources.making import WrapperSpec, adapted, import_for, is_env, make_env
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig

EnvLike: TypeAlias = str | Callable[..., Any] | VectorEnv[Any, Any, Any] | gym.Env[Any, Any]

_MOST_PYTHON_ENVS = 16_384
_MOST_WORKERS = 1024
_SIZE_ARGUMENTS = ("num_envs", "n_envs")  # Gymnasium's and Stable-Baselines3's


@dataclass(frozen=True, eq=False)
class EnvSource:
    """An env as the user gave it, with the settings that say how it is made."""

    env: EnvLike
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperSpec] = ()
    in_workers: bool = False
    n_workers: int | Literal["auto"] | None = None
    """If `in_workers`. None gives each env a worker of its own."""
    info_keys: Sequence[str] = ()
    agent_index: bool = False
    size_argument: str | None = None
    """The argument that tells the env's class or function how many envs to hold, if it has one."""
    first_size: int = 1
    """How many it is told when the first is made, for the description."""

    def __post_init__(self) -> None:
        if self.is_ready and (self.kwargs or self.wrappers or self.in_workers):
            raise UsageError(
                "env_kwargs, env_wrapper, n_workers and async_envs need an env id or a function"
            )
        if not (self.is_ready or isinstance(self.env, str) or callable(self.env)):
            raise UsageError(f"env must be an id, a function or a VectorEnv, not {self.env!r}")

    @classmethod
    def from_config(cls, env: EnvLike, config: PPOConfig, loading: bool = False) -> Self:
        """When `loading`, a ready env stands in for a saved one, and has its options already."""
        make = partial(cls, env, info_keys=config.info_keys, agent_index=config.agent_index)
        if loading and is_env(env):
            return make()
        in_workers = config.async_envs or config.n_workers is not None
        source = make(config.env_kwargs, config.env_wrapper, in_workers, config.n_workers)
        if not source.is_ready and (name := _size_argument(env, config)):
            return replace(source, size_argument=name, first_size=config.n_envs)
        return source

    @property
    def is_ready(self) -> bool:
        """Whether this is one existing env, of which no more can be made."""
        return is_env(self.env)

    def maker(self, batch_size: int = 1) -> Callable[[], Adapter]:
        """A function that makes one env, or one batch. A worker can be sent it."""
        if self.is_ready:
            return partial(adapted, self.env)
        if isinstance(self.env, str):
            import_for(self.env)  # once here, and not again in each forked worker
        size = {self.size_argument: batch_size} if self.size_argument else {}
        return partial(make_env, self.env, {**self.kwargs, **size}, self.wrappers, batch_size)

    def fixed_size(self, found: Description) -> int | None:
        """The number of envs, if the env leaves no choice."""
        size = None if isinstance(self.env, str) or self.size_argument else found.batch_size
        return size or (1 if self.is_ready else None)

    def count_workers(self, found: Description, n_envs: int) -> int:
        """How many processes step `n_envs` envs, or 0. Too many of either are refused."""
        if found.batch_size:
            # A compiled env steps in less time than it takes to tell a worker to, so it gets none.
            if self.in_workers and not found.is_compiled:
                raise UsageError("n_workers and async_envs need single envs, not a VectorEnv")
            return 0
        if n_envs > _MOST_PYTHON_ENVS:
            raise UsageError(
                f"n_envs is {n_envs:,}, but only a VectorEnv or a compiled env may have more "
                f"than {_MOST_PYTHON_ENVS:,}"
            )
        if not self.in_workers:
            return 0
        wanted = usable_cores() if self.n_workers == "auto" else self.n_workers
        n_workers = min(n_envs, wanted or n_envs)
        if n_workers > _MOST_WORKERS:
            raise UsageError(
                f"{n_workers:,} worker processes are more than {_MOST_WORKERS:,}: "
                "set n_workers to auto, or to a smaller number"
            )
        return n_workers


def usable_cores() -> int:
    import joblib  # slow to import, but it knows of affinity and of a container's quota

    return min(int(joblib.cpu_count()), thread_count())


def _size_argument(maker: Any, config: PPOConfig) -> str | None:
    """The argument that gets `n_envs`. A size that the user gave in another way stands."""
    if not callable(maker) or (isinstance(maker, type) and issubclass(maker, gym.Env)):
        return None
    given = {*config.env_kwargs, *(maker.keywords if isinstance(maker, partial) else ())}
    for name, parameter in inspect.signature(maker).parameters.items():
        is_wanted = parameter.default is parameter.empty or "n_envs" in config.model_fields_set
        if name in _SIZE_ARGUMENTS and name not in given and is_wanted:
            return name
    return None
