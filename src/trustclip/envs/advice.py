"""Warnings about envs that keep to the interface, but would train badly or unrepeatably."""

import contextlib
import random
import warnings
from collections.abc import Iterable, Iterator

import numpy as np

_SELF_NORMALISING = {"NormalizeObservation", "NormalizeReward", "VecNormalize"}
_ROLLOUTS_WATCHED, _MOST_DRAWS_IN_A_RESET = 3, 100_000


def warn_if_self_normalising(layer_names: Iterable[str]) -> None:
    for name in _SELF_NORMALISING.intersection(layer_names):
        warnings.warn(
            f"{name} changes the returns shown or keeps statistics that are not saved and "
            "start afresh in evaluation: use the normalize setting instead",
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
