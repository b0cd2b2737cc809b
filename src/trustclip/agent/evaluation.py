"""Plays whole episodes without learning from them."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.sources.source import EnvSource
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.stepping.batch import EnvBatch, Episode
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.games.matches import Match, Record
from trustclip.games.player import PolicyActor
from trustclip.games.rounds import Actor, Round
from trustclip.loop.envs import EnvOwner
from trustclip.policies.base import Policy
from trustclip.policies.resizing import for_env

RATES = ("win_rate", "draw_rate", "loss_rate")
_MOST_COMPILED_ENVS = 128


@dataclass(frozen=True)
class Evaluation:
    """What `PPO.evaluate` gives: `mean_return` and other figures, and each episode's results."""

    mean_return: float
    std_return: float
    episodes: int
    mean_length: float
    cut_episodes: int
    """How many episodes did not end. They count with their returns at the step limit."""
    returns: Array = field(repr=False, compare=False)
    lengths: Array = field(repr=False, compare=False)
    info: dict[str, Array] = field(repr=False, compare=False)
    """For each chosen key of `info`, its value at each episode's end; NaN where it was missing."""
    is_sound: Array = field(repr=False, compare=False)
    """For each episode that was played, whether it had no bad step. Only those are counted."""
    weights: Array = field(repr=False, compare=False)
    """Of each episode in the means. They are all 1 unless the envs played unequally often."""
    seats: Mapping[str, Record] = field(default_factory=dict, repr=False, compare=False)
    """In a PettingZoo env, by the name of the seat's agent."""
    groups: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)
    """In a PettingZoo env, the mean return of each group's agents."""
    verdicts: Sequence[int] = field(default=(), repr=False, compare=False)
    """Against others, 1, 0 or -1 for each game that the agent's side won, drew or lost."""
    seed: int = field(default=0, repr=False, compare=False)
    step_limit: StepLimit = field(
        default_factory=lambda: StepLimit.usual(0, 0), repr=False, compare=False
    )
    """With these two, another player gets the same episodes."""

    @classmethod
    def of(cls, played: Sequence[Episode], n_cut: int = 0) -> Self:
        """Each env weighs the same. An episode whose score is NaN had a bad step."""
        is_sound = ~np.isnan([episode.score for episode in played])
        sound = [episode for episode, counts in zip(played, is_sound, strict=True) if counts]
        returns = np.array([episode.score for episode in sound])
        lengths = np.array([episode.length for episode in sound])
        envs = np.array([episode.env for episode in sound], int)
        n_played = np.bincount(envs)[envs]
        weights = n_played.max(initial=0) / n_played
        mean_return = _mean(returns, weights)
        keys = dict.fromkeys(key for episode in sound for key in episode.info)
        return cls(
            mean_return=mean_return,
            std_return=math.sqrt(_mean(np.square(returns - mean_return), weights)),
            episodes=len(sound),
            mean_length=_mean(lengths, weights),
            cut_episodes=n_cut,
            returns=returns,
            lengths=lengths,
            info={key: np.array([each.info.get(key, np.nan) for each in sound]) for key in keys},
            is_sound=is_sound,
            weights=weights,
        )

    @property
    def by_episode(self) -> Array:
        """The return of each episode that was played, with NaN for those that had a bad step."""
        returns = np.full(len(self.is_sound), np.nan)
        returns[self.is_sound] = self.returns
        return returns

    @property
    def bad_episodes(self) -> int:
        """How many were left out for a bad step, under `on_bad_step="skip"`."""
        return len(self.is_sound) - self.episodes

    @property
    def basis(self) -> str:
        """What the mean return rests on, in words."""
        words = f"over {self.episodes} episodes"
        if self.cut_episodes:
            words += f" ({self.cut_episodes} of them cut before their end)"
        if self.bad_episodes:
            words += f" ({self.bad_episodes} more had a bad step, and are left out)"
        return words

    @property
    def rates(self) -> dict[str, float]:
        """Against an opponent, the shares of games by `RATES`. Otherwise it is empty."""
        shares = (self.verdicts.count(each) / len(self.verdicts) for each in (1, 0, -1))
        return dict(zip(RATES, shares, strict=True)) if self.verdicts else {}

    @property
    def mean_info(self) -> dict[str, float]:
        """The mean of each key of `info`, over the episodes that gave it."""
        return {
            key: _mean(values[given], self.weights[given])
            for key, values in self.info.items()
            if (given := np.isfinite(values)).any()
        }


def _mean(values: Array, weights: Array) -> float:
    return float(np.average(values, weights=weights)) if len(values) else math.nan


def evaluate(
    policy: Policy,
    owner: EnvOwner,
    source: EnvSource,
    episodes: int,
    seed: int,
    step_limit: StepLimit,
    match: Match,
    deterministic: bool = True,
    actor_for: Callable[[EnvBatch], Actor] | None = None,
    codec: ActionCodec | None = None,
) -> Evaluation:
    """Each env plays one episode a round. Taking episodes as they end would favour short ones.

    `actor_for` makes an actor that plays the same episodes in the policy's place. Its actions
    are in the units of `codec`, or else in the policy's. The games stay in `match.played`.
    """
    found = owner.describe(source)
    policy = for_env(policy, match.view or found)
    is_plain_compiled = found.is_compiled and isinstance(source.env, str)
    # A batch may lay out its tasks by index, so no env of it can stand for another.
    envs_differ = found.envs_may_differ and not is_plain_compiled
    n_envs = found.fixed_size or policy.config.n_envs
    if envs_differ:
        episodes = max(episodes, n_envs)
    n_envs = min(episodes, _MOST_COMPILED_ENVS if is_plain_compiled else n_envs)
    played_in: list[int] = []
    codec = codec or policy.codec
    with owner.lend(source, n_envs, policy.encoder, codec, True, match.table) as games:
        driver, n_cut = match.seat(games, policy, codec, deterministic), 0
        envs = EnvBatch(driver, seed, on_bad_step=policy.config.on_bad_step)
        envs.begin()
        rng = None if deterministic else np.random.default_rng(seed)
        actor = actor_for(envs) if actor_for else PolicyActor(policy, envs, rng)
        n_games = games.n_envs // games.roster.rows_per_env
        for leg, first in product(range(len(match.legs)), range(0, episodes, n_games)):
            if leg and not first:
                match.played.append([])
            if leg or first:
                envs.reset(seed + first)
            n_playing = min(n_games, episodes - first)
            spread_over = n_games if envs_differ else n_playing
            playing = [at * spread_over // n_playing for at in range(n_playing)]
            one_each = Round(envs, games, playing, step_limit)
            one_each.play(actor)
            match.played[leg] += one_each.results
            n_cut += 0 if leg else one_each.n_cut
            played_in += playing
    played = match.episodes()  # these are numbered, and so all weigh the same
    if envs_differ:
        played = [each._replace(env=env) for each, env in zip(played, played_in, strict=True)]
    evaluation = Evaluation.of(played, n_cut)
    seats, groups, verdicts = match.tally()
    evaluation = replace(evaluation, seats=seats, groups=groups, verdicts=verdicts)
    evaluation = replace(evaluation, seed=seed, step_limit=step_limit)
    if n_bad := evaluation.bad_episodes:
        message = f"in an evaluation, {n_bad} of {episodes} episodes had a bad step"
        warnings.warn(f"{message}, and are left out", stacklevel=3)
    if n_cut:
        message = f"evaluation cut {n_cut} of {episodes} episodes at {step_limit.cut_at:,} steps"
        message += ": to play on, raise max_episode_steps, or a run's eval_max_episode_steps"
        warnings.warn(message, stacklevel=3)
    return evaluation
