"""Where envs come from: an id, a function or a ready env. This picks their driver."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from trustclip.envs.adapters.gymnasium import SerialDriver
from trustclip.envs.adapters.pettingzoo.driver import GameDriver
from trustclip.envs.adapters.pettingzoo.seating import Seating, is_game, shared_space
from trustclip.envs.adapters.sb3 import Sb3VectorEnv
from trustclip.envs.adapters.vector import VectorDriver
from trustclip.envs.compiled.driver import CompiledDriver
from trustclip.envs.compiled.vector import CompiledVectorEnv
from trustclip.envs.drivers import Driver
from trustclip.envs.episodes import DEFAULT_INFO_KEYS
from trustclip.envs.identity import identity_of
from trustclip.envs.making import (
    WrapperSpec,
    as_gymnasium,
    game_spec,
    is_env,
    make_by_id,
    make_env,
    make_game,
)
from trustclip.envs.saving import layers_of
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
    """Its drivers close the envs that were made for them, and never a user's ready one."""

    env: EnvLike
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperSpec] = ()
    in_workers: bool = False
    n_workers: int | Literal["auto"] | None = None
    """If `in_workers`. None gives each env a worker of its own."""
    info_keys: Sequence[str] = DEFAULT_INFO_KEYS
    agent_index: bool = False
    _probe: Any = field(default=None, init=False)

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
        if loading and is_env(env):
            return cls(env, info_keys=config.info_keys, agent_index=config.agent_index)
        in_workers = config.async_envs or config.n_workers is not None
        return cls(
            env,
            config.env_kwargs,
            config.env_wrapper,
            in_workers,
            config.n_workers,
            config.info_keys,
            config.agent_index,
        )

    @property
    def is_ready(self) -> bool:
        """Whether this is one existing env, of which no more can be made."""
        return is_env(self.env)

    @property
    def is_compiled(self) -> bool:
        self.probe()
        return isinstance(self._probe, CompiledVectorEnv)

    def seating(self, critic_state: bool = False) -> Seating | None:
        """None unless the envs are PettingZoo's."""
        env = self._made_probe()
        seating = Seating.of(env, self.agent_index, critic_state) if is_game(env) else None
        if critic_state:
            self.close_probe()  # it was reset for its state, and so is no longer like a new one
        return seating

    def render_modes(self) -> list[str]:
        """The modes in which a single env of this kind can draw itself."""
        if self.is_compiled:
            return ["rgb_array"] if self._probe.definition.render else []
        return list(getattr(self._probe, "metadata", {}).get("render_modes", []))

    def _made_probe(self) -> Any:
        if self._probe is None:
            self._probe = as_gymnasium(self.env) if self.is_ready else self.make_one()
        return self._probe

    def probe(self) -> tuple[Space, Space, int | None]:
        """The observation and action spaces, and the number of envs where that is fixed."""
        env = self._made_probe()
        if seating := self.seating():
            observation_space = seating.policy_space(shared_space(env, "observation"))
            return observation_space, shared_space(env, "action"), 1 if self.is_ready else None
        if not isinstance(env, VectorEnv):
            return env.observation_space, env.action_space, 1 if self.is_ready else None
        n_envs = None if isinstance(self.env, str) else env.num_envs
        return env.single_observation_space, env.single_action_space, n_envs

    def identity(self) -> dict[str, str]:
        self.probe()
        return identity_of(self._probe.unwrapped if is_game(self._probe) else self._probe)

    def close_probe(self) -> None:
        if self._probe is not None and not self.is_ready:
            self._probe.close()
        self._probe = None

    def make_one(self) -> Any:
        return make_env(self.env, self.kwargs, self.wrappers)  # type: ignore[arg-type]

    def open(
        self, n_envs: int, encoder: ObservationEncoder, codec: ActionCodec, state_size: int = 0
    ) -> Driver:
        """A driver of `n_envs` envs, or of as many as a ready vector env has.

        With a `state_size`, it also reads each game's `state()`.
        """
        observation_space, action_space, fixed_size = self.probe()
        _refuse_other_space("observation", observation_space, encoder.space)
        _refuse_other_space("action", action_space, codec.space)
        _warn_if_self_normalising(self._probe)
        make_driver: Callable[..., Driver] = SerialDriver
        if seating := self.seating():
            seating = replace(seating, state_size=state_size)
            make_driver = partial(GameDriver, seating=seating)
        make_driver = partial(make_driver, encoder=encoder, codec=codec, info_keys=self.info_keys)
        with contextlib.ExitStack() as made:
            if isinstance(self._probe, VectorEnv):
                driver = self._vector_driver(fixed_size or n_envs, encoder, codec, made)
            elif n_envs > _MOST_PYTHON_ENVS:
                raise UsageError(
                    f"n_envs is {n_envs:,}, but only a VectorEnv or a compiled env may have more "
                    f"than {_MOST_PYTHON_ENVS:,}"
                )
            elif self.in_workers:
                driver = self._worker_driver(n_envs, make_driver, encoder, codec, seating)
            else:
                driver = make_driver(self._single_envs(fixed_size or n_envs, made))
            driver.on_close.push(made.pop_all())
        return driver

    def _take_probe(self, made: contextlib.ExitStack) -> Any:
        env, self._probe = self._probe, None
        if not self.is_ready:
            made.callback(env.close)
        return env

    def _single_envs(self, n_envs: int, made: contextlib.ExitStack) -> list[Any]:
        envs = [self._take_probe(made)]
        for _ in range(n_envs - 1):
            envs.append(self.make_one())
            made.callback(envs[-1].close)
        _refuse_repeats(envs)
        return envs

    def _vector_driver(
        self,
        n_envs: int,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        made: contextlib.ExitStack,
    ) -> Driver:
        # A compiled env steps in less time than it takes to tell a worker to, so it gets none.
        if self.in_workers and not self.is_compiled:
            raise UsageError("n_workers and async_envs need single envs, not a VectorEnv")
        if isinstance(self.env, str):
            self.close_probe()
            self._probe = make_by_id(self.env, n_envs, self.kwargs)
        env = self._take_probe(made)
        # Stepping a plain list of envs directly is faster, and no autoreset overwrites anything.
        if type(env) in (SyncVectorEnv, Sb3VectorEnv) and env.envs:
            _refuse_repeats(env.envs)
            return SerialDriver(env.envs, encoder, codec, self.info_keys)
        if type(env) is CompiledVectorEnv and encoder.dtype == np.float32:
            return CompiledDriver(env, encoder, codec)
        return VectorDriver(env, encoder, codec, self.info_keys)

    def _worker_driver(
        self,
        n_envs: int,
        make_driver: Callable[..., Driver],
        encoder: ObservationEncoder,
        codec: ActionCodec,
        seating: Seating | None,
    ) -> Driver:
        from trustclip.envs.workers.driver import WorkerDriver

        n_workers = min(n_envs, _cores() if self.n_workers == "auto" else self.n_workers or n_envs)
        if n_workers > _MOST_WORKERS:
            raise UsageError(
                f"{n_workers:,} worker processes are more than {_MOST_WORKERS:,}: "
                "set n_workers to auto, or to a smaller number"
            )
        first = self._probe
        self.close_probe()
        if n_envs > 1:  # in workers, each would have a copy of the one env, and nobody could tell
            with contextlib.closing(self.make_one()) as second:
                _refuse_repeats([first, second])
        env_id = getattr(getattr(first.unwrapped, "spec", None), "id", None)
        imported = isinstance(self.env, str) and ":" in self.env
        registered = (
            {env_id: gym.registry[env_id]} if env_id in gym.registry and not imported else {}
        )
        maker: Any = self.env
        if seating and isinstance(maker, str):  # a new process may lack the id
            maker = partial(make_game, game_spec(maker))
        make = partial(make_env, maker, self.kwargs, self.wrappers, registered)
        name = env_id or type(first.unwrapped).__name__
        return WorkerDriver(make, make_driver, name, n_envs, n_workers, encoder, codec, seating)


def _cores() -> int:
    import joblib  # slow to import, but it knows of affinity and of a container's quota

    return int(joblib.cpu_count())


def _refuse_other_space(role: str, found: Space, expected: Space) -> None:
    if not same_layout(found, expected, role):
        raise UsageError(f"the env's {role} space is {found}, but the agent's is {expected}")


def _refuse_repeats(envs: Sequence[Any]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise UsageError(
            f"the env function gave the same {type(envs[0].unwrapped).__name__} twice: it must "
            "make a new env each time it is called"
        )


def _warn_if_self_normalising(env: Any) -> None:
    layers = env.layers if isinstance(env, Sb3VectorEnv) else layers_of(env)
    for name in {type(layer).__name__ for layer in layers} & _SELF_NORMALISING:
        warnings.warn(
            f"{name} changes the returns shown or keeps statistics that are not saved and "
            "start afresh in evaluation: use the normalize setting instead",
            stacklevel=1,
        )
