"""Explains whole episodes."""

import contextlib
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.batch import EnvBatch
from trustclip.envs.drivers import Driver
from trustclip.envs.source import EnvSource
from trustclip.explain.decision import Explainer
from trustclip.explain.history import History
from trustclip.nn.relevance import Rule
from trustclip.policies.base import Policy
from trustclip.policies.player import DEFAULT_STEP_LIMIT, Player
from trustclip.settings.config import MOST_EPISODES
from trustclip.settings.kinds import whole

_STEPS_BACK = 32  # so that an episode takes a time in proportion to its length


@dataclass(frozen=True)
class Ranking:
    shares: dict[str, float]
    """Each feature's share of all absolute relevance, the biases' included. Largest first."""
    bias_share: float
    steps: int
    target: str
    method: str


def play(policy: Policy, driver: Driver, seed: int) -> Iterator[History]:
    """The first env's history before each greedy step, until its episode ends.

    In a game, the agent plays every seat, and the history is that of the first who is to move.
    """
    envs = EnvBatch(driver, seed)
    envs.begin()
    player = Player(policy, envs.seen, None)
    seats, length = (
        driver.seating.agents if driver.seating else [0],
        _STEPS_BACK if policy.memory_size else 1,
    )
    recents = [deque[tuple[Array, Array]](maxlen=length) for _ in seats]
    drain = driver.drain_games if driver.seating else envs.drain_episodes
    while not any(end.env == 0 for end in drain()):
        player.observe()
        moving = np.flatnonzero(envs.deciding[: len(seats)]).tolist()
        for seat in moving:
            if envs.seen.starts[seat]:  # as it does after a lost life
                recents[seat].clear()
            recents[seat].append((player.inputs[seat].copy(), player.memory[[seat]]))
        recent = recents[moving[0]]
        inputs, masks = np.array([row for row, _ in recent]), envs.seen.masks[moving[:1]]
        yield History(inputs, recent[0][1], masks, len(recent) + policy.n_frames - 1)
        player.step(envs)


def rank_features(
    policy: Policy,
    source: EnvSource,
    episodes: int,
    target: str = "action",
    part: int = 0,
    rule: Rule | None = None,
    feature_names: Sequence[str] | None = None,
) -> Ranking:
    episodes = whole("episodes", episodes, 1, MOST_EPISODES)
    explainer = Explainer(policy, target, part, rule, feature_names)
    totals, absorbed, steps = np.zeros(len(explainer.feature_names)), 0.0, 0
    with contextlib.closing(source.open(1, policy.encoder, policy.codec)) as driver:
        for seed in range(episodes):
            for length, decision in enumerate(play(policy, driver, seed)):
                if length == DEFAULT_STEP_LIMIT:
                    warnings.warn(f"an episode was cut after {length:,} steps", stacklevel=2)
                    break
                found = explainer(decision)
                totals, absorbed = totals + np.abs(found.relevance), absorbed + abs(found.absorbed)
                steps += 1
    in_all = float(totals.sum() + absorbed) or 1.0
    shares = {explainer.feature_names[at]: float(totals[at]) / in_all for at in np.argsort(-totals)}
    return Ranking(shares, absorbed / in_all, steps, explainer.target, explainer.method)
