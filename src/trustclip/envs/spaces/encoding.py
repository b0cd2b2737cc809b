"""Checks and encodes what a user gives for each step, such as an expert's or a script's actions."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.checks import shown
from trustclip.envs.spaces.actions import ActionCodec, holds_reals
from trustclip.envs.spaces.tree import Leaf
from trustclip.errors import UsageError


class BadStep(UsageError):
    """A problem with one step of an episode."""

    def __init__(self, step: int, problem: object) -> None:
        super().__init__(problem)
        self.step = step


def encoded_actions(codec: ActionCodec, actions: Any) -> Array:
    """A row for each action as an env takes it. Real numbers stay in the env's units."""
    return np.hstack([_columns_of(leaf, actions) for leaf in codec.leaves])


def _columns_of(leaf: Leaf, actions: Any) -> Array:
    """The leaf's columns of the action rows, in which a choice is counted from 0."""
    name = f"action's entry {leaf.name!r}" if leaf.path else "action"
    given = convert_each(partial(_entry, leaf), actions) if leaf.path else actions
    values = finite_rows(given, leaf.space.shape, name)
    if holds_reals(leaf):
        # The env acted on the clipped action, as it will on the agent's.
        values = values.clip(leaf.space.low.ravel(), leaf.space.high.ravel())
    else:
        firsts, counts = np.array(leaf.choices or [(0, 2)]).T
        values = values - firsts
        fits = (values >= 0) & (values < counts) & (values == values.round())
        refuse_unless(fits.all(axis=1), given, f"the {name}", f"is not in {leaf.space}")
    return values.astype(np.float32)


def _entry(leaf: Leaf, action: Any) -> Any:
    try:
        return leaf.pick(action)
    except (LookupError, TypeError) as error:
        raise UsageError(f"the action {shown(action)} has no entry {leaf.name!r}") from error


def finite_rows(given: Any, shape: tuple[int, ...], name: str) -> Array:
    """A flat float64 row for each step, from values that must be finite and have this shape."""

    def row(value: Any) -> Array:
        with contextlib.suppress(ValueError):  # from rows of different lengths
            array = to_numpy(value)
            fits = array.shape == shape or array.size == np.prod(shape) == 1
            if fits and array.dtype.kind in "biuf":
                return array.ravel()
        wanted = f"numbers of shape {shape}" if shape else "a number"
        raise UsageError(f"the {name} is {shown(value)}, not {wanted}")

    is_plain = isinstance(given, np.ndarray) and given.dtype.kind in "biuf"
    rows = given if is_plain and given.shape[1:] == shape else convert_each(row, given)
    values = np.array(rows, np.float64).reshape(len(given), -1)
    is_finite = (np.abs(values) <= np.finfo(np.float32).max).all(axis=1)
    refuse_unless(is_finite, given, f"the {name}", "is not finite")
    return values


def convert_each(convert: Callable[[Any], Any], values: Any) -> list[Any]:
    converted = []
    for step, value in enumerate(values):
        with at_step(step):
            converted.append(convert(value))
    return converted


@contextlib.contextmanager
def at_step(step: int) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise BadStep(step, error) from None


def refuse_unless(is_sound: Any, values: Any, name: str, problem: str) -> None:
    if not np.all(is_sound):
        step = int(np.argmin(is_sound))
        raise BadStep(step, f"{name} {shown(values[step])} {problem}")
