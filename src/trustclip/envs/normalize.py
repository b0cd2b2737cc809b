"""Running normalisation of observations and rewards, as in Stable-Baselines3's VecNormalize."""

from collections.abc import Callable

import numpy as np

from trustclip.backends.cpu.moments import EPSILON, LIMIT
from trustclip.backends.tensors import Array

_PRIOR_COUNT = 1e-4


class RunningMoments:
    """Each column's count, mean and sum of squared deviations, as the rows of `moments`."""

    def __init__(self, size: int) -> None:
        self.moments = np.repeat([[_PRIOR_COUNT], [0.0], [_PRIOR_COUNT]], size, axis=1)
        self._agreed = self.moments.copy()

    @property
    def mean(self) -> Array:
        mean: Array = self.moments[1]
        return mean

    @property
    def spread(self) -> Array:
        spread: Array = np.sqrt(self.moments[2] / self.moments[0] + EPSILON)
        return spread

    def load(self, moments: Array) -> None:
        self.moments[...] = self._agreed[...] = moments

    def agree(self, add_up: Callable[[Array], None]) -> None:
        """Pool what every process has seen since they last agreed."""
        (count, mean, squares), (old_count, origin, old_squares) = self.moments, self._agreed
        shift = mean - origin
        news = np.stack(
            [count - old_count, count * shift, squares + count * shift**2 - old_squares]
        )
        add_up(news)
        count = old_count + news[0]
        shift = news[1] / count
        self.load(np.stack([count, origin + shift, old_squares + news[2] - count * shift**2]))


class ObservationNormalizer(RunningMoments):
    def __init__(self, chosen: Array) -> None:
        super().__init__(len(chosen))
        self.chosen = chosen

    def __call__(self, observations: Array) -> Array:
        """Flat rows, as the player's kernel would normalise them."""
        scaled = ((observations - self.mean) / self.spread).clip(-LIMIT, LIMIT)
        return np.where(self.chosen, scaled, observations).astype(np.float32)
