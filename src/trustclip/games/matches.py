"""Who plays which seat in an evaluation, and how the agent did in each."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from trustclip.envs.drivers import Driver
from trustclip.envs.spaces.tree import Space, leaves, same_layout
from trustclip.envs.stepping.batch import Episode
from trustclip.envs.stepping.episodes import SeatResult
from trustclip.errors import UsageError
from trustclip.games.opponents import AGENT, OpponentDriver, seats_shown
from trustclip.policies.base import Policy

Results: TypeAlias = dict[int, SeatResult]
Opponent: TypeAlias = Policy | Literal["random"] | None


class Record(NamedTuple):
    """How the agent did in one seat of a game."""

    wins: int
    draws: int
    losses: int
    mean_return: float


class Match:
    """Against an opponent, the agent has seat g of game g, going round. Else it has them all.

    An env with one agent is a game with one seat.
    """

    def __init__(self, games: Driver, agent: Policy, opponent: Opponent, greedy: bool) -> None:
        self._n_seats = games.roster.rows_per_env
        self._has_opponent = opponent is not None
        self._names = games.roster.agents
        self.played: list[Results] = []
        self.driver = games
        if opponent is not None:
            policy = None if opponent == "random" else opponent
            if policy:
                _refuse_misfit(policy, agent, self._n_seats)
            self.driver = OpponentDriver(games, [policy], self._line_up, greedy)

    def _agent_seats(self, game: int) -> Sequence[int]:
        return [game % self._n_seats] if self._has_opponent else range(self._n_seats)

    def _line_up(self, env: int, _: np.random.Generator) -> list[int]:
        seats = self._agent_seats(len(self.played) + env)
        return [AGENT if seat in seats else 0 for seat in range(self._n_seats)]

    def episodes(self) -> list[Episode]:
        """Each game as the agent had it."""
        return [
            _as_episode(
                game, [results[seat] for seat in self._agent_seats(game) if seat in results]
            )
            for game, results in enumerate(self.played)
        ]

    def records(self) -> dict[str, Record]:
        """By the name of each seat's agent."""
        return {name: self._record(seat) for seat, name in enumerate(self._names)}

    def _record(self, seat: int) -> Record:
        games = [
            results
            for game, results in enumerate(self.played)
            if seat in results and seat in self._agent_seats(game)
        ]
        verdicts = [_verdict(seat, results) for results in games]
        mean_return = float(np.mean([each[seat].score for each in games])) if games else math.nan
        return Record(verdicts.count(1), verdicts.count(0), verdicts.count(-1), mean_return)


def _as_episode(game: int, seats: Sequence[SeatResult]) -> Episode:
    """The means over the agent's seats."""
    seats = seats or [SeatResult()]
    keys = dict.fromkeys(key for each in seats for key in each.info)
    info = {key: float(np.mean([x.info[key] for x in seats if key in x.info])) for key in keys}
    score = sum(each.score for each in seats) / len(seats)
    return Episode(game, score, max(each.decisions for each in seats), info)


def _verdict(seat: int, results: Results) -> int:
    """-1 if another seat scored more, 0 if all scored the same, and else 1."""
    scores = [each.score for each in results.values()]
    return -1 if max(scores) > results[seat].score else int(min(scores) < max(scores))


def _refuse_misfit(opponent: Policy, policy: Policy, n_seats: int) -> None:
    """The opponent reads the policy's rows, so their entries must also come in the same order."""
    pairs = {"observation": (_space_without_index(opponent), _space_without_index(policy))}
    for role, pair in (pairs | {"action": (opponent.codec.space, policy.codec.space)}).items():
        theirs, ours = ([leaf.path for leaf in leaves(each, role)] for each in pair)
        if theirs != ours or not same_layout(pair[0], pair[1], role):
            raise UsageError(f"the opponent's {role} space is {pair[0]}, not {pair[1]}")
    units = [
        (each.codec.centres.tolist(), each.codec.scales.tolist()) for each in (opponent, policy)
    ]
    if units[0] != units[1]:
        raise UsageError("the opponent and the agent must agree on rescale_actions")
    if (n_known := seats_shown(opponent.roster)) not in (0, n_seats):
        raise UsageError(f"the opponent knows {n_known} seats, not {n_seats}")


def _space_without_index(policy: Policy) -> Space:
    has_index = seats_shown(policy.roster)
    return policy.encoder.space["observation"] if has_index else policy.encoder.space  # type: ignore[index]
