"""Between a policy's flat action rows and the actions and masks that an env speaks."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.checks import InterfaceError, shown
from trustclip.envs.spaces.integers import DiscreteActions
from trustclip.envs.spaces.sets import Pointer, split_rows
from trustclip.envs.spaces.tree import Leaf, Space, assemble, end_to_end, leaves, row_of
from trustclip.errors import UsageError

_MOST_WHOLE_NUMBERS = 4096
UNBOUNDED = 1e30
"""A bound of this size or more, such as float32's largest, means that there is none."""
_ORDINARY_FACTOR = 5  # the bounds of Gymnasium's own envs are from 0.4 to 3
_WHOLE = frozenset(map(np.dtype, "?" + np.typecodes["AllInteger"]))
_DISCRETE_ACTIONS = DiscreteActions()


class ActionPart(NamedTuple):
    """One choice among `size`, or `size` bits, or `size` real numbers."""

    kind: Literal["choice", "bits", "reals"]
    size: int


class ActionCodec:
    """Turns stored actions into an env's, and an env's masks into flat ones.

    A stored action has a column for each choice (counted from 0), bit and real number.
    A flat mask has an entry for each value of each choice, and two for each bit. With
    `rescale`, a real number that has both its bounds is stored as -1 at one and 1 at the other.
    One whose only bound keeps it from 0 is stored as -1 at that bound, or 1 at an upper one.
    """

    def __init__(self, space: Space, rescale: bool = False) -> None:
        self.space = space
        self.leaves = leaves(space, "action")
        self.parts = [part for leaf in self.leaves for part in _parts(leaf)]
        groups = [[n] if kind == "choice" else [2] * n for kind, n in self.parts if kind != "reals"]
        widths = [width for group in groups for width in group]
        self.mask_size, self.mask_starts = sum(widths), np.cumsum([0, *widths])[:-1]
        self.ignores_env_masks = False
        """True for an agent from SB3's plain PPO, until it trains here."""
        self.mask_columns: list[int] = []
        """Where an encoded observation holds the mask, if it does. The policy sets this."""
        self.point(None, [])
        self.action_size = sum(leaf.size for leaf in self.leaves)
        self._is_plain_choice = isinstance(space, spaces.Discrete) and space.start == 0
        self._is_leaf = not self.leaves[0].path
        self._decoders = [_decoder(leaf) for leaf in self.leaves]
        self.columns = end_to_end([leaf.size for leaf in self.leaves])
        """Each leaf's columns."""
        self.is_real = np.concatenate([[holds_reals(leaf)] * leaf.size for leaf in self.leaves])
        """For each column, whether it holds a real number."""
        self.has_joints = bool(self.is_real.sum() > 1)
        """Whether several of them do, as for a robot."""
        self.is_lone_choice = [part.kind for part in self.parts] == ["choice"]
        self._rescale = rescale
        self.set_units(rescales_open_ranges=True)

    def set_units(self, rescales_open_ranges: bool) -> None:
        """Agents from before format 4 learned numbers with one bound as they are."""
        self.rescales_open_ranges = rescales_open_ranges
        units = [_units(leaf, self._rescale, rescales_open_ranges) for leaf in self.leaves]
        self.centres, self.scales = np.concatenate(units, axis=1)
        """The env's number is the stored one times its column's scale, plus its centre."""
        self.is_rescaled = bool(self.centres.any() or (self.scales != 1).any())

    def point(self, pointer: Pointer | None, sets: Sequence[tuple[Leaf, slice]]) -> None:
        """Have a choice pick a row of one of an encoder's `sets`."""
        self.pointer, self.sets = pointer, sets
        if pointer:
            before = self.leaves[: [leaf.path for leaf in self.leaves].index(pointer.action.path)]
            self.pointer_part = sum(len(_parts(leaf)) for leaf in before)
            n_groups = sum(leaf.size for leaf in before if not holds_reals(leaf))
            first = self.mask_starts[n_groups]
            self._pointer_masks = slice(first, first + pointer.rows.n_rows)
            self._pointed = next(each for each in sets if each[0].path == pointer.rows.path)

    def present(self, observations: Array) -> Array:
        """Flat masks that forbid only the rows that these encoded observations lack."""
        masks = np.ones((len(observations), self.mask_size), bool)
        if self.pointer:
            leaf, columns = self._pointed
            masks[:, self._pointer_masks] = split_rows(leaf, observations[:, columns])[1]
        return masks

    def allow_for_empty_sets(self, observations: Array, masks: Array) -> None:
        """With no row to pick, a mask may forbid them all. The env must still get an action."""
        if self.pointer and masks.size:
            own = self._pointer_masks
            masks[~(masks | self.present(observations))[:, own].any(axis=1), own.start] = True

    def real_bounds(self) -> Array:
        """A row of the real numbers' lowest values, as they are stored, and one of the highest."""
        boxes = [leaf.space for leaf in self.leaves if holds_reals(leaf)]
        bounds = np.hstack(
            [np.zeros((2, 0)), *([box.low.ravel(), box.high.ravel()] for box in boxes)]
        )
        stored: Array = (bounds - self.centres[self.is_real]) / self.scales[self.is_real]
        return stored

    @property
    def takes_env_masks(self) -> bool:
        return self.mask_size > 0 and not self.ignores_env_masks

    def batch(self, actions: Array) -> Any:
        """The rows as a vector env takes them, in new arrays. Real numbers are clipped."""
        return assemble(self.space, iter(self._decode(actions)))

    def each(self, actions: Array) -> Sequence[Any]:
        """The rows as single envs take them."""
        if self._is_plain_choice:
            return [*map(_DISCRETE_ACTIONS.__getitem__, actions.ravel().tolist())]
        if self._is_leaf:
            return list(self._decoders[0](self._in_env_units(actions)))
        return [assemble(self.space, iter(row)) for row in zip(*self._decode(actions), strict=True)]

    def each_plain(self, actions: Array) -> Sequence[Any]:
        """The same, and a little faster to step with, for envs that are known to take an `int`."""
        if self._is_plain_choice:
            return [*map(math.trunc, actions.ravel().tolist())]
        return self.each(actions)

    def _in_env_units(self, actions: Array) -> Array:
        return actions * self.scales + self.centres if self.is_rescaled else actions

    def in_stored_units(self, actions: Array) -> Array:
        """Rows whose real numbers are as the env takes them, as a policy would store them."""
        stored: Array = ((actions - self.centres) / self.scales).astype(np.float32)
        return stored

    def _decode(self, actions: Array) -> list[Array]:
        actions = self._in_env_units(actions)
        pairs = zip(self._decoders, self.columns, strict=True)
        return [decode(actions[:, columns]) for decode, columns in pairs]

    def flat_mask(self, mask: Any) -> Array:
        """One env's mask, given flat or nested like the space, as booleans."""
        flat = self.mask_entries(mask)
        if self.pointer and self.pointer.rows.is_sequence and self.is_lone_choice:
            flat = np.pad(flat, (0, max(0, self.mask_size - flat.size)))  # it may end with the set
        if flat.size != self.mask_size:
            raise InterfaceError(
                f"the action mask has {flat.size} entries, but {self.space} needs {self.mask_size}"
            )
        # A mask of 0 and -inf, made to be added to logits, would be read as its opposite.
        if flat.dtype.kind not in "biu" and not (flat.dtype.kind in "fO" and (flat >= 0).all()):
            raise InterfaceError(f"the action mask is {shown(mask)}: give 1 if legal, and 0 if not")
        legal: Array = flat != 0
        return legal

    def write_mask(self, mask: Any, out: Array) -> None:
        """`flat_mask` into `out`. The usual kind needs only a copy."""
        is_plain = type(mask) is np.ndarray and mask.dtype in _WHOLE and mask.shape == out.shape
        out[...] = mask if is_plain else self.flat_mask(mask)

    def flat_masks(self, batch: Any, envs: Array) -> Array:
        """The masks of `envs`, from a batch in which dicts are batched key by key."""
        if not len(envs):
            return np.zeros((0, self.mask_size), bool)
        pieces = self._pieces(batch, (), opens_lists=False)
        parts = [to_numpy(None if isinstance(each, tuple | list) else each) for each in pieces]
        if not (parts and all(part.ndim and part.dtype.kind in "biuf" for part in parts)):
            # There is an object for each env.
            return np.array([self.flat_mask(row_of(batch, env)) for env in envs.tolist()])
        flat = np.concatenate([part[envs].reshape(len(envs), -1) for part in parts], axis=1)
        self.flat_mask(flat[(flat >= 0).all(axis=1).argmin()])  # it refuses a bad one, if any is
        legal: Array = flat != 0
        return legal

    def _pieces(self, mask: Any, path: tuple[Any, ...], opens_lists: bool) -> list[Any]:
        """What a mask that is nested like the space holds, in the order of a flat mask."""
        if isinstance(mask, Mapping):
            below = [leaf.path for leaf in self.leaves if leaf.path[: len(path)] == path]
            inner = {each[len(path)]: mask.get(each[len(path)]) for each in below}
        elif opens_lists and isinstance(mask, tuple | list):
            inner = dict(enumerate(mask))
        else:
            return [] if mask is None else [mask]
        return [x for key in inner for x in self._pieces(inner[key], (*path, key), opens_lists)]

    def mask_entries(self, mask: Any) -> Array:
        if type(mask) is np.ndarray:
            return mask.ravel()
        pieces = self._pieces(mask, (), opens_lists=True)
        return np.array([entry for piece in pieces for entry in to_numpy(piece).ravel().tolist()])

    def allows(self, actions: Array, masks: Array) -> bool:
        """Whether every row's action is legal under its flat mask."""
        entries = self.mask_starts + actions[:, ~self.is_real].astype(int)
        return bool(np.take_along_axis(masks, entries.astype(int), axis=1).all())

    def rows_without_action(self, masks: Array) -> Array:
        """Indices of the flat masks that leave some choice or bit with no legal value."""
        possible = np.logical_or.reduceat(masks, self.mask_starts, axis=1)
        return np.flatnonzero(~possible.all(axis=1))


def _parts(leaf: Leaf) -> list[ActionPart]:
    if isinstance(leaf.space, spaces.MultiBinary):
        return [ActionPart("bits", leaf.size)]
    if isinstance(leaf.space, spaces.Box) and any(n > _MOST_WHOLE_NUMBERS for _, n in leaf.choices):
        raise UsageError(
            f"each whole number in the actions' {leaf.space} is a choice of its own, and an entry "
            f"may have {_MOST_WHOLE_NUMBERS:,}: use a float Box, and round in the env"
        )
    return [ActionPart("choice", n) for _, n in leaf.choices] or [ActionPart("reals", leaf.size)]


def needs_rescaling(space: Space, log_std: float) -> bool:
    """Whether some real number's range is out of keeping with a new policy's actions.

    Those lie around 0, give or take 1 or the deviation that the user chose.
    """
    std = math.exp(min(log_std, 80.0))
    for leaf in filter(holds_reals, leaves(space, "action")):
        low, high = _bounds(leaf)
        reach = np.maximum(-low, high)
        is_off_zero = (low > 0) | (high < 0)
        is_wide = np.isfinite(reach) & (reach > _ORDINARY_FACTOR * max(1, std))
        is_narrow = reach < min(1, std) / _ORDINARY_FACTOR
        if ((is_off_zero | is_wide | is_narrow) & (low < high)).any():
            return True
    return False


def holds_reals(leaf: Leaf) -> bool:
    return isinstance(leaf.space, spaces.Box) and not leaf.choices


def _bounds(leaf: Leaf) -> tuple[Array, Array]:
    """Flat, and infinite where there is none."""
    low, high = leaf.space.low.astype(float).ravel(), leaf.space.high.astype(float).ravel()
    return np.where(low > -UNBOUNDED, low, -np.inf), np.where(high < UNBOUNDED, high, np.inf)


def _units(leaf: Leaf, rescale: bool, open_ranges: bool) -> Array:
    """A row of the centres of a leaf's columns, and one of their scales."""
    units = np.repeat([[0.0], [1.0]], leaf.size, axis=1)
    if rescale and holds_reals(leaf):
        low, high = _bounds(leaf)
        # A lone bound is all that is known of the units, so the range is taken to be as long.
        at = (low > 0) & np.isinf(high) & open_ranges
        high[at] = low[at] + np.maximum(low[at], 2)
        at = (high < 0) & np.isinf(low) & open_ranges
        low[at] = high[at] + np.minimum(high[at], -2)
        at = np.isfinite(low) & (low < high) & np.isfinite(high)
        units[:, at] = (high[at] + low[at]) / 2, (high[at] - low[at]) / 2
    return units


def _decoder(leaf: Leaf) -> Callable[[Array], Array]:
    """From a leaf's columns to a new array of its values."""
    space, shape, dtype = leaf.space, (-1, *leaf.space.shape), leaf.space.dtype
    if leaf.choices:
        firsts = np.array([first for first, _ in leaf.choices])
        return partial(_decode_choices, firsts, shape, dtype)
    if isinstance(space, spaces.Box):
        # NumPy clips many short rows several times as fast to one number as to a row of them.
        low, high = (x.flat[:1] if (x == x.flat[0]).all() else x for x in (space.low, space.high))
        return partial(_decode_reals, low, high, shape)
    return partial(_decode_choices, 0, shape, dtype)


def _decode_choices(firsts: Any, shape: tuple[int, ...], dtype: Any, columns: Array) -> Array:
    values: Array = (columns.astype(np.int64) + firsts).astype(dtype, copy=False)
    return values.reshape(shape)


def _decode_reals(low: Array, high: Array, shape: tuple[int, ...], columns: Array) -> Array:
    values: Array = np.minimum(np.maximum(columns.reshape(shape), low), high)
    return values.astype(low.dtype, copy=False)
