"""Walks nested Gymnasium spaces, and turns them into plain data for checkpoints."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from trustclip.errors import UsageError

Space: TypeAlias = spaces.Space[Any]
_LEAF_KINDS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """A space that holds no others, and the keys and indices that lead to it."""

    path: tuple[Any, ...]
    space: Any
    is_action: bool = False
    n_rows: int = 0
    """If it is read as a set, the rows that it has room for."""

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def size(self) -> int:
        """Its entries when it is encoded, with a discrete value as one."""
        if self.n_rows or self.is_sequence:
            return self.n_rows * (self.row_size + self.is_sequence)
        return math.prod(self.space.shape)

    @property
    def is_sequence(self) -> bool:
        return isinstance(self.space, spaces.Sequence)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.space.feature_space.shape if self.is_sequence else self.space.shape[1:])

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    @property
    def choices(self) -> list[tuple[int, int]]:
        """(first value, number of values) of each entry of a Discrete or MultiDiscrete; else [].

        As an action, a Box of whole numbers is such a choice too.
        """
        if self.is_action and isinstance(self.space, spaces.Box) and self.space.dtype.kind != "f":
            bounds = zip(self.space.low.flat, self.space.high.flat, strict=True)
            return [(int(low), int(high) - int(low) + 1) for low, high in bounds]
        if not isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            return []
        counts = self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec
        return list(
            zip(np.ravel(self.space.start).tolist(), np.ravel(counts).tolist(), strict=True)
        )


def _children(space: Space) -> list[tuple[Any, Space]] | None:
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _can_be_stored(key: Any) -> bool:
    """Whether what a checkpoint gives back finds the same entry. An `IntEnum`'s number does."""
    if isinstance(key, tuple):
        return all(map(_can_be_stored, key))
    return key is None or isinstance(key, str | int | float | np.integer)


def stored_key(key: Any) -> Any:
    """JSON has made lists of a key's tuples."""
    return tuple(map(stored_key, key)) if isinstance(key, list) else key


def leaves(space: Space, role: str, path: tuple[Any, ...] = ()) -> list[Leaf]:
    if children := _children(space):
        for key, _ in children:
            if not _can_be_stored(key):
                raise UsageError(
                    f"the {role} space has the key {key!r}, which a checkpoint cannot hold: use "
                    "text, numbers or tuples of them, such as an enum's name"
                )
        return [leaf for key, child in children for leaf in leaves(child, role, (*path, key))]
    is_set = role == "observation" and isinstance(space, spaces.Sequence)
    inner, kinds = (space.feature_space, spaces.Box) if is_set else (space, _LEAF_KINDS)  # type: ignore[attr-defined]
    if not isinstance(inner, kinds) or 0 in (inner.shape or ()):
        where = f" as its entry {Leaf(path, space).name!r}" if path else ""
        can_filter = path and role == "observation"
        cure = "leave it out with the wrapper FilterObservation, or " if can_filter else ""
        raise UsageError(
            f"the {role} space holds {type(space).__name__}{where}, which is not supported: {cure}"
            "wrap the env so that it uses non-empty Box, Discrete, MultiDiscrete, MultiBinary, "
            "Tuple or Dict" + ", or a Sequence of a Box" * (role == "observation")
        )
    return [Leaf(path, space, role == "action")]


def end_to_end(sizes: Iterable[int]) -> list[slice]:
    """The columns of each of several pieces, when one follows another in a row."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def only(space: spaces.Dict, keys: Iterable[str]) -> spaces.Dict:
    return spaces.Dict([(key, space[key]) for key in keys])  # a dict would be sorted


def replaced(space: Space, others: Mapping[tuple[Any, ...], Space], path: Any = ()) -> Space:
    """`space`, with `others` in place of the leaves at their paths."""
    if (children := _children(space)) is None:
        return others.get(path, space)
    pairs = [(key, replaced(child, others, (*path, key))) for key, child in children]
    is_dict = isinstance(space, spaces.Dict)
    return spaces.Dict(pairs) if is_dict else spaces.Tuple([child for _, child in pairs])


def assemble(space: Space, values: Any) -> Any:
    """Nest an iterator of one value per leaf as `space` is nested."""
    children = _children(space)
    if children is None:
        return next(values)
    nested = {key: assemble(child, values) for key, child in children}
    return nested if isinstance(space, spaces.Dict) else tuple(nested.values())


def row_of(batch: Any, index: int) -> Any:
    """One env's entry of a vector env's info, in which dicts are batched key by key."""
    if isinstance(batch, dict):
        return {key: row_of(value, index) for key, value in batch.items()}
    return batch[index] if isinstance(batch, list | tuple) or np.ndim(batch) else None


def map_leaves(function: Any, value: Any) -> Any:
    """`value`, which `assemble` made, with `function` applied to each leaf's part."""
    if isinstance(value, dict):
        return {key: map_leaves(function, each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map_leaves(function, each) for each in value)
    return function(value)


def same_layout(found: Space, expected: Space, role: str) -> bool:
    """Whether an env's space encodes as the agent's does. The order of Dict keys may differ."""

    def layout(leaf: Leaf) -> Any:
        space = leaf.space
        bounded = leaf.is_action and isinstance(space, spaces.Box)
        bounds = (space.low.tolist(), space.high.tolist()) if bounded else None
        return space.shape, leaf.is_sequence and leaf.row_shape, leaf.choices, bounds

    def fit(one: Space, other: Any) -> bool:
        return role == "action" or not is_image(one) or other.dtype == np.uint8

    ours, theirs = ({leaf.path: leaf for leaf in leaves(each, role)} for each in (expected, found))
    return ours.keys() == theirs.keys() and all(
        layout(one) == layout(other := theirs[path])
        and fit(one.space, other.space)
        and fit(other.space, one.space)
        for path, one in ours.items()
    )


def is_image(space: Space) -> bool:
    """Bytes that use their whole range. A board of a few kinds of cell is not one."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8):
        return False
    return 2 <= len(space.shape) <= 4 and bool((space.high == 255).any())


def describe(space: Any) -> dict[str, Any]:
    if (children := _children(space)) is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"kind": kind, "children": [[key, describe(child)] for key, child in children]}
    if isinstance(space, spaces.Sequence):
        return {"kind": "Sequence", "row": describe(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        dtype = {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    return {"kind": "MultiBinary", "shape": list(space.shape)}


def rebuild(data: dict[str, Any]) -> Space:
    match data["kind"]:
        case "Dict":  # a list of pairs keeps its order, where a dict would be sorted
            children = data["children"]
            return spaces.Dict([(stored_key(key), rebuild(child)) for key, child in children])
        case "Tuple":
            return spaces.Tuple([rebuild(child) for _, child in data["children"]])
        case "Sequence":
            return spaces.Sequence(rebuild(data["row"]), stack=data["stack"])
        case "Box":
            return spaces.Box(data["low"], data["high"], dtype=data["low"].dtype)
        case "Discrete":
            dtype = (
                {"dtype": data["dtype"]} if "dtype" in data else {}
            )  # older Gymnasiums take none
            return spaces.Discrete(data["n"], start=data["start"], **dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["nvec"].dtype, start=data["start"])
    return spaces.MultiBinary(data["shape"])
