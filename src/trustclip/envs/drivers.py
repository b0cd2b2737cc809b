"""Drivers step a batch of envs and leave the results, encoded, in arrays that never move.

Whatever the env's autoreset mode, after a step `observations` is what the policy acts on next, and
`final_observations` holds the last observation of each episode that has just ended. With several
agents, each has a row of its own, which is one env as far as the rest of the program can tell.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.tensors import Array
from trustclip.envs import checks
from trustclip.envs.generators import GlobalGenerators
from trustclip.envs.requests import Request
from trustclip.envs.roster import ONE_AGENT, Roster
from trustclip.envs.saving import packed, unpacked
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Space
from trustclip.envs.stepping.arrays import StepArrays
from trustclip.envs.stepping.episodes import EpisodeEnd, GameEnd, drained
from trustclip.envs.stepping.numbers import Numbers
from trustclip.errors import UsageError


class DriverConfig(NamedTuple):
    """What an adapter needs, besides the envs, to make their driver."""

    encoder: ObservationEncoder
    codec: ActionCodec
    info_keys: Sequence[str]
    roster: Roster = ONE_AGENT
    arrays: StepArrays | None = None
    """In a worker, its rows of the shared arrays."""
    first: int = 0
    """In a worker, the number of its first env."""
    evaluating: bool = False
    """An env whose episode ends is then left alone, where it can be, until the next `reset`."""


class Driver(ABC):
    """Steps the envs of one interface. An adapter makes it."""

    envs: Sequence[Any] = ()
    """The single envs that it steps in this process, if any."""
    skips_steps = False
    """An env spends a step on each reset."""
    is_compiled = False
    """A step needs no Python."""
    may_draw_globally = True
    """False if no user's code runs here, so that the global generators need not be swapped."""

    def __init__(
        self,
        n_envs: int,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        arrays: StepArrays | None = None,
        roster: Roster = ONE_AGENT,
    ) -> None:
        self.n_envs, self.encoder, self.codec, self.roster = n_envs, encoder, codec, roster
        self.arrays = arrays = arrays or roster.blank_arrays(n_envs, encoder, codec)
        self.observations, self.final_observations = arrays.observations, arrays.final_observations
        self.rewards = arrays.rewards
        self.terminated, self.truncated = arrays.terminated, arrays.truncated
        self.valid, self.deciding = arrays.valid, arrays.deciding
        self.idle = np.zeros(n_envs, bool)
        """The next step only resets this env."""
        self.generators = GlobalGenerators()
        self.masks: Array | None = None
        """None unless the first reset gave masks."""
        self.final_info, self.final_info_columns = np.zeros((n_envs, 0)), dict[str, int]()
        """For a driver with no `drain_episodes`: each env's last info, and each key's column."""
        self.numbers = Numbers()
        """For the log, from a driver that runs in the trainer's process."""
        self.on_close = contextlib.ExitStack()
        """Closes the envs that were made for this driver."""
        self._masks_if_any: Array | None = arrays.masks
        self._episodes: list[EpisodeEnd] = []
        self._n_steps = 0
        self._warned_of_bounds = False

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        """Step the envs inside this, and do anything else that runs their code."""
        own = self.generators.in_use() if self.may_draw_globally else contextlib.nullcontext()
        with own, self.naming_errors():
            yield

    def start(self, seed: int | None) -> None:
        """`reset`, with the global generators seeded too."""
        with self.playing():
            if seed is not None:
                self.seed_generators(seed)
            self.reset(seed)

    def seed_generators(self, seed: int) -> None:
        if self.may_draw_globally:
            self.generators.seed(seed)

    def save_generators(self) -> dict[str, Any]:
        """The global generators that have been drawn from, by each process's first env."""
        drawn = self.generators.drawn_from()
        return {str(self.generators.first_env): packed(drawn)} if drawn else {}

    def load_generators(self, seed: int, saved: dict[str, Any]) -> None:
        self.seed_generators(seed)
        if drawn := saved.get(str(self.generators.first_env)):
            self.generators.restore(unpacked(drawn))

    @abstractmethod
    def reset(self, seed: int | None) -> None:
        """Start an episode in every env. Env i is seeded with `seed + i`."""

    @abstractmethod
    def step(self, actions: Array) -> None:
        """`actions` has a row for each env, as it was sampled, and is left as it is."""

    def save_state(self) -> Any:
        """The envs' own state, or None if they cannot give it."""
        return None

    def load_state(self, state: Any) -> bool:
        """Restore what `save_state` gave, after a reset. Gives whether that worked."""
        return False

    def ask(self, request: Request) -> list[Any]:
        """Each env's answer, or the only one if one object stands for them all."""
        if not self.envs:
            raise UsageError(f"a callback cannot reach the envs of a {type(self).__name__}")
        return [request.put_to(env) for env in self.envs]

    def stepper(self, actions: Array) -> Task:
        """A task that steps by whatever `actions` holds at the time."""
        return partial(self.step, actions)

    def shard_stepper(self, actions: Array, rows: slice) -> Task:
        """The same for some of the envs, on any thread. Only a compiled driver has one."""
        raise NotImplementedError

    def drain_episodes(self) -> list[EpisodeEnd]:
        """Every end since the last call or reset, by step and then env.

        It may give none at all, if the envs said nothing about them.
        """
        return drained(self._episodes)

    def drain_games(self) -> list[GameEnd]:
        """The same for whole games, if the envs have several agents."""
        return []

    def recorded_scores(self) -> dict[int, float]:
        """By env, the true score so far, where a wrapper records one for `info["episode"]`."""
        return {}

    def env_to_draw(self) -> Any:
        """Something with the `render_mode` and `render` of the first env or of all, or None."""
        return self.envs[0] if self.envs else None

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        """Names the function in an error of compiled code, which has no traceback."""
        return contextlib.nullcontext()

    def close(self) -> None:
        self.on_close.close()

    def _forget_ends(self) -> None:
        self._episodes.clear()

    def _check_bounds(self, method: str, observation: Any, space: Space) -> None:
        if not self._warned_of_bounds:
            self._warned_of_bounds = checks.warn_if_out_of_bounds(method, observation, space)

    def _expect_masks(self, found: bool) -> None:
        if self._masks_if_any is not None and found and self.codec.takes_env_masks:
            self.masks = self._masks_if_any
        self._masks_if_any = None
