"""Several independent heads side by side: MultiDiscrete, Tuple and Dict actions."""

from collections.abc import Sequence

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.nn.module import Composite
from trustclip.policies.heads.base import ActionHead


class JointHead(Composite, ActionHead):
    """Log-probabilities add up, so the clip applies to the ratio of the whole action."""

    def __init__(self, heads: Sequence[ActionHead]) -> None:
        self.heads = heads
        self.n_outputs = sum(head.n_outputs for head in heads)
        self.action_size = sum(head.action_size for head in heads)
        self.mask_size = sum(head.mask_size for head in heads)
        super().__init__(heads)

    def _columns(self, array: Array, size: str) -> list[Array]:
        start = 0
        pieces = []
        for head in self.heads:
            pieces.append(
                np.ascontiguousarray(array[:, start : (start := start + getattr(head, size))])
            )
        return pieces

    def _each(
        self, outputs: Array, other: Array, size: str
    ) -> "zip[tuple[ActionHead, Array, Array]]":
        return zip(
            self.heads, self._columns(outputs, "n_outputs"), self._columns(other, size), strict=True
        )

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.concatenate([head.noise(rng, shape) for head in self.heads], axis=-1)

    def masked(self, outputs: Array, masks: Array | None) -> Array:
        if masks is None:
            return outputs
        return np.hstack(
            [head.masked(*own) for head, *own in self._each(outputs, masks, "mask_size")]
        )

    def sample(self, outputs: Array, noise: Array) -> Array:
        parts = [head.sample(*own) for head, *own in self._each(outputs, noise, "action_size")]
        return np.hstack(parts, dtype=np.float32)

    def mode(self, outputs: Array) -> Array:
        pairs = zip(self.heads, self._columns(outputs, "n_outputs"), strict=True)
        return np.hstack([head.mode(own) for head, own in pairs], dtype=np.float32)

    def log_probs_and_entropy(self, outputs: Array, actions: Array) -> tuple[Array, Array]:
        parts = self._each(outputs, actions, "action_size")
        log_probs, entropy = np.sum(
            [head.log_probs_and_entropy(*own) for head, *own in parts], axis=0
        )
        return log_probs, entropy

    def backward(self, grad_log_probs: Array, grad_entropy: float) -> Array:
        return np.hstack([head.backward(grad_log_probs, grad_entropy) for head in self.heads])
