"""Who plays which seat outside training, and how each side did."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from trustclip.envs.adapters.base import Description
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.adapters.pettingzoo.table import Table
from trustclip.envs.drivers import Driver
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.stepping.batch import Episode
from trustclip.envs.stepping.episodes import SeatResult
from trustclip.games.group_driver import GroupDriver
from trustclip.games.opponents import AGENT, OpponentDriver
from trustclip.games.roles import Groups, Performer
from trustclip.games.stakes import exact_mean, is_nonzero_sum
from trustclip.policies.base import Policy

Results: TypeAlias = dict[int, SeatResult]
Side: TypeAlias = Sequence[int]


class Record(NamedTuple):
    """How the agent did in one seat of a game. The wins are those of that seat's side."""

    wins: int
    draws: int
    losses: int
    mean_return: float


class LineUp(NamedTuple):
    """Who plays each seat of a game. None stands for the policy that is being evaluated."""

    performers: Sequence[Performer | None]
    own: Sequence[Side]
    """The sides whose results are reported. Against others, the agent's is the first."""


@dataclass
class Match:
    """The line-ups of an evaluation. An env with one agent is a game with one seat.

    Each leg plays the same episodes, and its games go round its line-ups. The first gives the
    score. With several groups, an opponent takes a leg for each side.
    """

    legs: Sequence[Sequence[LineUp]] = ((LineUp([None], [[0]]),),)
    agents: Sequence[str] = ()
    sides: Sequence[Side] = ([0],)
    groups: Groups = field(default_factory=dict)
    policy: Policy | None = None
    """In a game, the one that is evaluated."""
    table: Table | None = None
    """None if that policy has every seat."""
    view: Description | None = None
    """The game as that policy sees it, at the table."""
    has_opponent: bool = False
    has_fixed: bool = False
    played: list[list[Results]] = field(default_factory=list)
    """The games of each leg so far."""

    def first_leg(self, first_game: int = 0) -> Self:
        """All that the score rests on. Its line-ups start from those of `first_game`."""
        leg = self.legs[0]
        return replace(self, legs=[[self._line_up(0, first_game + x) for x in range(len(leg))]])

    def for_a_baseline(self) -> Self:
        """Only the first leg. A baseline stands for the whole side, so allies move at random."""

        def without_allies(line_up: LineUp) -> LineUp:
            performers = [
                "random" if who and seat in line_up.own[0] else who
                for seat, who in enumerate(line_up.performers)
            ]
            return line_up._replace(performers=performers)

        return replace(self, legs=[[*map(without_allies, self.legs[0])]])

    def seat(self, games: Driver, policy: Policy, codec: ActionCodec, greedy: bool) -> Driver:
        """The driver in which `policy` plays, with actions of `codec`. The match starts anew."""
        self.played = [[]]
        if self.view is None:
            return games
        line_ups = (each for leg in self.legs for each in leg)
        others = {id(who): who for each in line_ups for who in each.performers if who}
        places = {key: place for place, key in enumerate(others)}

        def draw(env: int, _: np.random.Generator) -> list[int]:
            line_up = self._line_up(len(self.played) - 1, len(self.played[-1]) + env)
            return [AGENT if who is None else places[id(who)] for who in line_up.performers]

        driver = OpponentDriver(games, [*others.values()], draw, greedy)
        assert isinstance(self.view.roster, Seating)
        return GroupDriver(driver, policy.encoder, codec, self.view.roster)

    def _line_up(self, leg: int, game: int) -> LineUp:
        return self.legs[leg][game % len(self.legs[leg])]

    def episodes(self) -> list[Episode]:
        """Each game of the first leg, as the evaluated policy had it."""
        episodes = []
        for game, results in enumerate(self.played[0]):
            performers, own = self._line_up(0, game)
            seats = [seat for seat, who in enumerate(performers) if who is None] or own[0]
            episodes.append(_as_episode(game, [results[x] for x in seats if x in results]))
        return episodes

    def _outcomes(self) -> Iterator[tuple[Side, int, Results, bool]]:
        """Each reported side of each game: its verdict, and whether it is the agent's own."""
        # Where sides are paid on different scales, only the same side's returns compare.
        swaps = len(self.played) == len(self.sides) == 2 and not self.is_zero_sum
        for leg, games in enumerate(self.played):
            for game, results in enumerate(games):
                scores = [*filter(math.isfinite, (return_of(x, results) for x in self.sides))]
                for at, side in enumerate(self._line_up(leg, game).own):
                    if math.isnan(own := return_of(side, results)):
                        continue
                    rivals = [own, return_of(side, self.played[1 - leg][game])] if swaps else scores
                    verdict = -1 if max(rivals) > own else int(min(rivals) < own)
                    yield side, verdict, results, at == 0

    @property
    def is_zero_sum(self) -> bool:
        seats = range(len(self.agents))
        games = (results for leg in self.played for results in leg)
        returns = [[each[x].score if x in each else 0.0 for x in seats] for each in games]
        return not is_nonzero_sum(np.array(returns))

    def tally(self) -> tuple[dict[str, Record], dict[str, float], list[int]]:
        """Each agent's record, each group's mean return, and the agent's own verdicts."""
        if not self.agents:
            return {}, {}, []
        verdicts: list[list[int]] = [[] for _ in self.agents]
        scores: list[list[float]] = [[] for _ in self.agents]
        own_verdicts = []
        for side, verdict, results, is_own in self._outcomes():
            own_verdicts += [verdict] * is_own
            for seat in results.keys() & side:
                verdicts[seat].append(verdict)
                scores[seat].append(results[seat].score)
        records = {
            agent: Record(own.count(1), own.count(0), own.count(-1), _mean(returns))
            for agent, own, returns in zip(self.agents, verdicts, scores, strict=True)
        }
        by_agent: Mapping[str, list[float]] = dict(zip(self.agents, scores, strict=True))
        means = {
            name: _mean([score for agent in agents for score in by_agent[agent]])
            for name, agents in self.groups.items()
        }
        # An agent that has only one of two sides cannot swap them, to compare like with like.
        is_unswapped = len(self.groups) > 1 and len(self.sides) == 2 and len(self.played) == 1
        is_comparable = (self.has_opponent and not is_unswapped) or self.is_zero_sum
        is_contest = (self.has_opponent or self.has_fixed) and is_comparable
        return records, means, own_verdicts if is_contest else []


def return_of(side: Side, results: Results) -> float:
    """The mean over the seats that took part, or NaN."""
    scores = [results[seat].score for seat in side if seat in results]
    return float(exact_mean(np.array(scores))) if scores else math.nan


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else math.nan


def _as_episode(game: int, seats: Sequence[SeatResult]) -> Episode:
    """The means over the agent's seats."""
    seats = seats or [SeatResult()]
    keys = dict.fromkeys(key for each in seats for key in each.info)
    info = {key: float(np.mean([x.info[key] for x in seats if key in x.info])) for key in keys}
    score = sum(each.score for each in seats) / len(seats)
    return Episode(game, score, max(each.decisions for each in seats), info)
