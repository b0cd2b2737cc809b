"""Running normalisation of observations and rewards, as in Stable-Baselines3's VecNormalize.

The one difference is that no single value matters. A wild value, which is far beyond its column's
usual size, enters the statistics as the networks see it: clipped.

A column's first values have no usual size to be judged by. So they count on trial, while some of
them are noted. At the end of that rollout, the notes' medians judge the trial, and if it held a
wild value, the column's statistics start again from those medians. A column that does not vary
stays on trial until it does, and meanwhile the networks are shown its one value.
"""

from collections.abc import Callable, Mapping

import numpy as np

from trustclip.backends.cpu import moments as rows
from trustclip.backends.cpu.jit import inlined, kernel
from trustclip.backends.cpu.loops.bundles import Bundle
from trustclip.backends.cpu.moments import EPSILON, LIMIT, WILD, add_reading, add_reward, scale
from trustclip.backends.tensors import Array

_PRIOR_COUNT = 1e-4
TRIAL = "_trial"
"""In a checkpoint, this follows a normaliser's name in the name of its trial."""


class RunningMoments:
    """Each column's count, mean and sum of squared deviations, as the rows of `moments`."""

    def __init__(self, size: int, epsilon: float = EPSILON, chosen: Array | None = None) -> None:
        self.chosen = np.ones(size, bool) if chosen is None else chosen
        """The columns that are normalised. The others, such as pixels, have no trial."""
        self.table = np.zeros((rows.N_ROWS, size))
        """What the kernels read and write. `moments` is a view of it."""
        self.moments = self.table[: rows.ADDED_VARIANCE]
        self.table[rows.ADDED_VARIANCE] = epsilon
        # They start from a mean of 0 and a variance of 1. In other units that misleads as a large
        # epsilon does, so its weight shrinks with epsilon.
        self._prior = _PRIOR_COUNT * min(1.0, epsilon / EPSILON)
        self.load(np.repeat([[self._prior], [0.0], [self._prior]], size, axis=1))

    @property
    def mean(self) -> Array:
        mean: Array = self.table[rows.MEAN]
        return mean

    @property
    def spread(self) -> Array:
        count, _, squares = self.moments
        spread: Array = np.sqrt(squares / count + self.table[rows.ADDED_VARIANCE])
        return spread

    @property
    def trial(self) -> Array:
        """A copy of the rest of what it has learned."""
        trial: Array = self.table[rows.IS_CONSTANT :].compress(self.chosen, axis=1)
        return trial

    def load(self, moments: Array, trial: Array | None = None) -> None:
        """Moments that come with no `trial`, as SB3's do, are trusted where they have varied.

        None of their columns is taken for constant, so the agent acts as it always did.
        """
        table = self.table
        self.moments[...] = moments
        self._agreed = self.moments.copy()
        _, mean, squares = self.moments
        has_varied = squares > 2 * self._prior * (1 + mean**2)  # by more than the prior explains
        table[rows.IS_CONSTANT :] = 0
        table[rows.N_NOTES, has_varied | ~self.chosen] = rows.TRIAL_LENGTH
        table[rows.USUAL_SIZE] = np.where(self.chosen, self.spread * has_varied, np.inf)
        if trial is not None:
            table[rows.IS_CONSTANT :, self.chosen] = trial
            if not (table[rows.N_NOTES] >= 0).all():  # the kernels index with it
                raise ValueError("a normaliser's trial is impossible")

    def agree(self, add_up: Callable[[Array], None]) -> None:
        """Pool the moments of what every process has seen since the last `judge_trials`."""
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
        self.moments[...] = count, origin + shift, squares

    def pool_trials(self, gather: Callable[[Array], list[Array]]) -> None:
        """From all the processes, take the trial that has got furthest, and all the extremes."""
        everyones = np.stack(gather(self.table[:, self.chosen]), axis=1)
        furthest = everyones[rows.N_NOTES].argmax(axis=0)
        table = everyones[:, furthest, np.arange(len(furthest))]
        has_begun = everyones[rows.N_NOTES] > 0
        table[rows.LOW] = np.where(has_begun, everyones[rows.LOW], table[rows.LOW]).min(axis=0)
        table[rows.HIGH] = np.where(has_begun, everyones[rows.HIGH], table[rows.HIGH]).max(axis=0)
        is_same = everyones[rows.CONSTANT] == table[rows.CONSTANT]
        table[rows.IS_CONSTANT] = (everyones[rows.IS_CONSTANT] * is_same).min(axis=0)
        table[rows.N_WILD_STEPS] = everyones[rows.N_WILD_STEPS].max(axis=0)
        self.table[rows.IS_CONSTANT :, self.chosen] = table[rows.IS_CONSTANT :]

    def judge_trials(self) -> bool:
        """Call this after each rollout. Gives whether a column's statistics started again."""
        table = self.table
        is_due = (table[rows.N_NOTES] == rows.TRIAL_LENGTH) & (table[rows.USUAL_SIZE] == 0)
        was_wild = is_due
        if is_due.any():
            notes = table[rows.FIRST_NOTE :]
            centre = np.median(notes, axis=0)
            size = np.median(np.abs(np.diff(notes, axis=0)), axis=0)
            # Only a reward's notes can repeat, and they are never 0.
            size = np.where(size > 0, size, np.median(np.abs(notes), axis=0))
            was_wild = is_due & (self._reach_of_trial(centre) > WILD * size)
            np.copyto(table[rows.USUAL_SIZE], size, where=is_due)
            np.copyto(table[rows.MEAN], centre, where=was_wild)
            np.copyto(table[rows.SQUARES], table[rows.COUNT] * size**2, where=was_wild)
        self._agreed = self.moments.copy()
        return bool(was_wild.any())

    def _reach_of_trial(self, centre: Array) -> Array:
        reach: Array = np.maximum(self.table[rows.HIGH] - centre, centre - self.table[rows.LOW])
        return reach


class ObservationNormalizer(RunningMoments):
    """Moments of observations, in which a column that has never varied stays constant."""

    def __init__(self, chosen: Array, epsilon: float = EPSILON) -> None:
        super().__init__(len(chosen), epsilon, chosen)

    @property
    def is_constant(self) -> Array:
        """Whether the networks are shown each column's entry of `constants`, whatever it reads."""
        is_constant: Array = self.table[rows.IS_CONSTANT] != 0
        return is_constant

    @property
    def constants(self) -> Array:
        constants: Array = self.table[rows.CONSTANT]
        return constants

    def __call__(self, observations: Array) -> Array:
        """Flat rows, as the player's kernel would normalise them."""
        shown = np.where(self.is_constant, self.constants, observations)
        scaled = ((shown - self.mean) / self.spread).clip(-LIMIT, LIMIT)
        return np.where(self.chosen, scaled, observations).astype(np.float32)

    def add(self, readings: Array) -> None:
        """Count a batch of flat rows, as if one env had given them in turn."""
        _add_rows(self.table, np.array(readings, np.float32, order="C"))

    def judge_trials(self) -> bool:
        """Also, a column in which just one reading has differed is still constant."""
        table, (count, mean, squares) = self.table, self.moments
        if table[rows.N_NOTES].min(initial=np.inf) > 3:  # as in nearly every rollout
            return super().judge_trials()
        low, high = table[rows.LOW], table[rows.HIGH]
        of_prior = self._prior * (1 + mean**2 * count / np.maximum(count - self._prior, 1))
        # One such reading adds the square of the range, and two would add twice that.
        differed_once = (low < high) & (squares - of_prior < 1.5 * (high - low) ** 2)
        differed_once &= (table[rows.N_NOTES] <= 3) & (count > rows.TRIAL_LENGTH)
        table[rows.IS_CONSTANT, differed_once] = 1
        usual = np.where(2 * mean < low + high, low, high)
        np.copyto(table[rows.CONSTANT], usual, where=differed_once)
        return super().judge_trials()

    def _reach_of_trial(self, centre: Array) -> Array:
        """Cloning guesses at the spread of a constant column, and that guess is on trial too."""
        count, _, squares = self._agreed
        earlier_spread = np.sqrt(np.abs(squares) / count) * (count >= 1)
        reach: Array = np.maximum(super()._reach_of_trial(centre), earlier_spread)
        return reach


class RewardMoments(RunningMoments):
    """Moments of single rewards, where `center_rewards` leaves their scaling to the trainer."""


def save_normalizers(normalizers: Mapping[str, RunningMoments]) -> dict[str, Array]:
    """A copy of each one's moments, by its name, and of its trial."""
    moments = {name: each.moments.copy() for name, each in normalizers.items()}
    return moments | {name + TRIAL: each.trial for name, each in normalizers.items()}


def load_normalizers(normalizers: Mapping[str, RunningMoments], saved: Mapping[str, Array]) -> None:
    for name, normalizer in normalizers.items():
        if name != "rewards" or name in saved:  # that one may be turned on later
            normalizer.load(saved[name], saved.get(name + TRIAL))


class Statistics(Bundle):
    """What a batch of envs adds its steps to."""

    # Normalisers' tables, which have no columns where nothing is to be normalised.
    observations: Array
    states: Array
    rewards: Array
    scales_rewards: bool
    gamma: float
    discounted: Array  # each env's discounted return so far

    def __init__(self, normalizers: dict[str, RunningMoments], n_envs: int) -> None:
        self.observations, self.states, self.rewards = (
            normalizers[name].table if name in normalizers else np.zeros((rows.N_ROWS, 0))
            for name in ("observations", "states", "rewards")
        )
        self.scales_rewards = type(normalizers.get("rewards")) is RunningMoments
        self.gamma = 1.0  # the trainer sets it before each rollout
        self.discounted = np.zeros(n_envs)


@inlined
def add_row(table: Array, row: Array, n_envs: int) -> None:
    for column in range(table.shape[1]):
        add_reading(table, column, np.float64(row[column]), n_envs)


@kernel
def _add_rows(table: Array, readings: Array) -> None:
    for step in range(len(readings)):
        add_row(table, readings[step], 1)


@inlined
def count_reward(statistics: Statistics, env: int, reward: float) -> None:
    """To scale rewards by, the sample is the discounted return, as in Stable-Baselines3."""
    discounted = statistics.discounted
    earlier = discounted[env] * statistics.gamma if statistics.scales_rewards else 0.0
    discounted[env] = add_reward(statistics.rewards, np.float64(reward), earlier, len(discounted))


@inlined
def scale_rewards(statistics: Statistics, raw: Array, rewards: Array) -> None:
    if statistics.scales_rewards:
        scale(statistics.rewards, raw, rewards)
    else:
        for env in range(len(raw)):
            rewards[env] = raw[env]
