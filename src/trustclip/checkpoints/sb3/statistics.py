"""The statistics of a `VecNormalize`, as the moments that a policy's normalisers hold."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.cpu.moments import EPSILON, LIMIT
from trustclip.backends.tensors import Array
from trustclip.checkpoints.sb3.views import View
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Leaf
from trustclip.errors import UsageError

_COARSEST_STEP = 0.1
"""The most that float32 may round an observation by, in its deviations."""


class Moments(NamedTuple):
    """What SB3's `RunningMeanStd` holds."""

    n_samples: Any
    mean: Any
    var: Any

    def rows(self) -> Array:
        """Count, mean and sum of squared deviations, with a column for each number."""
        return np.reshape([self.n_samples, self.mean, self.var * self.n_samples], (3, -1))


class Statistics(NamedTuple):
    """The moments of what a `VecNormalize` normalises."""

    observations: dict[tuple[Any, ...], Moments]
    """By the path of each entry that is normalised."""
    rewards: Moments | None = None

    @property
    def are_new(self) -> bool:
        """Whether the observations' are those of a `VecNormalize` that has seen nothing."""
        return any(
            not np.any(each.mean) and np.all(np.equal(each.var, 1)) and np.max(each.n_samples) < 1
            for each in self.observations.values()
        )


def read_statistics(given: Any, default_count: int) -> Statistics:
    """From a `VecNormalize`, a dict with its mean and variance, or None."""
    if given is None:
        return Statistics({})
    if isinstance(given, Mapping) and {"mean", "var"} <= given.keys() <= {"mean", "var", "count"}:
        whole = Moments(given.get("count", default_count), given["mean"], given["var"])
        if not isinstance(whole.mean, Mapping):
            return Statistics({(): whole})
        return Statistics({(key,): _entry(whole, key) for key in whole.mean})
    if not hasattr(given, "ret_rms"):
        raise UsageError(
            'vec_normalize must be a VecNormalize or {"mean": ..., "var": ...}. Its file is a '
            "pickle, so open it yourself, with VecNormalize.load, if you trust it"
        )
    rewards = _of_running(given.ret_rms) if given.norm_reward else None
    if not given.norm_obs:
        return Statistics({}, rewards)
    if (given.clip_obs, given.epsilon) != (LIMIT, EPSILON):
        raise UsageError("only VecNormalize's default clip_obs and epsilon are supported")
    if not isinstance(given.obs_rms, dict):
        return Statistics({(): _of_running(given.obs_rms)}, rewards)
    keys = given.norm_obs_keys
    return Statistics({(key,): _of_running(given.obs_rms[key]) for key in keys}, rewards)


def _entry(whole: Moments, key: str) -> Moments:
    return Moments._make(each.get(key) if isinstance(each, Mapping) else each for each in whole)


def _of_running(running: Any) -> Moments:
    return Moments(running.count, running.mean, running.var)


def refuse_other_sizes(statistics: Statistics, leaves: list[Leaf], has_stack: bool) -> None:
    """Refuse those of a whole stack for one frame and, if the env `has_stack`, the reverse."""
    for leaf in leaves:
        if leaf.path in statistics.observations:
            shape = np.shape(statistics.observations[leaf.path].mean)
            size = np.prod(shape)
            if size > leaf.size or (has_stack and shape and size < leaf.size):
                raise UsageError(
                    f"the statistics do not fit {leaf.space}: they have shape {shape}. Give the "
                    "VecEnv with its VecNormalize and VecFrameStack, nested as in training"
                )


def observation_moments(
    statistics: Statistics,
    encoder: ObservationEncoder,
    views: Mapping[tuple[Any, ...], View],
    blank: Array,
) -> Array:
    """`blank`, with the columns of each normalised entry filled in."""
    moments = blank.copy()
    for leaf, columns in zip(encoder.leaves, encoder.columns, strict=True):
        found = statistics.observations.get(leaf.path)
        if encoder.continuous[columns].any() != (found is not None):
            raise UsageError(
                "statistics are needed for just the Boxes that are not a CNN's images, so "
                f"norm_obs_keys must name all of those: see {leaf.name or 'the observation'!r}"
            )
        if found is not None:
            moments[:, columns] = _in_shape_of(leaf, found, views[leaf.path]).rows()
    return moments


def _in_shape_of(leaf: Leaf, found: Moments, view: View) -> Moments:
    shape = leaf.space.shape
    try:
        if view.is_transposed_first:
            arrays = [np.broadcast_to(x, np.roll(shape, 1)).transpose(1, 2, 0) for x in found]
        else:
            arrays = [np.broadcast_to(x, shape) for x in found]
        count, mean, var = np.array(arrays, float)
        if not (np.isfinite([count, mean, var]).all() and var.min() >= 0 < count.min()):
            raise ValueError("they must be finite, and not negative")
    except (TypeError, ValueError) as error:
        raise UsageError(f"the statistics do not fit {leaf.space}: {error}") from error
    rounding = np.abs(mean) * np.finfo(np.float32).eps / np.sqrt(var + EPSILON)
    if not np.can_cast(leaf.space.dtype, np.float32) and rounding.max() > _COARSEST_STEP:
        raise UsageError(
            f"{leaf.name or 'the observation'!r} varies too little around "
            f"{mean.flat[rounding.argmax()]:.3g} for float32, in which trustclip reads it: "
            "subtract that in the env and from the mean"
        )
    return Moments(count, mean, var)
