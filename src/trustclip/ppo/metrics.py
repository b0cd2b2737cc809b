"""What one iteration reports."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Progress(NamedTuple):
    """How far training has come."""

    iteration: int = 0
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0

    @classmethod
    def after(cls, metrics: "Metrics") -> "Progress":
        return cls(metrics.iteration, metrics.steps, metrics.episodes, metrics.seconds)


class _Figures(NamedTuple):
    iteration: int
    steps: int
    episodes: int
    seconds: float
    steps_per_second: float
    mean_return: float
    """The mean over the last 100 training episodes, before any normalisation."""
    mean_length: float
    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float
    explained_variance: float
    minibatches: int
    """Fewer than usual when the KL stop ended the update."""
    learning_rate: float
    clip_range: float
    ent_coef: float


class Metrics(_Figures):
    """Losses and their statistics are means over the update's minibatches. NaN means not known.

    It is a tuple of numbers, which a logger can loop over. The two names below are not part of it.
    """

    info: Mapping[str, float] = MappingProxyType({})
    """The mean of each of `info_keys`, over the last 100 training episodes that gave it."""
    eval_return: float = math.nan
    """In a run, the mean return of the evaluation that followed this iteration."""
