"""Ranks the features over whole episodes, by relevance and by the return that they are worth."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.explain.survey import FEWEST_EPISODES, MOST_EPISODES, Moment, Survey, Trace
from trustclip.formatting import format_number
from trustclip.policies.base import Policy, Runner

_STEPS_FOR_A_LOSS = 5000


class Loss(NamedTuple):
    """The return that is lost, over the same episodes with and without a feature."""

    mean: float
    standard_error: float

    def __str__(self) -> str:
        return f"{format_number(self.mean)} +/- {format_number(self.standard_error)}"

    @classmethod
    def between(cls, returns: Array, returns_without: Array) -> "Loss":
        lost = returns - returns_without
        lost = lost[~np.isnan(lost)]
        if len(lost) < 2:
            return cls(math.nan, math.nan)
        return cls(float(lost.mean()), float(lost.std(ddof=1)) / math.sqrt(len(lost)))


def holding(policy: Policy, columns: Array, values: Array) -> Policy:
    """The same weights, with `values` in place of these columns of each new observation.

    The values are as the networks read them. Older frames and the memory get them in their turn.
    """
    newest = policy.input_size - policy.encoder.size + columns
    values = values.round() if policy.encoder.dtype == np.uint8 else values

    def runner(n_rows: int, team: Team | None = None) -> Runner:
        plain = policy.runner(n_rows, team)

        def run() -> None:
            inputs = plain.batch.inputs
            is_held = policy.encoder.holds_readings(inputs)[:, newest]  # padding stays padding
            inputs[:, newest] = np.where(is_held, values, inputs[:, newest])
            plain.run()

        return plain._replace(run=run)

    held = copy.copy(policy)
    held.runner = runner  # type: ignore[method-assign]
    return held


@dataclass(frozen=True)
class Ranking:
    """What `PPO.rank_features` gives: the features, by how much the agent relies on them."""

    shares: dict[str, float]
    """Each feature's share of all absolute relevance, the biases' included. Largest first."""
    bias_share: float
    steps: int
    target: str
    method: str
    lost_return: dict[str, Loss]
    """For the first of the features: what is lost when that one is held at its mean."""
    mean_return: float | None
    """With all features."""
    measured_episodes: int
    first_episode: Trace = field(repr=False)
    moments: list[Moment] = field(repr=False)
    """A few for each image in the observation."""

    def legend(self) -> list[str]:
        """What the two figures are, and how they differ."""
        measured = [
            f"Lost return is the fall from {format_number(self.mean_return or 0)} when the feature "
            f"is held at its mean, over {self.measured_episodes} episodes (+/- a standard error).",
            "Relevance is what moves the network's output, and lost return is what the agent "
            "needs: a feature that stays small can rank last and be vital.",
        ]
        return measured if self.lost_return else []


def rank_features(
    survey: Survey,
    returns_of: Callable[[Policy, int], Array],
    top: int,
    measured_episodes: int | None,
) -> Ranking:
    """`returns_of` plays a number of episodes, the same ones whatever the policy.

    It gives NaN for one that had a bad step.
    """
    policy, explainer = survey.policy, survey.explainer
    order = np.argsort(-survey.relevance, kind="stable")
    in_all = float(survey.relevance.sum() + survey.absorbed) or 1.0

    if measured_episodes is None:
        affordable = _STEPS_FOR_A_LOSS * survey.episodes // survey.steps
        measured_episodes = min(max(affordable, FEWEST_EPISODES), MOST_EPISODES)
    mean_return, lost_return = None, {}
    if measured_episodes:
        returns = returns_of(policy, measured_episodes)
        mean_return, measured_episodes = float(np.nanmean(returns)), len(returns)
        for feature in (survey.features[at] for at in order[:top]):
            held = holding(policy, feature.columns, survey.mean_of(feature))
            lost_return[feature.name] = Loss.between(returns, returns_of(held, measured_episodes))
    return Ranking(
        shares={survey.features[at].name: float(survey.relevance[at]) / in_all for at in order},
        bias_share=survey.absorbed / in_all,
        steps=survey.steps,
        target=explainer.target,
        method=explainer.method,
        lost_return=lost_return,
        mean_return=mean_return,
        measured_episodes=measured_episodes,
        first_episode=survey.first_episode,
        moments=survey.moments(),
    )
