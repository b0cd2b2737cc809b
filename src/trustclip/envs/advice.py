"""Warnings about envs that keep to the interface, but would train badly or unrepeatably."""

import contextlib
import math
import random
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.envs.checks import shown
from trustclip.envs.spaces.actions import UNBOUNDED, ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder

_SELF_NORMALISING = {"NormalizeObservation", "NormalizeReward", "VecNormalize"}
_NARROWEST, _WIDEST = 0.1, 30.0
_LARGEST_CODE = 31
_ROLLOUTS_WATCHED, _MOST_DRAWS_IN_A_RESET = 3, 100_000


def warn_if_self_normalising(layer_names: Iterable[str]) -> None:
    for name in _SELF_NORMALISING.intersection(layer_names):
        warnings.warn(
            f"{name} changes the returns shown or keeps statistics that are not saved and "
            "start afresh in evaluation: use the normalize setting instead",
            stacklevel=1,
        )


def warn_of_action_bounds(codec: ActionCodec, log_std: float) -> None:
    """A new policy's actions are near 0. Those that are all clipped alike teach it nothing."""
    std = math.exp(min(log_std, 80.0))
    for leaf in codec.leaves:
        if leaf.choices or not isinstance(leaf.space, spaces.Box):
            continue
        low, high = leaf.space.low.astype(float).ravel(), leaf.space.high.astype(float).ravel()
        width = np.minimum(high, UNBOUNDED) - np.maximum(low, -UNBOUNDED)
        is_far = (low >= max(1, std)) | (high <= -max(1, std))
        is_wide = (width > _WIDEST * max(1, std)) & (width < UNBOUNDED)
        is_narrow = width < _NARROWEST * min(1, std)
        is_rescaled = codec.is_rescaled & (width < UNBOUNDED)
        for at in np.flatnonzero((is_far | is_wide | is_narrow) & (width > 0) & ~is_rescaled)[:1]:
            cure = "set rescale_actions" if width[at] < UNBOUNDED else "give it both its bounds"
            warnings.warn(
                f"an action runs from {low[at]:g} to {high[at]:g}, but a new policy's actions are "
                f"near 0, give or take {std:.2g}, and it may never learn: {cure}",
                stacklevel=1,
            )


def warn_of_codes_in_images(encoder: ObservationEncoder, inputs: Array) -> None:
    """`inputs` are a rollout's encoded observations."""
    rows, stops = inputs.reshape(-1, encoder.size), np.cumsum(encoder.sizes)
    for index in np.flatnonzero(encoder.is_image):
        leaf, stop = encoder.leaves[index], stops[index]
        if 0 < (largest := rows[:, stop - leaf.size : stop].max()) <= _LARGEST_CODE:
            warnings.warn(
                f"{shown(leaf.name) if leaf.path else 'the observation'} is taken for an image and "
                f"divided by 255, but its largest value so far is {largest:g}. If it holds codes, "
                "set policy='mlp', or give its Box their true upper bound",
                stacklevel=1,
            )


class GlobalDraws:
    """Notices draws from the process's global generators, which a run's seed does not reach."""

    def __init__(self) -> None:
        self._rollouts_left = _ROLLOUTS_WATCHED
        self._seeded: set[str] = set()

    @contextlib.contextmanager
    def during_reset(self) -> Iterator[None]:
        """An env that seeds a global generator from its own seed does repeat."""
        before = _global_states()
        yield
        after = _global_states()
        self._seeded = {name for name in before if not _leads_to(before[name], after[name])}

    @contextlib.contextmanager
    def during_rollout(self) -> Iterator[None]:
        if not self._rollouts_left:
            yield
            return
        self._rollouts_left, before = self._rollouts_left - 1, _global_states()
        yield
        for name, state in _global_states().items():
            if state != before[name] and name not in self._seeded:
                self._rollouts_left = 0
                warnings.warn(
                    f"the env draws from the global {name}, so the seed will not repeat this run: "
                    "have it draw from its own np_random, or set n_workers",
                    stacklevel=1,
                )


def _global_states() -> dict[str, tuple[int, ...]]:
    """Both are Mersenne Twisters, whose state is 624 words and a position among them."""
    state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    numpys = (*state["key"].tolist(), state["pos"]) if "pos" in state else ()
    return {"np.random": numpys, "random module": random.getstate()[1]}


def _leads_to(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    """Whether drawing alone, with no new seed, gets from one state to the other."""
    if before[:-1] == after[:-1]:
        return True
    generator = random.Random()
    generator.setstate((3, before, None))
    for _ in range(_MOST_DRAWS_IN_A_RESET // 624):
        generator.getrandbits(32 * 624)
        if generator.getstate()[1][:-1] == after[:-1]:
            return True
    return False
