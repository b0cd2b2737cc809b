"""Real numbers with state-dependent exploration (gSDE: Raffin et al. 2021, arXiv:2005.05719).

An action is its output plus sum(features * deviations * directions), where the directions are
drawn only now and then. So its variance is sum((features * deviations)**2). As in
Stable-Baselines3's PPO, no gradient goes from the variance to the features.
"""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.bundles import compiled
from trustclip.backends.cpu.jit import inlined, outlined
from trustclip.backends.cpu.memory import address, load, store, zeros
from trustclip.backends.cpu.simd import LANES, total
from trustclip.backends.cpu.vector_math import LOG2_E, exp2, exp2_ceiling, exp2_floor
from trustclip.backends.tensors import Array, Tensor
from trustclip.policies.kinds.base import ActionArrays, Part, Place
from trustclip.policies.kinds.reals import HALF_LOG_2_PI, gaussian_scores

_LEAST_VARIANCE = 1e-6  # where all the features are 0, the variance would be too


class StateDependent(Part):
    deviations: Array  # of the features, for one entry of the action

    def __init__(self, arrays: ActionArrays, place: Place) -> None:
        super().__init__(arrays, place)
        self.deviations = np.zeros(arrays.features.shape[1], np.float32)

    @staticmethod
    def sizes(width: int) -> tuple[int, int, int]:
        return width, 0, width

    @staticmethod
    def draw(rng: np.random.Generator, noise: Array) -> None:
        """It samples by the directions alone."""

    @compiled
    def _set_deviations(self, at: int) -> None:
        log_std, size = address(self.arrays.log_std[self.first_log_std + at]), len(self.deviations)
        for start in range(0, size, LANES):
            power = exp2_ceiling(exp2_floor(load(log_std + start, size - start) * LOG2_E))
            store(address(self.deviations) + start, exp2(power), size - start)

    @compiled
    def choose(self, n_rows: int, step: int) -> None:
        arrays, size = self.arrays, len(self.deviations)
        for at in range(self.width):
            self._set_deviations(at)
            for row in range(n_rows):
                shift = zeros(address(self.deviations), LANES)
                for start in range(0, size if len(arrays.directions) else 0, LANES):
                    directions = address(arrays.directions[row, self.first_log_std + at])
                    shift += _spread(self, row, start) * load(directions + start, size - start)
                mean = arrays.outputs[row, self.offset + at]
                arrays.actions[row, self.first_action + at] = mean + total(shift)

    @compiled
    def score(self, n_rows: int) -> None:
        for at in range(self.width):
            self._set_deviations(at)
            for row in range(n_rows):
                error, variance = _error_and_variance(self, row, at)
                log_scale = 0.5 * math.log(variance) + HALF_LOG_2_PI
                self.arrays.log_probs[row] -= 0.5 * error * error / variance + log_scale
                self.arrays.entropy[row] += 0.5 + log_scale

    @compiled
    def differentiate(self, n_rows: int) -> None:
        arrays, size = self.arrays, len(self.deviations)
        for at in range(self.width):
            self._set_deviations(at)
            sums = address(arrays.grad_log_std[self.first_log_std + at])
            for row in range(n_rows):
                error, variance = _error_and_variance(self, row, at)
                grad = arrays.grad_log_probs[row]
                arrays.grad_outputs[row, self.offset + at] = grad * error / variance
                by_log_scale = grad * (error * error / variance - 1.0) + arrays.grad_entropy[row]
                # Each feature's log-deviation gets its share of the variance.
                for start in range(0, size, LANES):
                    spread = _spread(self, row, start)
                    so_far = load(sums + start, size - start if row else 0)
                    own = spread * spread * (by_log_scale / variance)
                    store(sums + start, so_far + own, size - start)

    @staticmethod
    def torch_score(
        outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Any, Any]:
        variances = features.float().square() @ (2 * log_std).exp().T + _LEAST_VARIANCE
        return gaussian_scores(outputs, actions, 0.5 * variances.log())


@inlined
def _spread(part: StateDependent, row: int, start: int) -> Any:
    count = len(part.deviations) - start
    features = load(address(part.arrays.features[row]) + start, count)
    return features * load(address(part.deviations) + start, count)


@outlined
def _error_and_variance(part: StateDependent, row: int, at: int) -> tuple[float, float]:
    squares = zeros(address(part.deviations), LANES)
    for start in range(0, len(part.deviations), LANES):
        spread = _spread(part, row, start)
        squares += spread * spread
    taken = np.float64(part.arrays.actions[row, part.first_action + at])
    return taken - part.arrays.outputs[row, part.offset + at], total(squares) + _LEAST_VARIANCE
