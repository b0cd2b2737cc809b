"""How close a policy's likeliest actions are to an expert's, and the noise that follows."""

import math

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.imitation.replay import Played, Replay

# A perfect clone must still explore, by this share of the spread of the expert's actions.
# An expert that swings from bound to bound gets less: no more than this share of half the range.
_LEAST_NOISE, _ENOUGH_NOISE = 0.5, 0.25


class Likeness:
    """The expert's actions are those of the replay's rollout, and `rows` tell how they spread."""

    def __init__(self, replay: Replay, rows: Array) -> None:
        codec = replay.policy.codec
        self._actions, self._rows = replay.rollout.rows.actions, rows
        self._is_real = codec.is_real
        self.has_log_std = replay.has_log_std[self._is_real]
        self.scales = codec.scales[self._is_real]
        self._low, self._high = codec.real_bounds()
        spread = self._actions[rows][:, self._is_real].std(axis=0, dtype=float)
        # An entry that the expert hardly uses still needs a scale.
        reach = np.where(self._high > self._low, (self._high - self._low) / 2, 1)
        self.spread = np.maximum(spread, 0.1 * np.minimum(reach, 1) + 1e-8)
        self._least_noise = np.minimum(_LEAST_NOISE * self.spread, _ENOUGH_NOISE * reach)

    def noise(self, played: Played, rows: Array) -> Array:
        """The deviation for each real number to explore by: as much as the policy errs."""
        deviations: Array = np.maximum(
            np.sqrt(self.squared_errors(played, rows)), self._least_noise
        )
        return deviations

    def log_std_for(self, deviations: Array, played: Played) -> Array:
        """What `Policy.set_log_std` takes for these deviations."""
        gain = math.sqrt(played.feature_squares[self._rows].mean()) or 1
        log_std: Array = np.log(deviations / gain)[self.has_log_std, None]
        return log_std

    def squared_errors(self, played: Played, rows: Array) -> Array:
        """The mean for each real number, held within its bounds."""
        taken = played.actions[rows][:, self._is_real].clip(self._low, self._high)
        errors: Array = np.square(taken - self._actions[rows][:, self._is_real]).mean(0)
        return errors

    def error(self, played: Played, rows: Array) -> float | None:
        """The root mean square over the real numbers, in the env's units."""
        squares = self.squared_errors(played, rows) * self.scales**2
        return math.sqrt(squares.mean()) if self._is_real.any() else None

    def accuracy(self, played: Played, rows: Array) -> float | None:
        """The share of the choices and bits that are the expert's."""
        agrees = (played.actions[rows] == self._actions[rows])[:, ~self._is_real]
        return float(agrees.mean()) if agrees.size else None
