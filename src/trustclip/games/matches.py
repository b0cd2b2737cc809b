"""Evaluation in a PettingZoo env: whole games, with a record for each seat."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from trustclip.agent.evaluation import Evaluation, Record, summarise
from trustclip.envs.batch import EnvBatch, Episode
from trustclip.envs.drivers import Driver
from trustclip.envs.episodes import GameEnd, SeatResult
from trustclip.envs.spaces.tree import Space, leaves, same_layout
from trustclip.errors import UsageError
from trustclip.games.opponents import OWN, RivalDriver
from trustclip.policies.base import Policy
from trustclip.policies.player import Player

Results = dict[int, SeatResult]


def play_match(
    policy: Policy,
    opponent: Policy | Literal["random"] | None,
    games: Driver,
    n_games: int,
    deterministic: bool,
    seed: int,
    step_limit: int,
) -> Evaluation:
    """Against an opponent, the policy has seat g of game g, going round. Else it has them all."""
    assert games.seating is not None
    agents, played = games.seating.agents, list[Results]()
    n_envs, n_cut = games.n_envs // len(agents), 0

    def own_seats(game: int) -> Sequence[int]:
        return range(len(agents)) if opponent is None else [game % len(agents)]

    def line_up(env: int, _: np.random.Generator) -> list[int]:
        return [OWN if seat in own_seats(len(played) + env) else 0 for seat in range(len(agents))]

    driver = games
    if opponent is not None:
        rival = opponent if isinstance(opponent, Policy) else None
        if rival:
            _refuse_misfit(rival, policy, len(agents))
        driver = RivalDriver(games, [rival], line_up, deterministic)
    envs = EnvBatch(driver, seed)
    envs.begin()
    player = Player(policy, envs.seen, None if deterministic else np.random.default_rng(seed))
    while len(played) < n_games:
        if played:
            envs.reset(seed + len(played))
        n_playing = min(n_envs, n_games - len(played))
        latest, cut = _play_round(player, envs, games, n_playing, step_limit)
        played, n_cut = played + latest, n_cut + cut

    episodes, by_seat = [], [list[tuple[int, float]]() for _ in agents]
    for game, results in enumerate(played):
        seats = [seat for seat in own_seats(game) if seat in results]
        episodes.append(_as_episode(game, [results[seat] for seat in seats] or [SeatResult()]))
        for seat in seats:
            by_seat[seat].append((_verdict(seat, results), results[seat].score))
    result = summarise(episodes, n_cut, step_limit)
    result.seats = {agent: _record(own) for agent, own in zip(agents, by_seat, strict=True)}
    result.had_opponent = opponent is not None
    return result


def _play_round(
    player: Player, envs: EnvBatch, games: Driver, n_playing: int, step_limit: int
) -> tuple[list[Results], int]:
    """The first game of each of the first envs, and how many of those were cut."""
    ended: dict[int, Results] = {}
    scores, decisions = np.zeros(envs.n_envs), np.zeros(envs.n_envs, int)
    for _ in range(step_limit):
        decisions += games.deciding
        player.observe()
        player.step(envs)
        scores += games.rewards
        if (games.terminated | games.truncated).any():
            envs.drain_episodes()
            for end in games.drain_games():
                if end.env < n_playing:
                    ended.setdefault(end.env, end.results)
            if len(ended) == n_playing:
                break
    assert games.seating is not None
    so_far = np.reshape([*map(SeatResult, scores, decisions)], (-1, len(games.seating.agents)))
    results = [ended.get(env, dict(enumerate(so_far[env]))) for env in range(n_playing)]
    return results, n_playing - len(ended)


def _as_episode(game: int, own: Sequence[SeatResult]) -> Episode:
    """The means over the policy's seats."""
    keys = dict.fromkeys(key for each in own for key in each.info)
    info = {key: float(np.mean([x.info[key] for x in own if key in x.info])) for key in keys}
    score = sum(each.score for each in own) / len(own)
    return Episode(game, score, max(each.decisions for each in own), info)


def _verdict(seat: int, results: Results) -> int:
    """-1 if another seat scored more, 0 if all scored the same, and else 1."""
    scores = [each.score for each in results.values()]
    return -1 if max(scores) > results[seat].score else int(min(scores) < max(scores))


def _record(games: Sequence[tuple[int, float]]) -> Record:
    verdicts = [verdict for verdict, _ in games]
    mean_return = float(np.mean([score for _, score in games])) if games else math.nan
    return Record(verdicts.count(1), verdicts.count(0), verdicts.count(-1), mean_return)


def _refuse_misfit(rival: Policy, policy: Policy, n_seats: int) -> None:
    """The rival reads the policy's rows, so their entries must also come in the same order."""
    pairs = {"observation": (_own_space(rival), _own_space(policy))}
    for role, pair in (pairs | {"action": (rival.codec.space, policy.codec.space)}).items():
        theirs, ours = ([leaf.path for leaf in leaves(each, role)] for each in pair)
        if theirs != ours or not same_layout(pair[0], pair[1], role):
            raise UsageError(f"the opponent's {role} space is {pair[0]}, not {pair[1]}")
    if rival.seating and rival.seating.agent_index and len(rival.seating.agents) != n_seats:
        raise UsageError(f"the opponent knows {len(rival.seating.agents)} seats, not {n_seats}")


def _own_space(policy: Policy) -> Space:
    has_index = policy.seating and policy.seating.agent_index
    return policy.encoder.space["observation"] if has_index else policy.encoder.space  # type: ignore[index]


class Stakes:
    """Tells from the games of training whether one seat's gain is always the others' loss."""

    def __init__(self, had_winner: bool = False, had_surplus: bool = False) -> None:
        self.had_winner, self.had_surplus = had_winner, had_surplus

    @property
    def is_zero_sum(self) -> bool:
        return self.had_winner and not self.had_surplus

    def add(self, games: Iterable[GameEnd]) -> None:
        for game in () if self.had_surplus else games:
            scores = [each.score for each in game.results.values()]
            at_stake = sum(map(abs, scores))
            self.had_winner |= at_stake > 0
            self.had_surplus |= abs(sum(scores)) > 1e-5 * at_stake
