"""Running normalisation of observations and rewards, as in Stable-Baselines3's VecNormalize."""

import warnings
from collections.abc import Callable

import numpy as np

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.loops.bundles import Bundle
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.moments import EPSILON, LIMIT, add_sample, is_wild, scaled, tamed
from trustclip.backends.tensors import Array

_PRIOR_COUNT = 1e-4
# A contact force or a prize may be rare and large, so no column's usual size is taken to be less.
_LEAST_READING, _LEAST_REWARD = 5.0, 100.0
_STEPS_TO_SETTLE = 100
_OBSERVATION, _STATE, _REWARD = range(3)


class RunningMoments:
    """Each column's count, mean and sum of squared deviations, as the rows of `moments`."""

    def __init__(self, size: int, epsilon: float = EPSILON) -> None:
        # They start from a mean of 0 and a variance of 1. In other units that misleads as a large
        # epsilon does, so its weight shrinks with epsilon.
        prior = _PRIOR_COUNT * min(1.0, epsilon / EPSILON)
        self.table = np.repeat([[prior], [0.0], [prior], [epsilon]], size, axis=1)
        """What the kernels read: `moments`, and a row of epsilon."""
        self.moments = self.table[:3]
        self._agreed = self.moments.copy()

    @property
    def mean(self) -> Array:
        mean: Array = self.moments[1]
        return mean

    @property
    def spread(self) -> Array:
        spread: Array = np.sqrt(self.moments[2] / self.moments[0] + self.table[3])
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
        # In a column that never varies, rounding may leave less than 0, by more than epsilon.
        squares = np.maximum(old_squares + news[2] - count * shift**2, 0)
        self.load(np.stack([count, origin + shift, squares]))


class ObservationNormalizer(RunningMoments):
    def __init__(self, chosen: Array, epsilon: float = EPSILON) -> None:
        super().__init__(len(chosen), epsilon)
        self.chosen = chosen

    def __call__(self, observations: Array) -> Array:
        """Flat rows, as the player's kernel would normalise them."""
        scaled = ((observations - self.mean) / self.spread).clip(-LIMIT, LIMIT)
        return np.where(self.chosen, scaled, observations).astype(np.float32)


class RewardMoments(RunningMoments):
    """Of the rewards themselves, where `center_rewards` leaves their scaling to the trainer."""


class Statistics(Bundle):
    """What a batch of envs adds its steps to. A wild value is tamed, and gets a warning."""

    # Moments, which have no columns where nothing is to be normalised.
    observations: Array
    states: Array
    rewards: Array
    scales_rewards: bool
    gamma: float
    discounted: Array  # each env's discounted return so far
    settled: int
    wild_value: float
    warn: Task

    def __init__(
        self,
        normalizers: dict[str, RunningMoments],
        n_envs: int,
        gamma: float,
        locate: Callable[[int], tuple[str, int]],
    ) -> None:
        """`locate` gives an env's name and its present step."""
        self.observations, self.states, self.rewards = (
            normalizers[name].table if name in normalizers else np.zeros((4, 0))
            for name in ("observations", "states", "rewards")
        )
        self.scales_rewards = type(normalizers.get("rewards")) is RunningMoments
        self.gamma, self.discounted = gamma, np.zeros(n_envs)
        self.settled, self.warn = _STEPS_TO_SETTLE * n_envs, self._warn
        self._locate, self._n_wild, self._next_to_show = locate, [0, 0, 0], [1, 1, 1]

    def _warn(self, env: int, kind: int, column: int) -> None:
        """Of the first of each kind, the 100th, the 10,000th and so on."""
        self._n_wild[kind] += 1
        if (number := self._n_wild[kind]) < self._next_to_show[kind]:
            return
        self._next_to_show[kind] *= 100
        name, step = self._locate(env)
        what = (f"entry {column} of its observation", f"entry {column} of its state", "its reward")
        so_far = f" ({number:,} such values so far)" * (number > 1)
        warnings.warn(
            f"{name} gave {self.wild_value:.3g} as {what[kind]} at its step {step}, over a "
            f"thousand times the usual size{so_far}. It counts as {LIMIT:.0f} deviations, so that "
            "normalisation survives: correct the env, or clip the value in a wrapper",
            stacklevel=1,
        )


@inlined
def add_readings(statistics: Statistics, env: int, observation: Array, state: Array) -> None:
    _add_row(statistics, statistics.observations, observation, env, _OBSERVATION)
    _add_row(statistics, statistics.states, state, env, _STATE)


@inlined
def _add_row(statistics: Statistics, moments: Array, row: Array, env: int, kind: int) -> None:
    settled = statistics.settled
    for column in range(moments.shape[1]):
        value: float = np.float64(row[column])
        if is_wild(moments, column, value, _LEAST_READING, settled):
            statistics.wild_value, value = value, tamed(moments, column, value)
            statistics.warn(env, kind, column)
        add_sample(moments, column, value)


@inlined
def add_reward(statistics: Statistics, env: int, reward: float) -> None:
    """To scale rewards by, the sample is the discounted return, as in Stable-Baselines3."""
    moments = statistics.rewards
    earlier = statistics.discounted[env] * statistics.gamma if statistics.scales_rewards else 0.0
    sample = statistics.discounted[env] = earlier + reward
    if is_wild(moments, 0, sample, _LEAST_REWARD, statistics.settled):
        # In the return, it would make every later sample of the episode wild too.
        statistics.discounted[env], sample = earlier, tamed(moments, 0, sample)
        statistics.wild_value = reward
        statistics.warn(env, _REWARD, 0)
    add_sample(moments, 0, sample)


@inlined
def scaled_reward(statistics: Statistics, reward: float) -> float:
    return float(scaled(statistics.rewards, 0, reward)) if statistics.scales_rewards else reward
