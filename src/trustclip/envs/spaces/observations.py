"""Observations as the arrays that a policy reads."""

import copy
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.checks import MASK, InterfaceError, shown
from trustclip.envs.spaces.sets import Room, decode_sequences, split_rows, write_rows
from trustclip.envs.spaces.tree import Leaf, Space, assemble, end_to_end, is_image, leaves, only
from trustclip.errors import UsageError

_REAL_DTYPES = frozenset(map(np.dtype, "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]))
Rows: TypeAlias = Array | slice
_ALL = slice(None)


class ObservationEncoder:
    """Lays the leaves of a space end to end as float32, with discrete values one-hot.

    With `keep_shape`, a lone Box keeps its shape, and a lone image stays uint8. With
    `nested_images`, those in a Dict or Tuple count as images too, though stored as float32.
    With `is_chosen`, the space is some entries of an env's Dict, and the others are passed over.
    The leaves in `room` are read as sets of rows: see `sets.py`.
    """

    def __init__(
        self,
        space: Space,
        keep_shape: bool = False,
        nested_images: bool = False,
        is_chosen: bool = False,
        room: Room | None = None,
    ) -> None:
        self.space = space
        self.room = room = room or {}
        self.leaves = [x._replace(n_rows=room.get(x.path, 0)) for x in leaves(space, "observation")]
        if any(leaf.is_sequence and not leaf.n_rows for leaf in self.leaves):
            raise UsageError("only policy 'attention' reads a Sequence: use it, or pad to a Box")
        self.is_chosen = is_chosen
        self.sizes = [sum(n for _, n in leaf.choices) or leaf.size for leaf in self.leaves]
        self.size = self.first_state = sum(self.sizes)
        """The columns from `first_state` on, if there are any, are the critic's own view."""
        self.is_box = isinstance(space, spaces.Box)
        self.shape = (space.shape or (1,)) if keep_shape and self.is_box else (self.size,)
        self.dtype = np.dtype(np.uint8 if keep_shape and is_image(space) else np.float32)
        has_images = nested_images or self.dtype == np.uint8
        self.is_image = [has_images and is_image(leaf.space) for leaf in self.leaves]
        self._lay_out()
        safe = {self.dtype} if self.dtype == np.uint8 else _REAL_DTYPES
        self.plain_dtypes = frozenset(safe if self.is_box else ())
        """An array of one of these and of `plain_shape` is encoded by copying it."""
        self.plain_shape = (space.shape or (1,)) if self.is_box else self.shape
        is_counted = isinstance(space, spaces.Dict | spaces.Tuple) and not is_chosen
        self._n_children = len(space) if is_counted else None  # type: ignore[arg-type]

    def _lay_out(self) -> None:
        self.columns = end_to_end(self.sizes)
        self.sets = [each for each in zip(self.leaves, self.columns, strict=True) if each[0].n_rows]
        choices = [leaf.choices for leaf in self.leaves]
        self._parts = list(zip(self.leaves, choices, self.columns, self.is_image, strict=True))

    def followed_by(self, critic: "ObservationEncoder", space: Space) -> "ObservationEncoder":
        """Both views of `space` in one row, so that a driver copies each straight from the env."""
        both = copy.copy(self)
        for name in "leaves", "sizes", "is_image":
            setattr(both, name, getattr(self, name) + getattr(critic, name))
        both._lay_out()
        both.space, both.size = space, self.size + critic.size
        both.shape = both.plain_shape = (both.size,)
        return both

    def part_of(self, space: Space) -> Space:
        """What it would read of an env's space."""
        if not (self.is_chosen and isinstance(space, spaces.Dict)):
            return space
        keys = {leaf.path[0] for leaf in self.leaves}
        return space if keys - set(space) else only(space, keys)

    @property
    def continuous(self) -> Array:
        """Which inputs come from a Box that is not an image. Only those are normalised."""
        boxes = np.array([isinstance(x.space, spaces.Box) or x.is_sequence for x in self.leaves])
        return np.repeat(boxes & ~np.array(self.is_image), self.sizes)

    def mask_columns(self, mask_size: int) -> list[int]:
        """The inputs that hold a Dict's `action_mask` entry, if it has one of this size."""
        columns: list[int] = []
        for leaf, own in zip(self.leaves, self.columns, strict=True):
            if leaf.path[:1] == (MASK,):
                if any(choice != (0, 2) for choice in leaf.choices):
                    return []
                step = 2 if leaf.choices else 1  # one-hot, so the second of each pair means legal
                columns += range(own.start + step - 1, own.stop, step)
        return columns if len(columns) == mask_size else []

    def features(self, given: Sequence[str] | None) -> tuple[list[str], Array]:
        """Names of the observation's entries, `given` or made up, and each input's entry.

        All the rows of a set share the entries of one row.
        """
        names, entries = list[str](), []
        for leaf in self.leaves:
            stem = leaf.name if leaf.path and isinstance(leaf.path[0], str) else ""
            stem = stem or ".".join(filter(None, ["observation", leaf.name]))
            if leaf.n_rows:  # the 1 after a row of a Sequence goes with the row's last entry
                own = np.minimum(range(leaf.size // leaf.n_rows), leaf.row_size - 1)
                entries.append(len(names) + np.tile(own, leaf.n_rows))
                names += [f"{stem}[:, {at}]" for at in range(leaf.row_size)]
                continue
            widths = [n for _, n in leaf.choices] or 1
            entries.append(len(names) + np.repeat(np.arange(leaf.size), widths))
            indices = np.ndindex(leaf.space.shape)
            names += [stem if leaf.size == 1 else f"{stem}{list(index)}" for index in indices]
        if given is not None:
            n_entries, names = len(names), list(map(str, given))
            if not n_entries == len(names) == len(set(names)):
                raise UsageError(
                    f"feature_names must be {n_entries} different names, one for each entry"
                )
        return names, np.concatenate(entries)

    def holds_readings(self, encoded: Array) -> Array:
        """For each number of a flat batch, whether the env gave it. Padding it did not."""
        is_reading = np.ones(encoded.shape, bool)
        for leaf, columns in self.sets:
            by_row = is_reading[:, columns].reshape(len(encoded), leaf.n_rows, -1)
            by_row[...] = split_rows(leaf, encoded[:, columns])[1][..., None]
            by_row[..., leaf.row_size :] = False
        return is_reading

    def is_plain(self, observation: Any) -> bool:
        is_array = type(observation) is np.ndarray and observation.dtype in self.plain_dtypes
        return is_array and observation.shape == self.plain_shape

    def write(self, observation: Any, out: Array) -> None:
        """Encode one observation into `out`, which has this encoder's `shape`."""
        self._write(observation, out)
        self._refuse_other_entries(observation)

    def _write(self, observation: Any, out: Array) -> None:
        if self.is_plain(observation):
            out[...] = observation.reshape(self.shape)
            return
        flat = out.reshape(-1)
        for leaf, choices, columns, holds_pixels in self._parts:
            if leaf.n_rows:
                write_rows(leaf, _entry_of(leaf, observation), flat[columns])
                continue
            values = _values_of(leaf, observation)
            if choices:
                _write_one_hot(values, leaf, choices, flat[columns])
            elif holds_pixels and values.dtype != np.uint8:
                flat[columns] = _as_bytes(values).ravel()
            else:
                flat[columns] = values.ravel()

    def batch_leaves(self, batch: Any, n_envs: int) -> list[Array] | None:
        """An array for each leaf, with a row for each env. None if `batch` is not laid out so."""
        arrays = []
        for index in range(len(self.leaves)):
            if (values := self.batch_leaf(index, batch, n_envs)) is None:
                return None
            arrays.append(values)
        if isinstance(batch, dict | tuple):  # a TensorDict's length is its number of rows
            self._refuse_other_entries(batch)
        return arrays

    def batch_leaf(self, index: int, batch: Any, n_envs: int) -> Array | None:
        if (leaf := self.leaves[index]).is_sequence:  # each env's has its own length
            return None
        try:
            values = to_numpy(leaf.pick(batch))
        except (LookupError, TypeError, ValueError, RuntimeError):
            return None
        is_lone = leaf.size == 1 and values.shape[:1] == (n_envs,) and values.size == n_envs
        fits = is_lone or values.shape == (n_envs, *leaf.space.shape)
        return values if fits and values.dtype.kind in "biuf" else None

    def write_batch(self, arrays: Sequence[Array], out: Array, rows: Rows = _ALL) -> None:
        """Encode what `batch_leaves` gave into the `rows` of `out`, with one copy for each leaf."""
        for index, values in enumerate(arrays):
            self.write_leaf(index, values, out, rows)

    def write_leaf(self, index: int, values: Array, out: Array, rows: Rows) -> None:
        leaf, choices, columns, holds_pixels = self._parts[index]
        values = values.reshape(len(values), -1)
        if choices:
            values = _one_hot_rows(values, leaf, choices)
        elif holds_pixels and values.dtype != np.uint8:
            values = _as_bytes(values)
        out.reshape(len(out), -1)[rows, columns] = values

    def _refuse_other_entries(self, observation: Any) -> None:
        if self._n_children is not None and len(observation) > self._n_children:
            raise InterfaceError(
                f"the observation has {len(observation)} entries, and the agent would see only the "
                f"{self._n_children} in observation_space: declare the others, or leave them out"
            )

    def encode(self, observation: Any) -> Array:
        """One observation as a batch of one. Entries that the space lacks are passed over."""
        is_tuple = isinstance(observation, tuple)  # perhaps all that `reset` gave, which is ragged
        if self.dtype == np.uint8 and not is_tuple and to_numpy(observation).dtype.kind == "f":
            raise UsageError("the agent takes images as whole numbers from 0 to 255, not as floats")
        batch = np.empty((1, *self.shape), self.dtype)
        self._write(observation, batch[0])
        return batch

    def decode(self, rows: Array) -> Any:
        """Flat rows as a vector env would give them. Real numbers are still float32."""
        values = {}
        for leaf, choices, columns, _ in self._parts:
            part = rows[:, columns]
            if leaf.is_sequence:
                values[leaf.path] = decode_sequences(leaf, part)
                continue
            if choices:
                firsts, counts = zip(*choices, strict=True)
                one_hots = np.split(part, np.cumsum(counts)[:-1], axis=1)
                part = np.stack([each.argmax(axis=1) for each in one_hots], axis=1) + firsts
            dtype = rows.dtype if leaf.space.dtype.kind == "f" else leaf.space.dtype
            values[leaf.path] = part.reshape(len(rows), *leaf.space.shape).astype(dtype, copy=False)
        # With a view for the critic, the rows are not in the space's order.
        return assemble(self.space, (values[x.path] for x in leaves(self.space, "observation")))


def _entry_of(leaf: Leaf, observation: Any) -> Any:
    try:
        return leaf.pick(observation)
    except (LookupError, TypeError) as error:
        raise InterfaceError(
            f"the observation has no entry {leaf.name!r}: nest it as observation_space is nested"
        ) from error


def _values_of(leaf: Leaf, observation: Any) -> Array:
    """The leaf's part of an observation, as real numbers in the leaf's shape."""
    given = _entry_of(leaf, observation)
    try:
        values = to_numpy(given)
        if values.dtype == object and all(isinstance(each, Real) for each in values.flat):
            values = values.astype(float)
    except ValueError:  # rows of different lengths
        values = np.array(None)
    if values.dtype.kind not in "biuf":
        raise InterfaceError(f"the observation {shown(given)} is not in {leaf.space}: give numbers")
    if values.shape != leaf.space.shape and not values.size == leaf.size == 1:
        raise InterfaceError(
            f"an observation of shape {values.shape} is not in {leaf.space}: reshape it, or "
            "correct observation_space"
        )
    return values


def _write_one_hot(values: Array, leaf: Leaf, choices: list[tuple[int, int]], out: Array) -> None:
    out.fill(0)
    position = 0
    for (first, count), value in zip(choices, values.ravel().tolist(), strict=True):
        if not (first <= value < first + count and value == int(value)):
            raise _not_a_choice(values, leaf)
        out[position + int(value) - first] = 1
        position += count


def _one_hot_rows(values: Array, leaf: Leaf, choices: list[tuple[int, int]]) -> Array:
    firsts, counts = np.array(choices).T
    chosen = values.astype(float) - firsts
    is_choice = ((chosen >= 0) & (chosen < counts) & (chosen == np.trunc(chosen))).all(axis=1)
    if not is_choice.all():
        raise _not_a_choice(values[is_choice.argmin()].reshape(leaf.space.shape), leaf)
    rows = np.zeros((len(values), counts.sum()), bool)
    np.put_along_axis(rows, chosen.astype(int) + np.cumsum(counts) - counts, True, axis=1)
    return rows


def _not_a_choice(values: Array, leaf: Leaf) -> InterfaceError:
    return InterfaceError(
        f"the observation {values} is not in {leaf.space}: correct it or observation_space"
    )


def _as_bytes(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        pixels = values.astype(np.uint8)
    if (changed := values[pixels != values]).size:
        raise InterfaceError(
            f"the image holds {changed[0]}: give whole numbers from 0 to 255, or use a float Box"
        )
    return pixels
