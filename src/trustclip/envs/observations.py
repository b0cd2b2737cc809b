"""Observations as the arrays that a policy reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.envs.spaces import Space, is_image, leaves
from trustclip.errors import UsageError


class ObservationEncoder:
    """Lays the leaves of a space end to end as float32, with discrete values one-hot.

    With `keep_shape`, a lone Box keeps its shape, and an image stays uint8.
    """

    def __init__(self, space: Space, keep_shape: bool = False) -> None:
        self.space, self.leaves = space, leaves(space, "observation")
        self._choices = [leaf.choices for leaf in self.leaves]
        self._sizes = [sum(n for _, n in leaf.choices) or leaf.size for leaf in self.leaves]
        self.size = sum(self._sizes)
        self.is_box = isinstance(space, spaces.Box)
        self.shape = (space.shape or (1,)) if keep_shape and self.is_box else (self.size,)
        self.dtype = np.dtype(np.uint8 if keep_shape and is_image(space) else np.float32)

    @property
    def continuous(self) -> Array:
        """Which inputs come from a Box. Only those are normalised."""
        return np.repeat([isinstance(leaf.space, spaces.Box) for leaf in self.leaves], self._sizes)

    def features(self, given: Sequence[str] | None) -> tuple[list[str], Array]:
        """Names of the observation's entries, `given` or made up, and each input's entry."""
        names, widths = [], []
        for leaf in self.leaves:
            stem = leaf.name if leaf.path and isinstance(leaf.path[0], str) else ""
            stem = stem or ".".join(filter(None, ["observation", leaf.name]))
            indices = np.ndindex(leaf.space.shape)
            names += [stem if leaf.size == 1 else f"{stem}{list(index)}" for index in indices]
            widths += [n for _, n in leaf.choices] or [1] * leaf.size
        if given is not None:
            n_entries, names = len(names), list(map(str, given))
            if not n_entries == len(names) == len(set(names)):
                raise UsageError(
                    f"feature_names must be {n_entries} different names, one for each entry"
                )
        return names, np.repeat(np.arange(len(names)), widths)

    def write(self, observation: Any, out: Array) -> None:
        """Encode one observation into `out`, which has this encoder's `shape`."""
        if self.is_box and type(observation) is np.ndarray and observation.shape == self.shape:
            out[...] = observation
            return
        flat, start = out.reshape(-1), 0
        for leaf, choices, size in zip(self.leaves, self._choices, self._sizes, strict=True):
            try:
                values = np.asarray(leaf.pick(observation))
            except (LookupError, TypeError) as error:
                raise UsageError(f"the observation has no entry {leaf.name!r}") from error
            if values.shape != leaf.space.shape and not values.size == leaf.size == 1:
                raise UsageError(f"an observation of shape {values.shape} is not in {leaf.space}")
            flat[start : start + size] = 0 if choices else values.ravel()
            position = start
            for (first, count), value in zip(choices, values.flat, strict=False):
                if not (first <= value < first + count and value == int(value)):
                    raise UsageError(f"the observation {values} is not in {leaf.space}")
                flat[position + int(value) - first] = 1
                position += count
            start += size

    def encode(self, observation: Any) -> Array:
        """One observation as a batch of one."""
        if self.dtype == np.uint8 and np.asarray(observation).dtype.kind == "f":
            raise UsageError("the agent takes images as whole numbers from 0 to 255, not as floats")
        batch = np.empty((1, *self.shape), self.dtype)
        self.write(observation, batch[0])
        return batch
