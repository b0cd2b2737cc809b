"""Between a policy's flat action rows and the actions and masks that an env speaks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.envs.spaces import Leaf, Space, assemble, leaves
from trustclip.errors import UsageError


class ActionPart(NamedTuple):
    """One choice among `size`, or `size` bits, or `size` real numbers."""

    kind: Literal["choice", "bits", "reals"]
    size: int


class ActionCodec:
    """A stored action has a column for each choice (counted from 0), bit and real number.

    A flat mask has an entry for each value of each choice, and two for each bit.
    """

    def __init__(self, space: Space) -> None:
        self.space, self.leaves = space, leaves(space, "action")
        self.parts = [part for leaf in self.leaves for part in _parts(leaf)]
        groups = [[n] if kind == "choice" else [2] * n for kind, n in self.parts if kind != "reals"]
        widths = [width for group in groups for width in group]
        self.mask_size, self._mask_starts = sum(widths), np.cumsum([0, *widths])[:-1]
        self._is_plain_choice = isinstance(space, spaces.Discrete) and space.start == 0
        self._widths = [leaf.size for leaf in self.leaves]

    def batch(self, actions: Array) -> Any:
        """The rows as a vector env takes them. Real numbers are clipped to their bounds."""
        return (
            actions[:, 0] if self._is_plain_choice else assemble(self.space, self._decode(actions))
        )

    def each(self, actions: Array) -> Sequence[Any]:
        """The rows as single envs take them."""
        if self._is_plain_choice:
            choices: list[int] = actions.ravel().tolist()
            return choices
        return [assemble(self.space, iter(row)) for row in zip(*self._decode(actions), strict=True)]

    def _decode(self, actions: Array) -> Any:
        start = 0
        for (_, space), width in zip(self.leaves, self._widths, strict=True):
            values = actions[:, start : start + width].reshape(len(actions), *space.shape)
            start += width
            if isinstance(space, spaces.Box):
                values = np.minimum(np.maximum(values, space.low), space.high)
            elif not isinstance(space, spaces.MultiBinary):
                values = values.astype(np.int64) + space.start
            yield values.astype(space.dtype, copy=False)

    def flat_mask(self, mask: Any) -> Array:
        """One env's mask, given flat or nested like the space, as booleans."""
        flat = mask.ravel() if type(mask) is np.ndarray else np.array(self._entries(mask, ()))
        if flat.size != self.mask_size:
            raise UsageError(
                f"the action mask has {flat.size} entries, but {self.space} needs {self.mask_size}"
            )
        legal: Array = flat != 0
        return legal

    def _entries(self, mask: Any, path: tuple[Any, ...]) -> list[Any]:
        if isinstance(mask, Mapping):
            depth = len(path)
            keys = dict.fromkeys(
                leaf.path[depth] for leaf in self.leaves if leaf.path[:depth] == path
            )
            return [entry for key in keys for entry in self._entries(mask.get(key), (*path, key))]
        if isinstance(mask, tuple | list):
            return [
                entry for at, part in enumerate(mask) for entry in self._entries(part, (*path, at))
            ]
        return [] if mask is None else np.ravel(mask).tolist()

    def rows_without_action(self, masks: Array) -> Array:
        """Indices of the flat masks that leave some choice or bit with no legal value."""
        possible = np.logical_or.reduceat(masks, self._mask_starts, axis=1)
        return np.flatnonzero(~possible.all(axis=1))


def _parts(leaf: Leaf) -> list[ActionPart]:
    if isinstance(leaf.space, spaces.MultiBinary):
        return [ActionPart("bits", leaf.size)]
    if isinstance(leaf.space, spaces.Box) and not np.issubdtype(leaf.space.low.dtype, np.floating):
        raise UsageError(
            f"actions in a Box of {leaf.space.dtype} are not supported: use MultiDiscrete"
        )
    return [ActionPart("choice", n) for _, n in leaf.choices] or [ActionPart("reals", leaf.size)]
