"""Real numbers: a Gaussian around each output, with a learned log-deviation."""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.loops.bundles import compiled
from trustclip.backends.tensors import Array, Tensor
from trustclip.policies.kinds.base import Divergence, Part
from trustclip.settings.config import PPOConfig

HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)


class RealsDivergence(Divergence):
    """The KL between two sets of Gaussians."""

    @compiled
    def run(self, n_rows: int) -> None:
        for at in range(self.width):
            entry, output, squares = self.first_log_std + at, self.offset + at, 0.0
            for row in range(n_rows):
                old = np.float64(self.old_outputs[self.rows[row], output])
                squares += (old - self.arrays.outputs[row, output]) ** 2
            old_variance = math.exp(2.0 * np.float64(self.old_log_std[entry, 0]))
            variance = math.exp(2.0 * np.float64(self.arrays.log_std[entry, 0]))
            self.total[0] += n_rows * gaussian_kl(squares / n_rows, old_variance, variance)


@inlined
def gaussian_kl(squared_shift: float, old_variance: float, variance: float) -> Any:
    return 0.5 * (np.log(variance / old_variance) + (old_variance + squared_shift) / variance - 1.0)


class Gaussian(Part):
    """Real numbers whose means are the outputs. A subclass says what the noise is."""

    explained = "mean"

    @staticmethod
    def sizes(width: int) -> tuple[int, int, int, int]:
        return width, width, 0, width

    @staticmethod
    def contrast(entry: int, taken: float, is_free: Array) -> Array:
        return np.eye(1, len(is_free), entry).ravel()

    @staticmethod
    def export(graph: Any, outputs: str, mask: str | None, width: int) -> str:
        return outputs


class Reals(Gaussian):
    """`width` real numbers, each with a deviation of its own."""

    divergence = RealsDivergence

    @staticmethod
    def draw(rng: np.random.Generator, noise: Array, config: PPOConfig) -> None:
        """Each step's noise may resemble the last step's. It stays standard normal."""
        noise[...] = rng.standard_normal(noise.shape, np.float32)
        if kept := config.noise_correlation:
            fresh = math.sqrt(1 - kept**2)
            for step in range(1, len(noise)):
                noise[step] = kept * noise[step - 1] + fresh * noise[step]

    @compiled
    def choose(self, n_rows: int, step: int) -> None:
        arrays, noise = self.arrays, self.arrays.noise[step]
        for at in range(self.width):
            output, entry = self.offset + at, self.first_action + at
            deviation = math.exp(np.float64(arrays.log_std[self.first_log_std + at, 0]))
            for row in range(n_rows):
                shift = deviation * noise[row, entry] if len(noise) else 0.0
                arrays.actions[row, entry] = arrays.outputs[row, output] + shift

    @compiled
    def score(self, n_rows: int) -> None:
        arrays = self.arrays
        for at in range(self.width):
            means, taken = (
                arrays.outputs[:, self.offset + at],
                arrays.actions[:, self.first_action + at],
            )
            log_std = np.float64(arrays.log_std[self.first_log_std + at, 0])
            precision = math.exp(-log_std)
            for row in range(n_rows):
                z = (np.float64(taken[row]) - means[row]) * precision
                arrays.log_probs[row] -= 0.5 * z * z + log_std + HALF_LOG_2_PI
                arrays.entropy[row] += 0.5 + log_std + HALF_LOG_2_PI

    @compiled
    def differentiate(self, n_rows: int) -> None:
        arrays, grad = self.arrays, self.arrays.grad_log_probs
        for at in range(self.width):
            means, taken = (
                arrays.outputs[:, self.offset + at],
                arrays.actions[:, self.first_action + at],
            )
            precision = math.exp(-np.float64(arrays.log_std[self.first_log_std + at, 0]))
            by_log_std = 0.0
            for row in range(n_rows):
                z = (np.float64(taken[row]) - means[row]) * precision
                arrays.grad_outputs[row, self.offset + at] = grad[row] * z * precision
                by_log_std += grad[row] * (z * z - 1.0) + arrays.grad_entropy[row]
            arrays.grad_log_std[self.first_log_std + at, 0] = by_log_std

    @staticmethod
    def torch_score(
        outputs: Tensor, actions: Tensor, masks: Tensor, log_std: Tensor, features: Tensor
    ) -> tuple[Any, Any]:
        return gaussian_scores(outputs, actions, log_std.T.expand_as(outputs))


def gaussian_scores(means: Tensor, taken: Tensor, log_std: Tensor) -> tuple[Any, Any]:
    z, log_scale = (taken - means) * (-log_std).exp(), log_std + HALF_LOG_2_PI
    return -(0.5 * z.square() + log_scale).sum(1), (0.5 + log_scale).sum(1)
