"""Rules of layer-wise relevance propagation through a linear layer, in float64.

Each shares an output's relevance among inputs in proportion to their contributions x[i] * w[i, j].
The bias takes a share too, which goes no further. See Montavon et al. 2019, "Layer-Wise Relevance
Propagation: An Overview".
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from trustclip.backends.tensors import Array

STABILISER = 1e-6


class Rule(ABC):
    """How a linear layer shares the relevance of its outputs among its inputs."""

    def __call__(self, x: Array, weight: Array, bias: Array, relevance: Array) -> Array:
        """The (N, inputs) relevance, given the (N, outputs) relevance."""
        return self._share(*(np.asarray(each, np.float64) for each in (x, weight, bias, relevance)))

    @abstractmethod
    def _share(self, x: Array, weight: Array, bias: Array, relevance: Array) -> Array: ...


@dataclass(frozen=True)
class Epsilon(Rule):
    """All contributions as they are. `epsilon` absorbs relevance where they nearly cancel."""

    epsilon: float = STABILISER

    def _share(self, x: Array, weight: Array, bias: Array, relevance: Array) -> Array:
        return _proportional(x, weight, bias, relevance, 1.0, 1.0, self.epsilon)


@dataclass(frozen=True)
class Gamma(Rule):
    """Contributions with the sign of the output count 1 + `gamma` times. Inputs may be negative."""

    gamma: float = 0.25

    def _share(self, x: Array, weight: Array, bias: Array, relevance: Array) -> Array:
        output, boost = x @ weight + bias, 1.0 + self.gamma
        positive = _proportional(x, weight, bias, relevance * (output > 0), boost, 1.0)
        shared: Array = positive + _proportional(
            x, weight, bias, relevance * (output < 0), 1.0, boost
        )
        return shared


@dataclass(frozen=True)
class AlphaBeta(Rule):
    """Positive contributions share `alpha` of the relevance, and negative ones -`beta`."""

    alpha: float = 2.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        if self.beta < 0 or abs(self.alpha - self.beta - 1) > 1e-9:
            raise ValueError("relevance is conserved only if beta >= 0 and alpha - beta = 1")

    def _share(self, x: Array, weight: Array, bias: Array, relevance: Array) -> Array:
        positive = _proportional(x, weight, bias, self.alpha * relevance, 1.0, 0.0)
        shared: Array = positive - _proportional(x, weight, bias, self.beta * relevance, 0.0, 1.0)
        return shared


def _proportional(
    x: Array,
    weight: Array,
    bias: Array,
    relevance: Array,
    on_positive: float,
    on_negative: float,
    stabiliser: float = STABILISER,
) -> Array:
    """Share by contributions, after scaling the positive and the negative ones."""
    x_up, x_down = np.maximum(x, 0), np.minimum(x, 0)
    for_up = weight * np.where(weight > 0, on_positive, on_negative)
    for_down = weight * np.where(weight < 0, on_positive, on_negative)
    total = x_up @ for_up + x_down @ for_down + bias * np.where(bias > 0, on_positive, on_negative)
    rate = relevance / (total + np.where(total >= 0, stabiliser, -stabiliser))
    shared: Array = x_up * (rate @ for_up.T) + x_down * (rate @ for_down.T)
    return shared
