"""Plays an episode, and gives what each decision rested on."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.drivers import Driver
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.explain.history import History
from trustclip.games.matches import Match
from trustclip.games.player import PolicyActor
from trustclip.games.rounds import Round
from trustclip.policies.base import Policy

_STEPS_BACK = 32  # so that an episode takes a time in proportion to its length


class Decisions(PolicyActor):
    """A greedy episode of the first env. Iterating plays it, and gives a history before each move.

    In a game, the history is that of the first of the agent's seats that is to move.
    """

    def __init__(
        self, policy: Policy, games: Driver, seed: int, limit: StepLimit, match: Match | None = None
    ) -> None:
        driver = match.first_leg(seed).seat(games, policy, policy.codec, True) if match else games
        self._envs = EnvBatch(driver, seed, on_bad_step=policy.config.on_bad_step)
        self._envs.begin()
        super().__init__(policy, self._envs)
        self.round = Round(self._envs, games, [0], limit)
        length, seats = _STEPS_BACK if policy.memory_size else 1, range(driver.roster.rows_per_env)
        self._recent = [deque[tuple[Array, Array]](maxlen=length) for _ in seats]
        """Each seat's latest inputs, with the memory that they met."""

    def _moving(self) -> list[int]:
        return np.flatnonzero(self._envs.deciding[: len(self._recent)]).tolist()

    def observe(self) -> None:
        super().observe()
        batch = self.player.batch
        for seat in self._moving():
            if self._envs.seen.starts[seat]:  # as it does after a lost life
                self._recent[seat].clear()
            self._recent[seat].append((batch.inputs[seat].copy(), batch.memory[[seat]]))

    def __iter__(self) -> Iterator[History]:
        for _ in self.round.steps(self):
            if moving := self._moving():  # or it is an opponent's turn
                recent, masks = self._recent[moving[0]], self._envs.seen.masks[moving[:1]]
                inputs = np.array([row for row, _ in recent])
                n_steps = len(recent) + self.player.policy.n_frames - 1
                yield History(inputs, recent[0][1], masks, n_steps)
