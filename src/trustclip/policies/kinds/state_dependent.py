"""Real numbers with state-dependent exploration (gSDE: Raffin et al. 2021, arXiv:2005.05719).

An action is its output plus sum(features * deviations * directions), where the directions are
drawn only now and then. So its variance is sum((features * deviations)**2). As in
Stable-Baselines3's PPO, no gradient goes from the variance to the features.
"""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.jit import inlined, kernel
from trustclip.backends.cpu.loops.bundles import compiled
from trustclip.backends.cpu.vectors.memory import address, load, store, zeros
from trustclip.backends.cpu.vectors.simd import LANES, total
from trustclip.backends.cpu.vectors.vector_math import LOG2_E, exp2, exp2_ceiling, exp2_floor
from trustclip.backends.tensors import Array, Tensor
from trustclip.policies.kinds.base import ActionArrays, Before, Divergence, Place
from trustclip.policies.kinds.reals import HALF_LOG_2_PI, Gaussian, gaussian_kl, gaussian_scores
from trustclip.settings.config import PPOConfig

_LEAST_VARIANCE = 1e-6  # where all the features are 0, the variance would be too


class StateDependentDivergence(Divergence):
    """The KL between two sets of Gaussians, whose variances differ from row to row."""

    deviations: Array  # the old ones and the new, for one entry of the action

    def __init__(self, arrays: ActionArrays, place: Place, before: Before, total: Array) -> None:
        super().__init__(arrays, place, before, total)
        self.deviations = np.zeros((2, arrays.features.shape[1]), np.float32)

    @compiled
    def run(self, n_rows: int) -> None:
        arrays, old_deviations, deviations = self.arrays, self.deviations[0], self.deviations[1]
        for at in range(self.width):
            _exp(self.old_log_std[self.first_log_std + at], old_deviations)
            _exp(arrays.log_std[self.first_log_std + at], deviations)
            for row in range(n_rows):
                old_row, output = self.rows[row], self.offset + at
                shift = np.float64(self.old_outputs[old_row, output]) - arrays.outputs[row, output]
                old_variance = _variance(self.old_features[old_row], old_deviations)
                variance = _variance(arrays.features[row], deviations)
                self.total[0] += gaussian_kl(shift * shift, old_variance, variance)


class StateDependent(Gaussian):
    """`width` real numbers, each with a deviation for each feature."""

    divergence = StateDependentDivergence
    reads_features = True

    deviations: Array  # of the features, for one entry of the action

    def __init__(self, arrays: ActionArrays, place: Place) -> None:
        super().__init__(arrays, place)
        self.deviations = np.zeros(arrays.features.shape[1], np.float32)

    @staticmethod
    def draw(rng: np.random.Generator, noise: Array, config: PPOConfig) -> None:
        """It samples by the directions alone."""

    @staticmethod
    def noise_period(config: PPOConfig) -> int:
        period = config.sde_sample_freq if config.sde_sample_freq > 0 else config.n_steps
        return min(period, config.n_steps)

    @compiled
    def choose(self, n_rows: int, step: int) -> None:
        arrays, deviations = self.arrays, self.deviations
        for at in range(self.width):
            _exp(arrays.log_std[self.first_log_std + at], deviations)
            for row in range(n_rows):
                shift = 0.0
                if len(arrays.directions):
                    directions = arrays.directions[row, self.first_log_std + at]
                    shift = _shift(arrays.features[row], deviations, directions)
                mean = arrays.outputs[row, self.offset + at]
                arrays.actions[row, self.first_action + at] = mean + shift

    @compiled
    def score(self, n_rows: int) -> None:
        for at in range(self.width):
            _exp(self.arrays.log_std[self.first_log_std + at], self.deviations)
            for row in range(n_rows):
                error, variance = _error_and_variance(self, row, at)
                log_scale = 0.5 * math.log(variance) + HALF_LOG_2_PI
                self.arrays.log_probs[row] -= 0.5 * error * error / variance + log_scale
                self.arrays.entropy[row] += 0.5 + log_scale

    @compiled
    def differentiate(self, n_rows: int) -> None:
        arrays, deviations = self.arrays, self.deviations
        for at in range(self.width):
            _exp(arrays.log_std[self.first_log_std + at], deviations)
            sums = arrays.grad_log_std[self.first_log_std + at]
            for row in range(n_rows):
                error, variance = _error_and_variance(self, row, at)
                grad = np.float64(arrays.grad_log_probs[row])
                arrays.grad_outputs[row, self.offset + at] = grad * error / variance
                by_log_scale = grad * (error * error / variance - 1.0) + arrays.grad_entropy[row]
                _add_shares(sums, arrays.features[row], deviations, by_log_scale / variance, row)

    @staticmethod
    def torch_score(
        outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Any, Any]:
        variances = features.float().square() @ (2 * log_std).exp().T + _LEAST_VARIANCE
        return gaussian_scores(outputs, actions, 0.5 * variances.log())


@inlined
def _error_and_variance(part: StateDependent, row: int, at: int) -> tuple[float, float]:
    taken = np.float64(part.arrays.actions[row, part.first_action + at])
    variance = _variance(part.arrays.features[row], part.deviations)
    return taken - part.arrays.outputs[row, part.offset + at], variance


@inlined
def _vector(values: Array, start: int) -> Any:
    return load(address(values) + start, len(values) - start)


@kernel
def _exp(log_std: Array, deviations: Array) -> None:
    for start in range(0, len(deviations), LANES):
        power = exp2_ceiling(exp2_floor(_vector(log_std, start) * LOG2_E))
        store(address(deviations) + start, exp2(power), len(deviations) - start)


@kernel
def _shift(features: Array, deviations: Array, directions: Array) -> Any:
    shift = zeros(address(deviations), LANES)
    for start in range(0, len(deviations), LANES):
        shift += _vector(features, start) * _vector(deviations, start) * _vector(directions, start)
    return total(shift)


@kernel
def _variance(features: Array, deviations: Array) -> Any:
    squares = zeros(address(deviations), LANES)
    for start in range(0, len(deviations), LANES):
        spread = _vector(features, start) * _vector(deviations, start)
        squares += spread * spread
    return total(squares) + _LEAST_VARIANCE


@kernel
def _add_shares(sums: Array, features: Array, deviations: Array, scale: float, row: int) -> None:
    """Give each feature's log-deviation its share of the variance. Row 0 starts the sums afresh."""
    for start in range(0, len(sums), LANES):
        spread = _vector(features, start) * _vector(deviations, start)
        so_far = load(address(sums) + start, len(sums) - start if row else 0)
        store(address(sums) + start, so_far + spread * spread * scale, len(sums) - start)
