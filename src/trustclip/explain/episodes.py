"""Explains whole episodes."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.batch import EnvBatch
from trustclip.envs.drivers import Driver
from trustclip.envs.source import EnvSource
from trustclip.explain.decision import Explainer
from trustclip.nn.relevance import Rule
from trustclip.policies.base import Policy
from trustclip.policies.player import DEFAULT_STEP_LIMIT, Player
from trustclip.settings.config import MOST_EPISODES
from trustclip.settings.kinds import whole


@dataclass(frozen=True)
class Ranking:
    shares: dict[str, float]
    """Each feature's share of all absolute relevance, the biases' included. Largest first."""
    bias_share: float
    steps: int
    target: str
    method: str


def play(policy: Policy, driver: Driver, seed: int) -> Iterator[tuple[Array, Array]]:
    """The first env's inputs and mask before each greedy step, until its episode ends."""
    envs = EnvBatch(driver, seed)
    envs.begin()
    player = Player(policy, envs.seen, None)
    while not any(episode.env == 0 for episode in envs.drain_episodes()):
        player.observe()
        yield player.inputs[:1].copy(), envs.seen.masks[:1].copy()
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
                found = explainer(*decision)
                totals, absorbed = totals + np.abs(found.relevance), absorbed + abs(found.absorbed)
                steps += 1
    in_all = float(totals.sum() + absorbed) or 1.0
    shares = {explainer.feature_names[at]: float(totals[at]) / in_all for at in np.argsort(-totals)}
    return Ranking(shares, absorbed / in_all, steps, explainer.target, explainer.method)
