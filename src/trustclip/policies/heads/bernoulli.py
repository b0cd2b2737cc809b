"""Independent bits: each is 1 with the sigmoid of its logit."""

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.policies.heads.base import ActionHead

CERTAIN = 1e4
"""A logit whose sigmoid is exactly 1, and that, unlike infinity, can be multiplied by 0."""


class BernoulliHead(ActionHead):
    def __init__(self, n_bits: int) -> None:
        self.n_outputs = self.action_size = n_bits
        self.mask_size = 2 * n_bits

    def masked(self, outputs: Array, masks: Array | None) -> Array:
        if masks is None:
            return outputs
        return np.where(masks[:, 0::2], np.where(masks[:, 1::2], outputs, -CERTAIN), CERTAIN)

    def sample(self, outputs: Array, noise: Array) -> Array:
        bits: Array = (noise < np.exp(_log_sigmoid(outputs))).astype(np.float32)
        return bits

    def mode(self, outputs: Array) -> Array:
        return (outputs > 0).astype(np.float32)

    def log_probs_and_entropy(self, outputs: Array, actions: Array) -> tuple[Array, Array]:
        log_on, log_off = _log_sigmoid(outputs), _log_sigmoid(-outputs)
        on, off = np.exp(log_on), np.exp(log_off)
        self._by_log_prob, self._by_entropy = np.where(actions, off, -on), -outputs * on * off
        return np.where(actions, log_on, log_off).sum(1), -(on * log_on + off * log_off).sum(1)

    def backward(self, grad_log_probs: Array, grad_entropy: float) -> Array:
        gradient: Array = (
            grad_log_probs[:, None] * self._by_log_prob + grad_entropy * self._by_entropy
        )
        return gradient


def _log_sigmoid(logits: Array) -> Array:
    result: Array = -np.logaddexp(0.0, -logits, dtype=np.float64)
    return result
