"""Running normalisation of observations and rewards, as in Stable-Baselines3's VecNormalize."""

from collections.abc import Callable

import numpy as np

from trustclip.backends.cpu.training import scale_rewards, standardise, update_moments
from trustclip.backends.tensors import Array

EPSILON, LIMIT = 1e-8, 10.0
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

    def update(self, observations: Array, real: Array) -> None:
        update_moments(observations.reshape(len(observations), -1), real, self.moments)

    def __call__(self, observations: Array) -> Array:
        flat = observations.reshape(len(observations), -1)
        result = np.empty_like(flat)
        standardise(flat, self.moments, self.chosen, EPSILON, LIMIT, result)
        return result.reshape(observations.shape)


class RewardNormalizer(RunningMoments):
    """Divides rewards by the running deviation of the discounted return."""

    def __init__(self, gamma: float) -> None:
        super().__init__(1)
        self.gamma = gamma

    def __call__(self, rewards: Array, flags: Array, returns: Array) -> Array:
        """Also updates the statistics, and each env's discounted return in `returns`."""
        scaled = np.empty_like(rewards)
        scale_rewards(rewards, flags, returns, self.moments, self.gamma, EPSILON, LIMIT, scaled)
        return scaled
