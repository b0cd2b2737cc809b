"""The loop that plays outside training: for evaluations, matches, explanations and films."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.drivers import Driver
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.envs.stepping.episodes import GameEnd, SeatResult
from trustclip.envs.stepping.screen import LARGEST
from trustclip.envs.stepping.step_limit import StepLimit

Actor: TypeAlias = Callable[[], Array]
"""Is called once before each step of the envs that it was made for. Gives a row for each."""


class Round:
    """One episode in each env that is `playing`, from a reset.

    `games` is the driver beneath any opponents, which sees every seat's rewards.
    """

    def __init__(
        self, envs: EnvBatch, games: Driver, playing: Sequence[int], step_limit: StepLimit
    ) -> None:
        self._envs, self._games = envs, games
        self._playing = playing
        self._step_limit = step_limit
        self.results: list[dict[int, SeatResult]] = []
        """Of each env, by seat, once the round is over. After a bad step the scores are NaN."""
        self.n_cut = 0

    def play(self, actor: Actor) -> None:
        for _ in self.steps(actor):
            pass

    def steps(self, actor: Actor) -> Iterator[None]:
        """Pauses each time the actor has chosen, before the envs take the step."""
        envs, games, step_limit = self._envs, self._games, self._step_limit
        n_seats = games.roster.rows_per_env
        waited_for, spoiled = set(self._playing), set[int]()
        ended: dict[int, dict[int, SeatResult]] = {}

        def spoil(rows: Array) -> None:
            spoiled.update(waited_for.intersection((np.flatnonzero(rows) // n_seats).tolist()))

        envs.screen.on_skip = spoil
        envs.waited_for = waited_for
        # Unlike the envs' own sums, these outlast a lost life.
        scores, decisions = np.zeros(games.n_envs), np.zeros(games.n_envs, int)
        at_limit: list[dict[int, SeatResult]] = []
        last_end = 0
        for step in range(1, step_limit.wait + 1):
            decisions += games.deciding
            envs.actions[...] = actor()
            yield
            envs.step()
            scores += games.rewards
            if envs.screen.skips:  # a simulator that blows up gives huge numbers before NaN
                spoil(abs(games.rewards) >= LARGEST)
            if (games.terminated | games.truncated).any():
                for end in _drain_games(envs):
                    if end.env in waited_for:
                        waited_for.remove(end.env)
                        ended[end.env] = end.results
                        last_end = step
            if step == step_limit.cut_at:
                at_limit = _results_so_far(games, scores, decisions)
                waited_for -= spoiled  # an env may never recover
            if not waited_for:
                break
        ended |= {env: dict.fromkeys(range(n_seats), SeatResult(math.nan)) for env in spoiled}
        self.results = [ended[env] if env in ended else at_limit[env] for env in self._playing]
        self.n_cut = len(self._playing) - len(ended)
        step_limit.record(last_end, self.n_cut > 0)


def _drain_games(envs: EnvBatch) -> list[GameEnd]:
    """One agent's episode counts as a game with one seat."""
    episodes = envs.drain_episodes()
    if envs.driver.roster.agents:
        return envs.driver.drain_games()
    return [GameEnd(envs.calls, each.env, {0: SeatResult(*each[1:])}) for each in episodes]


def _results_so_far(games: Driver, scores: Array, decisions: Array) -> list[dict[int, SeatResult]]:
    scores = scores.copy()
    for env, score in games.recorded_scores().items():  # the rewards may be clipped, as in Atari
        scores[env] = score
    seats = np.reshape([*map(SeatResult, scores, decisions)], (-1, games.roster.rows_per_env))
    return [dict(enumerate(each)) for each in seats]
