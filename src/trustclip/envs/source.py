"""Where envs come from: an id, a function or a ready env."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import gymnasium as gym
from gymnasium.vector import VectorEnv

from trustclip.envs.adapters.base import Adapter
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.checks import refuse_repeats
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.making import WrapperSpec, adapted, is_env, make_env
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Space, same_layout
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig

EnvLike: TypeAlias = str | Callable[..., Any] | VectorEnv[Any, Any, Any] | gym.Env[Any, Any]

_MOST_PYTHON_ENVS, _MOST_WORKERS = 16_384, 1024
_SELF_NORMALISING = {"NormalizeObservation", "NormalizeReward", "VecNormalize"}


@dataclass
class EnvSource:
    """Makes envs and their driver, which closes them. It never closes a user's ready env."""

    env: EnvLike
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperSpec] = ()
    in_workers: bool = False
    n_workers: int | Literal["auto"] | None = None
    """If `in_workers`. None gives each env a worker of its own."""
    info_keys: Sequence[str] = ()
    agent_index: bool = False
    _probe: Adapter | None = field(default=None, init=False)
    """The env that was made to learn what they are like. It becomes a driver's first env."""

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
        return make(config.env_kwargs, config.env_wrapper, in_workers, config.n_workers)

    @property
    def is_ready(self) -> bool:
        """Whether this is one existing env, of which no more can be made."""
        return is_env(self.env)

    @property
    def is_compiled(self) -> bool:
        return self._adapter().is_compiled

    def seating(self, critic_state: bool = False) -> Seating | None:
        """None unless the envs have several agents."""
        seating = self._adapter().seating(self.agent_index, critic_state)
        if critic_state:
            self.close_probe()  # it was reset for its state, and so is no longer like a new one
        return seating

    def render_modes(self) -> list[str]:
        return self._adapter().render_modes()

    def identity(self) -> dict[str, str]:
        return self._adapter().identity()

    def probe(self) -> tuple[Space, Space, int | None]:
        """The policy's observation and action spaces, and the number of envs if that is fixed."""
        adapter = self._adapter()
        observation_space, action_space = adapter.spaces()
        if seating := self.seating():
            observation_space = seating.policy_space(observation_space)
        if adapter.is_batch and not isinstance(self.env, str):
            return observation_space, action_space, adapter.env.num_envs
        return observation_space, action_space, 1 if self.is_ready else None

    def close_probe(self) -> None:
        if self._probe is not None and not self.is_ready:
            self._probe.env.close()
        self._probe = None

    def open(
        self, n_envs: int, encoder: ObservationEncoder, codec: ActionCodec, state_size: int = 0
    ) -> Driver:
        """A driver of `n_envs` envs, or of as many as a ready vector env has.

        With a `state_size`, it also reads each game's `state()`.
        """
        adapter, seating = self._adapter(), self.seating()
        observation_space, action_space, fixed_size = self.probe()
        _refuse_other_space("observation", observation_space, encoder.space)
        _refuse_other_space("action", action_space, codec.space)
        _warn_if_self_normalising(adapter)
        seating = replace(seating, state_size=state_size) if seating else None
        config = DriverConfig(encoder, codec, self.info_keys, seating)
        if adapter.is_batch:
            # A compiled env steps in less time than it takes to tell a worker to, so it gets none.
            if self.in_workers and not adapter.is_compiled:
                raise UsageError("n_workers and async_envs need single envs, not a VectorEnv")
            if fixed_size is None:
                self.close_probe()
                self._probe = self._make(n_envs)
            return self._open_here(1, config)
        if n_envs > _MOST_PYTHON_ENVS:
            raise UsageError(
                f"n_envs is {n_envs:,}, but only a VectorEnv or a compiled env may have more "
                f"than {_MOST_PYTHON_ENVS:,}"
            )
        if self.in_workers:
            return self._open_in_workers(n_envs, config)
        return self._open_here(fixed_size or n_envs, config)

    def _adapter(self) -> Adapter:
        if self._probe is None:
            self._probe = adapted(self.env) if self.is_ready else self._make()
        return self._probe

    def _make(self, n_envs: int = 1) -> Adapter:
        return make_env(self.env, self.kwargs, self.wrappers, n_envs)

    def _open_here(self, n_objects: int, config: DriverConfig) -> Driver:
        first, self._probe = self._adapter(), None
        with contextlib.ExitStack() as made:
            envs = []
            for index in range(n_objects):
                envs.append(self._make().env if index else first.env)
                if not self.is_ready:
                    made.callback(envs[-1].close)
            refuse_repeats(envs)
            driver = first.driver(envs, config)
            driver.on_close.push(made.pop_all())
        return driver

    def _open_in_workers(self, n_envs: int, config: DriverConfig) -> Driver:
        from trustclip.envs.workers.driver import WorkerDriver

        n_workers = min(n_envs, _cores() if self.n_workers == "auto" else self.n_workers or n_envs)
        if n_workers > _MOST_WORKERS:
            raise UsageError(
                f"{n_workers:,} worker processes are more than {_MOST_WORKERS:,}: "
                "set n_workers to auto, or to a smaller number"
            )
        first = self._adapter()
        self.close_probe()
        if n_envs > 1:  # in workers, each would have a copy of the one env, and nobody could tell
            with contextlib.closing(self._make().env) as second:
                refuse_repeats([first.env, second])
        env_id = getattr(getattr(first.env.unwrapped, "spec", None), "id", None)
        imported = isinstance(self.env, str) and ":" in self.env
        specs = {env_id: gym.registry[env_id]} if env_id in gym.registry and not imported else {}
        maker = first.maker_for_workers(self.env)
        make = partial(make_env, maker, self.kwargs, self.wrappers, registered=specs)
        name = env_id or type(first.env.unwrapped).__name__
        return WorkerDriver(make, name, n_envs, n_workers, config)


def _cores() -> int:
    import joblib  # slow to import, but it knows of affinity and of a container's quota

    return int(joblib.cpu_count())


def _refuse_other_space(role: str, found: Space, expected: Space) -> None:
    if not same_layout(found, expected, role):
        raise UsageError(f"the env's {role} space is {found}, but the agent's is {expected}")


def _warn_if_self_normalising(adapter: Adapter) -> None:
    for name in {type(layer).__name__ for layer in adapter.layers()} & _SELF_NORMALISING:
        warnings.warn(
            f"{name} changes the returns shown or keeps statistics that are not saved and "
            "start afresh in evaluation: use the normalize setting instead",
            stacklevel=1,
        )
