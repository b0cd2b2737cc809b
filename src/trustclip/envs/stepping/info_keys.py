"""Reads the `info_keys` from what envs give as `info`.

"a.b" is info["a"]["b"]. "sum:a" and "mean:a" are over the steps of an episode that gave "a". An
entry whose own name is written like that comes first.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from trustclip.envs.checks import InterfaceError, as_reward, shown

_OVER_STEPS = ("sum:", "mean:")


def each_step_key(key: str) -> str | None:
    """For a sum or a mean, the key that it reads at each step."""
    return key.partition(":")[2] if key.startswith(_OVER_STEPS) else None


def paths_of(key: str) -> list[list[str]]:
    """The ways to read its dots, in the order in which they are tried."""
    return [key.split(".", n_dots) for n_dots in range(key.count(".") + 1)]


def number_in(info: Mapping[str, Any], key: str) -> float | None:
    if (value := _entry(info, key)) is None:
        return None
    try:
        return as_reward(value)
    except InterfaceError:
        kind = type(value).__name__
        warnings.warn(
            f"info[{shown(key)}] is a {kind}, not a number, so it is not logged", stacklevel=1
        )
        return None


def _entry(info: Mapping[str, Any], key: str) -> Any:
    value = info.get(key)
    if value is None and "." in key:
        outer, _, inner = key.partition(".")
        return _entry(info[outer], inner) if isinstance(info.get(outer), Mapping) else None
    return value


def over_steps(key: str, total: Any, count: Any) -> Any:
    return total if key.startswith("sum:") else total / count


class Tally:
    """The sums and means of the episodes under way, by the number of their env or seat."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = {key: inner for key in keys if (inner := each_step_key(key))}
        self._so_far = defaultdict[int, dict[str, list[float]]](dict)
        """The sum and the count of each key."""

    def __bool__(self) -> bool:
        """Whether a driver has anything to `add`."""
        return bool(self.keys)

    def add(self, row: int, info: Mapping[str, Any]) -> None:
        for key, inner in self.keys.items():
            if (value := number_in(info, inner)) is not None and not math.isnan(value):
                so_far = self._so_far[row].setdefault(key, [0.0, 0])
                so_far[0] += value
                so_far[1] += 1

    def take(self, row: int) -> dict[str, float]:
        """The results of an episode that has ended."""
        return {
            key: over_steps(key, total, count)
            for key, (total, count) in self._so_far.pop(row, {}).items()
        }

    def clear(self) -> None:
        self._so_far.clear()

    def save_state(self, row: int) -> list[Any]:
        return [[key, *so_far] for key, so_far in self._so_far.get(row, {}).items()]

    def load_state(self, row: int, saved: Sequence[Any]) -> None:
        self._so_far[row] = {key: so_far for key, *so_far in saved if key in self.keys}
