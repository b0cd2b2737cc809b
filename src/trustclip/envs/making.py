"""Makes one env from an id or a function, and puts the wrappers that the settings name on it."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import VectorEnv

from trustclip.envs.adapters.pettingzoo.seating import is_game
from trustclip.envs.adapters.sb3 import Sb3VectorEnv, is_vec_env
from trustclip.envs.checks import check_declared_spaces
from trustclip.envs.compiled.vector import VectorEntryPoint
from trustclip.errors import UsageError, require_extra

WrapperSpec: TypeAlias = str | Mapping[str, Mapping[str, Any]]

# Packages that register their envs only once imported: a mark in the id, the module, its PyPI name.
_REGISTERING_PACKAGES = [
    ("MiniGrid-", "minigrid", "minigrid"),
    ("popgym-", "popgym", "popgym"),
    ("ALE/", "ale_py", "ale-py"),
    ("NoFrameskip-", "ale_py", "ale-py"),
]
_GAME_PACKAGES = ("pettingzoo", "mpe2")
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
    is_known = module in _GAME_PACKAGES and ":" not in name
    return [module, *named] if colon and not is_known else named


def import_named(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot import {name}: {error}") from error


def is_env(thing: Any) -> bool:
    return isinstance(thing, gym.Env | VectorEnv) or is_vec_env(thing) or is_game(thing)


def as_gymnasium(env: Any) -> Any:
    env = Sb3VectorEnv(env) if is_vec_env(env) else env
    if not is_game(env):
        check_declared_spaces(env)
    return env


def make_env(
    maker: str | Callable[..., Any],
    kwargs: Mapping[str, Any],
    wrappers: Sequence[WrapperSpec],
    registered: Mapping[str, Any] | None = None,
) -> Any:
    """One env with its wrappers. For ids that are best or only made as vectors, a vector of one.

    `registered` holds specs that another process registered while it ran, which this one may lack.
    """
    for env_id, spec in (registered or {}).items():
        _import_registering_package(env_id)
        gym.registry.setdefault(env_id, spec)
    if isinstance(maker, str):
        env = make_by_id(maker, 1, kwargs, single=bool(wrappers) or "render_mode" in kwargs)
    elif not is_env(env := maker(**kwargs)):
        raise UsageError(
            f"the env function gave {type(env).__name__}, not a Gymnasium env or a PettingZoo one"
        )
    if wrappers and not (isinstance(env, gym.Env) or is_game(env)):
        raise UsageError("env_wrapper needs single envs, not a VectorEnv")
    for spec in wrappers:
        env = _wrapped(env, spec)
    return as_gymnasium(env)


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
        return wrapper(env, **{**kwargs, **shapes})
    except (TypeError, ValueError, AssertionError, gym.error.Error) as error:
        raise UsageError(f"cannot apply the wrapper {name}: {error}") from error


def _import_registering_package(name: str) -> None:
    for mark, package, requirement in _REGISTERING_PACKAGES:
        if mark in name and name not in gym.registry:
            try:
                importlib.import_module(package)
            except ImportError as error:
                raise UsageError(f"{name} needs {package}: pip install {requirement}") from error


def game_spec(env_id: str) -> Any:
    """The id's entry in PettingZoo's registry, or None. Agents move at once where they can."""
    module, _, name = env_id.rpartition(":")
    pettingzoo = sys.modules.get("pettingzoo")
    if not pettingzoo or (name in gym.registry and module not in _GAME_PACKAGES):
        return None
    for kind in "parallel", "aec":
        try:
            return pettingzoo.spec(kind, name)
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
            problem = error
    if module in _GAME_PACKAGES:
        raise UsageError(f"cannot make {name}: {problem}")
    return None


def make_game(spec: Any, /, **kwargs: Any) -> Any:
    try:
        return spec.make(**kwargs)
    except ImportError as error:
        cure = f"pip install 'pettingzoo[{spec.namespace}]'"
        raise UsageError(f"cannot make {spec.id}: {error}; try {cure}") from error
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"cannot make {spec.id}: {error}") from error


def make_by_id(env_id: str, n_envs: int, kwargs: Mapping[str, Any], single: bool = False) -> Any:
    """A vector of `n_envs` if the id is a compiled env or only a vector env, and else one env."""
    module, _, name = env_id.rpartition(":")
    _import_registering_package(name)
    if module == "pettingzoo":
        require_extra("multiagent", name, module)
    if module:
        import_named(module)
    if game := game_spec(env_id):
        return make_game(game, **kwargs)
    spec = gym.registry.get(name)
    compiled = spec and isinstance(spec.vector_entry_point, VectorEntryPoint) and not single
    try:
        if spec and (compiled or spec.entry_point is None):
            return gym.make_vec(name, n_envs, **kwargs)
        return gym.make(name, **kwargs)
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        raise UsageError(f"cannot make {name}: {error}") from error
