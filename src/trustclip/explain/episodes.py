"""Explains whole episodes."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trustclip.agent.evaluation import DEFAULT_STEP_LIMIT
from trustclip.agent.ppo import PPO
from trustclip.envs.batch import EnvBatch
from trustclip.envs.drivers import Driver
from trustclip.errors import UsageError
from trustclip.explain.decision import Explainer
from trustclip.nn.relevance import Rule
from trustclip.policies.model import Model


@dataclass(frozen=True)
class Ranking:
    shares: dict[str, float]
    """Each feature's share of all absolute relevance, the biases' included. Largest first."""
    bias_share: float
    steps: int
    target: str
    method: str


def play(model: Model, driver: Driver, seed: int) -> Iterator[EnvBatch]:
    """The envs before each greedy step, until the first env's episode ends."""
    envs = EnvBatch(driver, model.observation_normalizer, frozen=True)
    envs.reset(seed)
    while True:
        yield envs
        step = envs.step(model.choose(envs.observations, envs.masks, None))
        if step.terminated[0] or step.truncated[0]:
            return


def rank_features(
    agent: PPO,
    episodes: int,
    target: str = "action",
    part: int = 0,
    rule: Rule | None = None,
    feature_names: Sequence[str] | None = None,
) -> Ranking:
    if episodes < 1:
        raise UsageError(f"episodes must be at least 1, not {episodes}")
    model, source = agent._model, agent._env_source()
    explainer = Explainer(model, target, part, rule, feature_names)
    totals, absorbed, steps = np.zeros(len(explainer.feature_names)), 0.0, 0
    with contextlib.ExitStack() as stack:
        driver = source.open(1, model.encoder, model.codec)
        stack.callback(source.close, driver)
        for seed in range(episodes):
            for length, envs in enumerate(play(model, driver, seed)):
                if length == DEFAULT_STEP_LIMIT:
                    warnings.warn(f"an episode was cut after {length:,} steps", stacklevel=2)
                    break
                found = explainer(
                    envs.observations[:1], None if envs.masks is None else envs.masks[:1]
                )
                totals, absorbed = totals + np.abs(found.relevance), absorbed + abs(found.absorbed)
                steps += 1
    whole = float(totals.sum() + absorbed) or 1.0
    shares = {explainer.feature_names[at]: float(totals[at]) / whole for at in np.argsort(-totals)}
    return Ranking(shares, absorbed / whole, steps, explainer.target, explainer.method)
