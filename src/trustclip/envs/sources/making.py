"""Makes one env from an id or a function, and puts the wrappers that the settings name on it."""

import importlib
import pkgutil
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from trustclip.envs.adapters.base import Adapter
from trustclip.envs.adapters.compiled import CompiledAdapter
from trustclip.envs.adapters.envpool import PREFIX, EnvPoolAdapter
from trustclip.envs.adapters.gymnasium import GymnasiumAdapter
from trustclip.envs.adapters.mujoco import MujocoAdapter
from trustclip.envs.adapters.pettingzoo.adapter import GAME_PACKAGES, PettingZooAdapter
from trustclip.envs.adapters.rsl_rl import BareSimulator, RslRlAdapter
from trustclip.envs.adapters.sb3 import Sb3Adapter
from trustclip.envs.adapters.vector import VectorAdapter
from trustclip.errors import UsageError, is_from_users_code, require_extra, users_code

ADAPTERS: list[type[Adapter]] = [
    EnvPoolAdapter,
    PettingZooAdapter,
    Sb3Adapter,
    CompiledAdapter,
    MujocoAdapter,
    VectorAdapter,
    BareSimulator,
    GymnasiumAdapter,
    RslRlAdapter,
]
"""The first adapter to accept an env or an id gets it."""

WrapperSpec: TypeAlias = str | Mapping[str, Mapping[str, Any]]

# Packages that register their envs only once imported: a mark in the id, the module, its PyPI name.
_REGISTERING_PACKAGES = [
    ("MiniGrid-", "minigrid", "minigrid"),
    ("popgym-", "popgym", "popgym"),
    ("ALE/", "ale_py", "ale-py"),
    ("NoFrameskip-", "ale_py", "ale-py"),
]
_LARGEST_COPIED_ARRAY = 1_000_000  # bytes. A larger one is a data set, which envs only read
_ATARI = "trustclip.envs.atari"
_WRAPPER_MODULES = ("", "gymnasium.wrappers", "minigrid.wrappers", _ATARI)


def _split_wrapper(spec: WrapperSpec) -> tuple[str, str, Mapping[str, Any]]:
    """(module, class, keyword arguments)."""
    name, kwargs = (spec, {}) if isinstance(spec, str) else next(iter(spec.items()))
    module, _, attribute = name.replace(":", ".").rpartition(".")
    if attribute == "AtariWrapper" and module in ("", "stable_baselines3.common.atari_wrappers"):
        module = _ATARI
    return module, attribute, kwargs


def imports_named(env_id: str | None, wrappers: Sequence[WrapperSpec]) -> list[str]:
    """The modules that making this env would import only because its description names them."""
    modules = [_split_wrapper(spec)[0] for spec in wrappers]
    named = [module for module in modules if module not in _WRAPPER_MODULES]
    module, colon, name = (env_id or "").partition(":")
    is_known = module in GAME_PACKAGES and ":" not in name
    return [module, *named] if colon and not is_known else named


def import_named(name: str) -> Any:
    """`module` or `module:attribute`. A mistake inside the module keeps its traceback."""
    module = name.partition(":")[0]
    try:
        if all(map(str.isidentifier, module.split("."))):
            with users_code():
                importlib.import_module(module)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if is_from_users_code(error) and not isinstance(error, ImportError):
            raise
        raise UsageError(f"cannot import {name}: {error}") from error


def is_env(thing: Any) -> bool:
    return any(adapter.accepts(thing) for adapter in ADAPTERS)


def adapted(env: Any) -> Adapter:
    for adapter in ADAPTERS:
        if adapter.accepts(env):
            return adapter(env)
    kind = type(env).__name__
    raise UsageError(f"the env function gave {kind}, not a Gymnasium env or a PettingZoo one")


def make_env(
    maker: Any,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[WrapperSpec],
    n_envs: int = 1,
) -> Adapter:
    """One env with its wrappers, from an id or a function. Some ids give a batch of `n_envs`."""
    kwargs = _copied(dict(kwargs))
    with users_code():
        if isinstance(maker, str):
            in_python = bool(wrappers) or "render_mode" in kwargs
            adapter = adapted(make_by_id(maker, n_envs, kwargs, in_python))
        else:
            adapter = adapted(maker(**kwargs))
    if wrappers and adapter.is_batch:
        raise UsageError("env_wrapper needs single envs, not a VectorEnv")
    for spec in wrappers:
        adapter = adapted(_wrapped(adapter.env, spec))
    return adapter


def _copied(value: Any) -> Any:
    """An env may change what it is given. Large arrays and other objects stay shared."""
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_COPIED_ARRAY:
        return value.copy()
    if type(value) in (dict, OrderedDict, defaultdict):
        copied = value.copy()
        copied.update({key: _copied(each) for key, each in value.items()})
        return copied
    return type(value)(map(_copied, value)) if type(value) in (list, tuple, set) else value


def _wrapped(env: Any, spec: WrapperSpec) -> Any:
    module, name, kwargs = _split_wrapper(spec)
    wrapper = import_named(f"{module or 'gymnasium.wrappers'}:{name}")
    if module in _WRAPPER_MODULES and not (
        isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
    ):
        raise UsageError(f"{name} is not a Gymnasium wrapper")
    # YAML has no tuples, and Gymnasium's wrappers insist on them for shapes.
    shapes = {
        key: tuple(value)
        for key, value in kwargs.items()
        if key in ("shape", "screen_size") and isinstance(value, list)
    }
    try:
        with users_code():
            return wrapper(env, **_copied({**kwargs, **shapes}))
    except (TypeError, ValueError, AssertionError, gym.error.Error) as error:
        raise UsageError(f"cannot apply the wrapper {name}: {error}") from error


def imports_known_package(env_id: str) -> bool:
    """Whether making this id imports whatever registers it."""
    return ":" in env_id or any(mark in env_id for mark, *_ in _REGISTERING_PACKAGES)


def import_for(env_id: str) -> None:
    """Import the module that the id names, or the package that it is known to come from."""
    module, _, name = env_id.rpartition(":")
    for mark, package, requirement in _REGISTERING_PACKAGES:
        if mark in name and name not in gym.registry and not name.startswith(PREFIX):
            try:
                importlib.import_module(package)
            except ImportError as error:
                raise UsageError(f"{name} needs {package}: pip install {requirement}") from error
    if module == "pettingzoo":
        require_extra("multiagent", name, module)
    if module:
        import_named(module)


def make_by_id(env_id: str, n_envs: int, kwargs: Mapping[str, Any], in_python: bool = False) -> Any:
    """With `in_python`, one of our own envs is made as a Gymnasium env, which can be wrapped."""
    import_for(env_id)
    adapters = [each for each in ADAPTERS if not (in_python and each.has_single_form)]
    try:
        answers = (adapter.make(env_id, n_envs, kwargs) for adapter in adapters)
        return next(env for env in answers if env is not None)
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        is_unknown = isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound)
        cure = " If a module registers it, give module:id" if is_unknown else ""
        raise UsageError(f"cannot make {env_id.rpartition(':')[2]}: {error}{cure}") from error
