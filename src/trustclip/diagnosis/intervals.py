"""Student's intervals, for a mean and for a difference of means."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trustclip.formatting import format_number

RISK = 0.05
"""How often an interval may miss."""


class Estimate(NamedTuple):
    """A mean, and its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        mean, low, high = map(format_number, self)
        return f"{mean} (95% interval {low} to {high})"


class Noise(NamedTuple):
    """One source of error in a mean: the variance that it adds, and its degrees of freedom."""

    variance: float
    degrees: int


def noise_of_mean(sample: Sequence[float]) -> Noise:
    return Noise(float(np.var(sample, ddof=1)) / len(sample), len(sample) - 1)


def estimate(scores: Sequence[float | None]) -> Estimate | None:
    """Student's interval, from the runs that finished. With so few, a bootstrap's is too narrow."""
    known = [score for score in scores if score is not None]
    return interval(float(np.mean(known)), [noise_of_mean(known)]) if len(known) > 1 else None


def interval(mean: float, noises: Sequence[Noise], risk: float = RISK) -> Estimate:
    """The sources are independent. Their degrees of freedom combine as in Welch's test."""
    variance = sum(each.variance for each in noises)
    if not variance:
        return Estimate(mean, mean, mean)
    degrees = 1 / sum((each.variance / variance) ** 2 / each.degrees for each in noises)
    reach = _student_quantile(degrees, 1 - risk) * math.sqrt(variance)
    return Estimate(mean, mean - reach, mean + reach)


def _student_quantile(degrees: float, share: float) -> float:
    """|t| is below this that often. With t = sqrt(n) tan(a), the density is cos(a)^(n - 1)."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(share * mass[-1], mass, edges[1:]))
