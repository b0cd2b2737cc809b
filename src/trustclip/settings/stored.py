"""Settings as plain data, for checkpoints and `config.yml`. Nothing is ever pickled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_TUPLE, _NOT_STORED = "$tuple", "$not_stored"
_MARKS = {_TUPLE, _NOT_STORED, "$tensor"}


@dataclass(frozen=True)
class NotStored:
    """Stands where a function or another object was, until the user gives it again."""

    what: str


def to_plain(value: Any) -> Any:
    """What JSON and YAML can both hold. Subclasses, such as enums, would come back changed."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        return value.item()
    if kind is list:
        return [to_plain(each) for each in value]
    if kind is tuple:
        return {_TUPLE: [to_plain(each) for each in value]}
    if kind is dict and all(type(key) is str and key not in _MARKS for key in value):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, NotStored):
        return {_NOT_STORED: value.what}
    return {_NOT_STORED: "a function" if callable(value) else f"a {kind.__name__}"}


def from_plain(value: Any) -> Any:
    match value:
        case {"$tuple": list(items)}:
            return tuple(map(from_plain, items))
        case {"$not_stored": str(what)}:
            return NotStored(what)
        case dict():
            return {key: from_plain(each) for key, each in value.items()}
        case list():
            return list(map(from_plain, value))
    return value


def first_gap(value: Any, path: str) -> str | None:
    """Describes the first place in `value` that holds a `NotStored`."""
    if isinstance(value, NotStored):
        return f"{path} was {value.what}"
    if type(value) not in (dict, list, tuple):
        return None
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return next(filter(None, (first_gap(each, f"{path}[{key!r}]") for key, each in items)), None)
