"""Settings as plain data, for checkpoints and `config.yml`. Nothing is ever pickled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trustclip import trees

_TUPLE, _NOT_STORED = "$tuple", "$not_stored"
_MARKS = {_TUPLE, _NOT_STORED, "$tensor"}


@dataclass(frozen=True)
class NotStored:
    """Stands where a function or another object was, until the user gives it again."""

    what: str


def to_plain(value: Any) -> Any:
    """What JSON and YAML can both hold. Subclasses, such as enums, would come back changed."""
    return trees.encode(value, _stand_in)


def from_plain(value: Any) -> Any:
    return trees.decode(value, _original)


def _stand_in(value: Any, _: trees.Keys) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str, list):
        return value
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        return value.item()
    if kind is tuple:
        return {_TUPLE: list(value)}
    if kind is dict and all(type(key) is str and key not in _MARKS for key in value):
        return value
    if isinstance(value, NotStored):
        return {_NOT_STORED: value.what}
    return {_NOT_STORED: "a function" if callable(value) else f"a {kind.__name__}"}


def _original(stored: dict[str, Any]) -> Any:
    match stored:
        case {"$tuple": list(items)}:
            return tuple(items)
        case {"$not_stored": str(what)}:
            return NotStored(what)
    return stored


def first_gap(value: Any, name: str) -> str | None:
    """Describes the first place in `value` that holds a `NotStored`."""
    for keys, leaf in trees.leaves(value):
        if isinstance(leaf, NotStored):
            return f"{name}{''.join(f'[{key!r}]' for key in keys)} was {leaf.what}"
    return None
