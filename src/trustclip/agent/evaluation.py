"""Plays whole episodes without learning from them."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.batch import EnvBatch, Episode
from trustclip.envs.drivers import Driver
from trustclip.envs.episodes import SeatResult
from trustclip.envs.source import EnvSource
from trustclip.games.matches import Match, Opponent, Record, Results
from trustclip.policies.base import Policy
from trustclip.policies.player import DEFAULT_STEP_LIMIT, Player

RATES = ("win_rate", "draw_rate", "loss_rate")
_NO_MASKS = "this agent trained with action masks, but this env gives none: is a wrapper missing?"
_SKIPPED = "an env gave NaN or infinity in an evaluation, whose returns leave those steps out"
_MOST_COMPILED_ENVS = 128
_LONGEST_TIME_LIMIT = 1_000_000  # a longer one is an env's way of having none


@dataclass(frozen=True)
class _Summary:
    mean_return: float
    std_return: float
    episodes: int
    mean_length: float
    cut_episodes: int
    """How many episodes had not ended at the step limit. Their returns so far are counted."""


class Evaluation(_Summary):
    """The arrays, with an entry for each episode, are not fields: `asdict` gives plain numbers."""

    returns: Array
    lengths: Array
    info: dict[str, Array]
    """For each chosen key of `info`, its value at each episode's end; NaN where it was missing."""
    seats: Mapping[str, Record] = MappingProxyType({})
    """In a PettingZoo env, by the name of the seat's agent."""
    had_opponent = False

    @property
    def rates(self) -> dict[str, float]:
        """Against an opponent, the shares of games by `RATES`. Otherwise it is empty."""
        counts = np.sum([record[:3] for record in self.seats.values()], axis=0)
        if not (self.had_opponent and counts.any()):
            return {}
        return dict(zip(RATES, (counts / counts.sum()).tolist(), strict=True))

    @property
    def mean_info(self) -> dict[str, float]:
        given = {key: values[np.isfinite(values)] for key, values in self.info.items()}
        return {key: float(values.mean()) for key, values in given.items() if len(values)}


def evaluate(
    policy: Policy,
    source: EnvSource,
    episodes: int,
    seed: int,
    opponent: Opponent = None,
    deterministic: bool = True,
    step_limit: int | None = None,
) -> Evaluation:
    """Each env plays one episode a round. Taking episodes as they end would favour short ones."""
    n_envs = min(episodes, _MOST_COMPILED_ENVS if source.is_compiled else policy.config.n_envs)
    if step_limit is None:
        declared = source.describe().time_limit
        step_limit = max(DEFAULT_STEP_LIMIT, declared if declared <= _LONGEST_TIME_LIMIT else 0)
    games = source.open(n_envs, policy.encoder, policy.codec, evaluating=True)
    with contextlib.closing(games), games.naming_errors():
        match, n_cut = Match(games, policy, opponent, deterministic), 0
        envs = EnvBatch(match.driver, seed, on_bad_step=policy.config.on_bad_step)
        envs.begin()
        if policy.masked and games.masks is None:
            warnings.warn(_NO_MASKS, stacklevel=3)
        player = Player(policy, envs.seen, None if deterministic else np.random.default_rng(seed))
        while len(match.played) < episodes:
            if match.played:
                envs.reset(seed + len(match.played))
            results, cut = _play_round(
                player, envs, games, episodes - len(match.played), step_limit
            )
            match.played, n_cut = match.played + results, n_cut + cut
    if envs.screen.n_skipped:
        warnings.warn(_SKIPPED, stacklevel=1)
    evaluation = _summarise(match.episodes(), n_cut, step_limit)
    evaluation.seats, evaluation.had_opponent = match.records(), opponent is not None
    return evaluation


def _play_round(
    player: Player, envs: EnvBatch, games: Driver, most: int, step_limit: int
) -> tuple[list[Results], int]:
    """The first episode of each env, or of the first `most`, and how many of those were cut."""
    n_seats, ended = games.traits.rows_per_env, dict[int, Results]()
    n_playing = min(games.n_envs // n_seats, most)
    # Unlike the envs' own sums, these outlast a lost life.
    scores, decisions = np.zeros(games.n_envs), np.zeros(games.n_envs, int)
    for _ in range(step_limit):
        decisions += games.deciding
        player.observe()
        player.step(envs)
        scores += games.rewards
        if (games.terminated | games.truncated).any():
            for end in envs.drain_games():
                if end.env < n_playing:
                    ended.setdefault(end.env, end.results)
            if len(ended) == n_playing:
                break
    if len(ended) < n_playing:  # the rewards may be clipped, as they are in Atari games
        for env, score in games.recorded_scores().items():
            scores[env] = score
    so_far = np.reshape([*map(SeatResult, scores, decisions)], (-1, n_seats))
    results = [ended.get(env, dict(enumerate(so_far[env]))) for env in range(n_playing)]
    return results, n_playing - len(ended)


def _summarise(played: Sequence[Episode], n_cut: int, step_limit: int) -> Evaluation:
    if n_cut:
        message = f"evaluation cut {n_cut} of {len(played)} episodes at {step_limit:,} steps"
        message += ": to play on, raise max_episode_steps, or a run's eval_max_episode_steps"
        warnings.warn(message, stacklevel=4)
    returns, lengths = np.array([e.score for e in played]), np.array([e.length for e in played])
    keys = dict.fromkeys(key for episode in played for key in episode.info)
    result = Evaluation(
        mean_return=float(returns.mean()),
        std_return=float(returns.std()),
        episodes=len(played),
        mean_length=float(lengths.mean()),
        cut_episodes=n_cut,
    )
    result.returns, result.lengths = returns, lengths
    result.info = {key: np.array([e.info.get(key, np.nan) for e in played]) for key in keys}
    return result
