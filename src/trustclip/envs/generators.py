"""Gives envs the global random generators of NumPy, Python and torch to themselves.

While a driver's envs run, those generators hold states that came from the run's seed, and a
checkpoint keeps them. In between they hold the user's states, as if no env had drawn from them.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class _Generator(NamedTuple):
    """A state is a tuple, a dict or bytes that `==` can compare and `packed` can store."""

    seed: Callable[[int], Any]
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)  # noqa: NPY002
    words = state["state"].items()
    return state | {"state": {name: np.asarray(each).tolist() for name, each in words}}


def _generators() -> dict[str, _Generator]:
    found = {
        "numpy": _Generator(np.random.seed, _numpy_state, np.random.set_state),
        "python": _Generator(random.seed, random.getstate, random.setstate),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = _Generator(
            torch.default_generator.manual_seed,
            lambda: torch.get_rng_state().numpy().tobytes(),
            lambda state: torch.set_rng_state(torch.asarray(bytearray(state), dtype=torch.uint8)),
        )
    return found


def _states() -> dict[str, Any]:
    return {name: generator.get() for name, generator in _generators().items()}


def _install(states: dict[str, Any]) -> None:
    for name, generator in _generators().items():
        if name in states:
            generator.set(states[name])


def seed_global_generators(*keys: int) -> None:
    seeds = np.random.SeedSequence([len(keys), *map(int, keys)]).generate_state(3).tolist()
    for generator, seed in zip(_generators().values(), seeds, strict=False):
        generator.seed(seed)


class GlobalGenerators:
    """The states that the global generators have for the envs of one process."""

    def __init__(self) -> None:
        self.first_env = 0
        """The number of the process's first env, so that workers draw different numbers."""
        self._states: dict[str, Any] = {}
        """Out of date while they are in use."""
        self._seeded: dict[str, Any] = {}
        """As the last seed left them."""
        self._is_in_use = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """This takes as long as ten steps of a cheap env, so put a whole rollout inside it."""
        if self._is_in_use:
            yield
            return
        users = _states()
        try:
            self._is_in_use = True
            _install(self._states)
            yield
        finally:
            self._is_in_use = False
            self._states = _states()
            _install(users)

    def seed(self, seed: int) -> None:
        with self.in_use():
            seed_global_generators(seed, self.first_env)
            self._seeded = _states()

    def drawn_from(self) -> dict[str, Any]:
        """The states that the seed would not give again. Most envs leave none."""
        states = _states() if self._is_in_use else self._states
        return {name: state for name, state in states.items() if state != self._seeded.get(name)}

    def restore(self, states: dict[str, Any]) -> None:
        with self.in_use():
            _install(states)
