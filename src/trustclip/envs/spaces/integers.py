"""The action of a Discrete space, for envs that expect a Python integer or a NumPy one."""

import math
from typing import Any, Self

import numpy as np


class DiscreteAction(int):
    """An `int` that also has the attributes of `np.int64`, such as `item` and `shape`.

    Some envs check `isinstance(action, int)` or write it as JSON. Others were written for
    Stable-Baselines3, which gives a NumPy integer. Nothing declares which an env needs.
    """

    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy would widen float32 to float64 for a subclass, as it does not for an `int`."""
        plain = [int(each) if type(each) is DiscreteAction else each for each in inputs]
        return getattr(ufunc, method)(*plain, **options)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's pickle of actions must open where trustclip is not installed."""
        return int, (int(self),)


def _numpys(name: str) -> property:
    return property(lambda action: getattr(np.int64(action), name))


# Not `__getattr__`: NumPy probes every action for attributes, and each miss would call Python.
for _name in set(dir(np.int64)) - set(dir(int)):
    if not _name.startswith("_"):
        setattr(DiscreteAction, _name, _numpys(_name))


class DiscreteActions(dict[float, DiscreteAction]):
    """By sampled value. Looking an action up is faster than making it."""

    def __missing__(self, value: float) -> DiscreteAction:
        self[value] = DiscreteAction(math.trunc(value))
        return self[value]
