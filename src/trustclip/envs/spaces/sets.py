"""Sets of rows in an observation, and the action that picks one of them.

A set is a `Sequence` of a Box, or a two-dimensional Box. Encoded, it has room for a fixed number
of rows, and those of zeros at the end are padding. Each row of a `Sequence` gets a 1 after it, so
that a true row of zeros is not taken for padding.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.checks import MASK, InterfaceError, shown
from trustclip.envs.spaces.tree import Leaf, Space, leaves, replaced
from trustclip.errors import UsageError

MOST_ROWS = 1024
Room: TypeAlias = Mapping[tuple[Any, ...], int]
"""By the path of each set, how many rows it has room for."""


def sets_in(space: Space) -> list[Leaf]:
    return [
        leaf
        for leaf in leaves(space, "observation")
        if leaf.is_sequence or (isinstance(leaf.space, spaces.Box) and len(leaf.space.shape) == 2)
        if leaf.path[:1] != (MASK,)
    ]


def refuse_too_many(n_rows: int) -> None:
    if n_rows > MOST_ROWS:
        raise InterfaceError(f"a set may have {MOST_ROWS:,} rows, not {n_rows:,}")


def room_in(space: Space, pointer: "Pointer | None") -> Room:
    """A `Sequence` has room for as many rows as the action can pick, or else for the limit."""
    room = {x.path: MOST_ROWS if x.is_sequence else x.space.shape[0] for x in sets_in(space)}
    if pointer:
        room[pointer.rows.path] = pointer.rows.n_rows
    refuse_too_many(max(room.values(), default=0))
    return room


def write_rows(leaf: Leaf, given: Any, out: Array) -> None:
    """Encode one value of a set into its columns."""
    if hasattr(given, "__len__") and getattr(given, "shape", None) != ():
        refuse_too_many(len(given))
    try:
        values = to_numpy(given)
    except ValueError:  # rows of different lengths
        values = np.array(None)
    is_empty = values.shape == (0,)
    fits = values.ndim and values.shape[1:] == leaf.row_shape and values.dtype.kind in "biuf"
    if not (fits or is_empty):
        raise InterfaceError(
            f"the observation {shown(given)} is not in {leaf.space}: give rows of numbers, each "
            f"of shape {leaf.row_shape}"
        )
    if len(values) > leaf.n_rows:
        space = "action_space" if leaf.is_sequence else "observation_space"
        raise InterfaceError(
            f"a set has {len(values)} rows, but {space} allows for {leaf.n_rows}: enlarge it"
        )
    rows = out.reshape(leaf.n_rows, -1)
    rows[: len(values), : leaf.row_size] = values.reshape(len(values), leaf.row_size)
    rows[: len(values), leaf.row_size :] = 1
    rows[len(values) :] = 0


def split_rows(leaf: Leaf, encoded: Array) -> tuple[Array, Array]:
    """From a batch of a set's columns: (batch, rows, entries), and which rows are present."""
    rows = encoded.reshape(len(encoded), leaf.n_rows, -1)
    is_filled: Any = rows[..., -1] != 0 if leaf.is_sequence else rows.any(axis=2)
    return rows[..., : leaf.row_size], np.logical_or.accumulate(is_filled[:, ::-1], 1)[:, ::-1]


def decode_sequences(leaf: Leaf, encoded: Array) -> Array:
    """An array of objects, each as the env gave it."""
    decoded = np.empty(len(encoded), object)
    for at, (rows, is_present) in enumerate(zip(*split_rows(leaf, encoded), strict=True)):
        rows = rows[is_present].reshape(-1, *leaf.row_shape).astype(leaf.space.feature_space.dtype)
        decoded[at] = rows if leaf.space.stack else tuple(rows)
    return decoded


class Pointer(NamedTuple):
    """A Discrete action, and the set whose rows it picks."""

    action: Leaf
    rows: Leaf

    @classmethod
    def of(cls, space: Space, action_space: Space, setting: bool | str) -> "Pointer | None":
        """`space` is what the actor sees."""
        if setting is False:
            return None
        sets = sets_in(space)
        named = [leaf for leaf in sets if setting in (True, leaf.name)]
        if not sets:
            raise UsageError("pointer needs a set: a Sequence of a Box, or a two-dimensional Box")
        if len(named) != 1:
            names = ", ".join(repr(leaf.name) for leaf in sets)
            choice = f"the name of a set ({names})" if sets[0].path else "True"
            raise UsageError(f"pointer must be {choice}, not {setting!r}")
        [rows], actions = named, leaves(action_space, "action")
        choices = [leaf for leaf in actions if isinstance(leaf.space, spaces.Discrete)]
        if len(choices) > 1:
            choices = [leaf for leaf in choices if leaf.name == rows.name]
        if not choices:
            raise UsageError(
                f"pointer needs one Discrete action, not {shown(action_space)}: among several, it "
                "takes the entry of a Dict that has the set's name"
            )
        n_choices = int(choices[0].space.n)
        if not rows.is_sequence and n_choices != (n_rows := rows.space.shape[0]):
            raise UsageError(
                f"pointer needs an action for each of the set's {n_rows} rows, not {n_choices}: "
                "give any other action, such as waiting, a row of its own"
            )
        return cls(choices[0], rows._replace(n_rows=n_choices))


def with_room(
    space: Space, action_space: Space, pointer: Pointer | None, room: Room
) -> tuple[Space, Space]:
    """Both spaces, as an env with this many rows would declare them."""
    boxes: dict[tuple[Any, ...], Space] = {}
    for leaf in sets_in(space):
        if not leaf.is_sequence and leaf.path in room:
            shape, box = (room[leaf.path], leaf.row_size), leaf.space
            low, high = (np.broadcast_to(x, shape) for x in (box.low.min(0), box.high.max(0)))
            boxes[leaf.path] = spaces.Box(low, high, dtype=box.dtype)
    if pointer and (n_rows := room[pointer.rows.path]) != pointer.rows.n_rows:
        choice = spaces.Discrete(n_rows, start=pointer.action.space.start)
        action_space = replaced(action_space, {pointer.action.path: choice})
        for leaf in leaves(space, "observation"):
            if leaf.path in ((MASK,), (MASK, *pointer.action.path)):
                size = leaf.size + n_rows - pointer.rows.n_rows
                boxes[leaf.path] = _mask_like(leaf.space, size)
    return replaced(space, boxes), action_space


def _mask_like(space: Any, size: int) -> Space:
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete([2] * size)
    return spaces.Box(0, 1, (size,), space.dtype)
