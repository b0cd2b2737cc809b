"""Plays whole episodes without learning from them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.batch import EnvBatch, Episode
from trustclip.envs.drivers import Driver
from trustclip.policies.base import Policy
from trustclip.policies.player import DEFAULT_STEP_LIMIT as DEFAULT_STEP_LIMIT
from trustclip.policies.player import Player

RATES = ("win_rate", "draw_rate", "loss_rate")


@dataclass(frozen=True)
class _Summary:
    mean_return: float
    std_return: float
    episodes: int
    mean_length: float
    cut_episodes: int
    """How many episodes had not ended at the step limit. Their returns so far are counted."""


class Record(NamedTuple):
    """How the agent did in one seat of a game."""

    wins: int
    draws: int
    losses: int
    mean_return: float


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
    policy: Policy, driver: Driver, episodes: int, deterministic: bool, seed: int, step_limit: int
) -> Evaluation:
    """Each env plays one episode a round. Taking episodes as they end would favour short ones."""
    envs = EnvBatch(driver, seed)
    envs.begin()
    player = Player(policy, envs.seen, None if deterministic else np.random.default_rng(seed))
    played: list[Episode] = []
    n_cut = 0
    while len(played) < episodes:
        if played:
            envs.reset(seed + len(played))
        n_playing = min(envs.n_envs, episodes - len(played))
        ended, cut = _play_round(player, envs, n_playing, step_limit)
        played += sorted(ended + cut)
        n_cut += len(cut)
    return summarise(played, n_cut, step_limit)


def summarise(played: Sequence[Episode], n_cut: int, step_limit: int) -> Evaluation:
    if n_cut:
        message = f"evaluation cut {n_cut} of {len(played)} episodes at {step_limit:,} steps"
        warnings.warn(message, stacklevel=5)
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


def _play_round(
    player: Player, envs: EnvBatch, n_playing: int, step_limit: int
) -> tuple[list[Episode], list[Episode]]:
    """The first episode of each of the first envs: those that ended, and those that were cut."""
    ended: dict[int, Episode] = {}
    so_far = np.zeros(envs.n_envs)  # unlike the envs' own sums, this outlasts a lost life
    for _ in range(step_limit):
        player.observe()
        player.step(envs)
        so_far += envs.raw_rewards
        for episode in envs.drain_episodes():
            if episode.env < n_playing:
                ended.setdefault(episode.env, episode)
        if len(ended) == n_playing:
            break
    going = [env for env in range(n_playing) if env not in ended]
    return [*ended.values()], [Episode(env, so_far[env], step_limit, {}) for env in going]
