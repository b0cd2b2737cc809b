"""Refuses an env that a function gives again, as `lambda: env` does, when it cannot serve again."""

import contextlib
from collections.abc import Collection
from typing import Any
from weakref import WeakValueDictionary

from trustclip.envs.adapters.base import Adapter
from trustclip.envs.checks import base_of
from trustclip.envs.sources.making import is_env
from trustclip.errors import UsageError

_closed = WeakValueDictionary[int, Any]()


def parts_of(env: Any) -> dict[int, Any]:
    """An env, the one under its wrappers and the single envs inside a batch, by their `id`."""
    inside = getattr(base_of(env), "__dict__", {}).get("envs")
    singles = [*filter(is_env, inside)] if isinstance(inside, list) else []
    return {id(part): part for each in (env, *singles) for part in (each, base_of(each))}


def close_env(adapter: Adapter) -> None:
    """Gymnasium's own envs lose only their window. Any other `close` is taken to be final."""
    for key, part in parts_of(adapter.env).items():
        module = getattr(getattr(part, "close", None), "__module__", None) or ""
        if module.partition(".")[0] != "gymnasium":
            with contextlib.suppress(TypeError):  # it takes no weak references
                _closed[key] = part
    adapter.close()


def refuse_if_taken(env: Any, in_training: Collection[int]) -> None:
    """`in_training` has the `parts_of` each env that training has open."""
    parts, name = parts_of(env), type(base_of(env)).__name__
    cure = "have the env function make a new one, or pass the env itself"
    if any(key in in_training for key in parts):
        raise UsageError(f"evaluation was given the {name} that training is using: {cure} to both")
    if any(key in _closed for key in parts):
        raise UsageError(f"the env function gave a {name} that was closed after its use: {cure}")
