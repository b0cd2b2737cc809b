"""Makes envs from an id, a function or a ready env, and picks their driver."""

import importlib
import pkgutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from trustclip.envs.actions import ActionCodec
from trustclip.envs.compiled.driver import CompiledDriver
from trustclip.envs.compiled.vector import CompiledVectorEnv, VectorEntryPoint
from trustclip.envs.drivers import Driver, SerialDriver, VectorDriver
from trustclip.envs.observations import ObservationEncoder
from trustclip.envs.saving import layers_of
from trustclip.envs.spaces import Space, same_layout
from trustclip.envs.workers import WorkerDriver, Workers
from trustclip.errors import UsageError

EnvLike: TypeAlias = str | Callable[..., Any] | VectorEnv[Any, Any, Any] | gym.Env[Any, Any]
WrapperSpec: TypeAlias = str | Mapping[str, Mapping[str, Any]]

# Packages that register their envs only once imported: a mark in the id, the module, its PyPI name.
_REGISTERING_PACKAGES = [
    ("MiniGrid-", "minigrid", "minigrid"),
    ("ALE/", "ale_py", "ale-py"),
    ("NoFrameskip-", "ale_py", "ale-py"),
]
_WRAPPER_MODULES = ("", "gymnasium.wrappers", "minigrid.wrappers")
_SELF_NORMALISING = {"NormalizeObservation", "NormalizeReward"}


def _split_wrapper(spec: WrapperSpec) -> tuple[str, str, Mapping[str, Any]]:
    """(module, class, keyword arguments)."""
    name, kwargs = (spec, {}) if isinstance(spec, str) else next(iter(spec.items()))
    module, _, attribute = name.replace(":", ".").rpartition(".")
    return module, attribute, kwargs


def imports_named(env_id: str | None, wrappers: Sequence[WrapperSpec]) -> list[str]:
    """The modules that making this env would import only because its description names them."""
    modules = [_split_wrapper(spec)[0] for spec in wrappers]
    named = [module for module in modules if module not in _WRAPPER_MODULES]
    return [env_id.partition(":")[0], *named] if env_id and ":" in env_id else named


def import_named(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import {name}: {error}") from error


@dataclass
class EnvSource:
    """Where envs come from. It closes the ones that it made, and never a user's ready one."""

    env: EnvLike
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperSpec] = ()
    in_workers: bool = False
    _probe: Any = None
    _made: dict[Driver, Sequence[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.is_ready and (self.kwargs or self.wrappers or self.in_workers):
            raise UsageError("env_kwargs, env_wrapper and async_envs need an env id or a function")
        if not (self.is_ready or isinstance(self.env, str) or callable(self.env)):
            raise UsageError(f"env must be an id, a function or a VectorEnv, not {self.env!r}")

    @property
    def is_ready(self) -> bool:
        """Whether this is one existing env, of which no more can be made."""
        return isinstance(self.env, VectorEnv | gym.Env)

    @property
    def is_compiled(self) -> bool:
        self.probe()
        return isinstance(self._probe, CompiledVectorEnv)

    def render_modes(self) -> list[str]:
        """The modes in which a single env of this kind can draw itself."""
        if self.is_compiled:
            return ["rgb_array"] if self._probe.definition.render else []
        return list(self._probe.metadata.get("render_modes", []))

    def probe(self) -> tuple[Space, Space, int | None]:
        """The observation and action spaces, and the number of envs where that is fixed."""
        if self._probe is None:
            self._probe = self.env if self.is_ready else self.make_one()
        env = self._probe
        if not isinstance(env, VectorEnv):
            return env.observation_space, env.action_space, 1 if self.is_ready else None
        n_envs = None if isinstance(self.env, str) else env.num_envs
        return env.single_observation_space, env.single_action_space, n_envs

    def open(self, n_envs: int, encoder: ObservationEncoder, codec: ActionCodec) -> Driver:
        """A driver of `n_envs` envs, or of as many as a ready vector env has."""
        *found, fixed_size = self.probe()
        for role, space, expected in zip(
            ("observation", "action"), found, (encoder.space, codec.space), strict=True
        ):
            if not same_layout(space, expected, bounds_matter=role == "action"):
                raise UsageError(
                    f"the env's {role} space is {space}, but the agent's is {expected}"
                )
        first, self._probe = self._probe, None
        for name in {type(layer).__name__ for layer in layers_of(first)} & _SELF_NORMALISING:
            warnings.warn(
                f"{name} changes the returns shown or keeps statistics that are not saved and "
                "start afresh in evaluation: use the normalize setting instead",
                stacklevel=1,
            )
        if isinstance(first, VectorEnv):
            if self.in_workers or self.wrappers:
                raise UsageError("env_wrapper and async_envs need single envs, not a VectorEnv")
            if fixed_size is None:
                first.close()
                first = self._make_by_id(n_envs)
            driver, envs = _vector_driver(first, encoder, codec), [first]
        elif self.in_workers:
            first.close()
            workers = Workers(EnvSource(self.env, self.kwargs, self.wrappers).make_one, n_envs)
            driver, envs = WorkerDriver(workers, encoder, codec), [workers]
        else:
            envs = [first, *(self.make_one() for _ in range((fixed_size or n_envs) - 1))]
            if len({id(env.unwrapped) for env in envs}) < len(envs):
                raise UsageError("the env function must make a new env each time it is called")
            driver = SerialDriver(envs, encoder, codec)
        self._made[driver] = [] if self.is_ready else envs
        return driver

    def close(self, driver: Driver) -> None:
        for env in self._made.pop(driver):
            env.close()

    def close_probe(self) -> None:
        if self._probe is not None and not self.is_ready:
            self._probe.close()
        self._probe = None

    def make_one(self) -> Any:
        """One env with its wrappers. For ids that only exist as vector envs, a vector of one."""
        env = self._make_by_id(1) if isinstance(self.env, str) else self.env(**self.kwargs)  # type: ignore[operator]
        if not isinstance(env, gym.Env | VectorEnv):
            raise UsageError(f"the env function gave {type(env).__name__}, not a Gymnasium env")
        for spec in self.wrappers:
            module, name, kwargs = _split_wrapper(spec)
            wrapper = import_named(f"{module or 'gymnasium.wrappers'}:{name}")
            if module in _WRAPPER_MODULES and not (
                isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
            ):
                raise UsageError(f"{name} is not a Gymnasium wrapper")
            # YAML has no tuples, and Gymnasium's wrappers insist on them for shapes.
            shapes = {
                key: tuple(x)
                for key, x in kwargs.items()
                if key in ("shape", "screen_size") and isinstance(x, list)
            }
            try:
                env = wrapper(env, **{**kwargs, **shapes})
            except (TypeError, ValueError, AssertionError, gym.error.Error) as error:
                raise UsageError(f"cannot apply the wrapper {name}: {error}") from error
        return env

    def _make_by_id(self, n_envs: int) -> Any:
        module, _, name = str(self.env).rpartition(":")
        for mark, package, requirement in _REGISTERING_PACKAGES:
            if mark in name and name not in gym.registry:
                try:
                    importlib.import_module(package)
                except ImportError as error:
                    raise UsageError(
                        f"{name} needs {package}: pip install {requirement}"
                    ) from error
        if module:
            import_named(module)
        spec = gym.registry.get(name)
        single = self.wrappers or self.in_workers or "render_mode" in self.kwargs
        compiled = spec and isinstance(spec.vector_entry_point, VectorEntryPoint) and not single
        try:
            if spec and (compiled or spec.entry_point is None):
                return gym.make_vec(name, n_envs, **self.kwargs)
            return gym.make(name, **self.kwargs)
        except (gym.error.Error, ImportError, TypeError, ValueError) as error:
            raise UsageError(f"cannot make {name}: {error}") from error


def _vector_driver(env: Any, encoder: ObservationEncoder, codec: ActionCodec) -> Driver:
    if type(env) is SyncVectorEnv:
        # Stepping its envs directly is faster, and no autoreset can overwrite a final observation.
        return SerialDriver(env.envs, encoder, codec)
    direct = type(env) is CompiledVectorEnv and encoder.dtype == np.float32
    return (CompiledDriver if direct else VectorDriver)(env, encoder, codec)
