"""The setting `mirror` as plain data. `policies/symmetry.py` holds it against the spaces."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

Reflections = dict[str, dict[str, list[int]]]
"""By the name of an observation's or an action's part, its `order` and `signs`."""


def _plain(value: Any) -> list[Reflections]:
    """One mirror or several, whose lists may be arrays. Each list that is left out is filled in."""
    mirrors = [value] if isinstance(value, Mapping) else value
    if not (isinstance(mirrors, list | tuple) and all(isinstance(x, Mapping) for x in mirrors)):
        raise ValueError(
            "expected {'observation': {'order': [...], 'signs': [...]}, 'action': ...}"
        )
    return [{name: _reflection(name, each) for name, each in x.items()} for x in mirrors]


def _reflection(name: str, given: Any) -> dict[str, list[int]]:
    if not (isinstance(given, Mapping) and given.keys() <= {"order", "signs"}):
        raise ValueError(f"{name} must be a dict of order, signs, both or neither")
    if not given:
        return {}
    lists = {key: np.ravel(each) for key, each in given.items()}
    size = max(map(len, lists.values()))
    order, signs = lists.get("order", np.arange(size)), lists.get("signs", np.ones(size))
    if order.dtype.kind not in "iuf" or not np.array_equal(np.sort(order), np.arange(size)):
        raise ValueError(f"the order of {name} must hold each index from 0 to {size - 1} once")
    if signs.dtype.kind not in "iuf" or not np.array_equal(np.abs(signs), np.ones(size)):
        raise ValueError(f"the signs of {name} must be {size} times 1 or -1")
    order = order.astype(int)
    if len(wrong := np.flatnonzero((order[order] != np.arange(size)) | (signs[order] != signs))):
        raise ValueError(
            f"reflecting twice must change nothing, so entries {wrong[0]} and {order[wrong[0]]} of "
            f"{name} must take each other's place, with the same sign"
        )
    return {"order": order.tolist(), "signs": signs.astype(int).tolist()}


Mirrors = Annotated[tuple[Reflections, ...], BeforeValidator(_plain)]
