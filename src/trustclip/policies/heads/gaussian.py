"""Real numbers: a diagonal Gaussian whose log-deviations are parameters of the head."""

import math

import numpy as np

from trustclip.backends.cpu.training import gaussian_backward, gaussian_log_probs
from trustclip.backends.tensors import Array
from trustclip.policies.heads.base import ActionHead

_UNIT_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class GaussianHead(ActionHead):
    def __init__(self, size: int, log_std_init: float) -> None:
        self.n_outputs = self.action_size = size
        self.parameters = np.full(size, log_std_init, np.float32)
        self.gradients = np.zeros(size, np.float32)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.standard_normal((*shape, self.action_size), np.float32)

    def sample(self, outputs: Array, noise: Array) -> Array:
        actions: Array = outputs + np.exp(self.parameters) * noise
        return actions

    def mode(self, outputs: Array) -> Array:
        return outputs

    def log_probs_and_entropy(self, outputs: Array, actions: Array) -> tuple[Array, Array]:
        self._operands = (
            np.ascontiguousarray(outputs),
            self.parameters,
            np.ascontiguousarray(actions),
        )
        log_probs = np.zeros(len(outputs))
        gaussian_log_probs(*self._operands, log_probs)
        entropy = sum(self.parameters.tolist()) + self.action_size * _UNIT_ENTROPY
        return log_probs, np.full(len(outputs), entropy)

    def backward(self, grad_log_probs: Array, grad_entropy: float) -> Array:
        grad_means, by_all_entropy = (
            np.empty_like(self._operands[0]),
            grad_entropy * len(grad_log_probs),
        )
        gaussian_backward(
            *self._operands, grad_log_probs, by_all_entropy, grad_means, self.gradients
        )
        return grad_means
