"""What a distribution over actions has to provide."""

from abc import ABC, abstractmethod

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.losses import LossStats, PPOClippedLoss
from trustclip.nn.module import Parameterised


class ActionHead(Parameterised, ABC):
    """Reads (N, n_outputs) network outputs as distributions over (N, action_size) actions."""

    n_outputs: int
    action_size: int
    mask_size: int = 0
    action_dtype: type[np.generic] = np.float32

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """The random numbers for `sample`, drawn for a whole rollout at once."""
        return rng.random((*shape, self.action_size))

    def masked(self, outputs: Array, masks: Array | None) -> Array:
        """Outputs under which illegal actions have probability 0 and get no gradient."""
        return outputs

    @abstractmethod
    def sample(self, outputs: Array, noise: Array) -> Array: ...

    @abstractmethod
    def mode(self, outputs: Array) -> Array: ...

    @abstractmethod
    def log_probs_and_entropy(self, outputs: Array, actions: Array) -> tuple[Array, Array]:
        """Both of shape (N,), in float64."""

    @abstractmethod
    def backward(self, grad_log_probs: Array, grad_entropy: float) -> Array:
        """The gradient by the outputs of the last `log_probs_and_entropy`. Also sets `gradients`.

        `grad_entropy` is the gradient by each row's entropy.
        """

    def loss_forward(
        self,
        loss: PPOClippedLoss,
        outputs: Array,
        actions: Array,
        old_log_probs: Array,
        advantages: Array,
        clip_range: float,
        ent_coef: float,
    ) -> tuple[float, LossStats]:
        """The clipped loss less the entropy bonus. Every head goes through the one clip rule."""
        log_probs, entropies = self.log_probs_and_entropy(outputs, actions)
        value = loss.forward_log_probs(
            log_probs.astype(outputs.dtype), old_log_probs, advantages, clip_range
        )
        entropy, self._grad_entropy = (
            float(entropies.sum()) / len(outputs),
            -ent_coef / len(outputs),
        )
        return value - ent_coef * entropy, LossStats(*loss.stats[:2], entropy)

    def loss_backward(self, loss: PPOClippedLoss) -> Array:
        return self.backward(loss.backward(), self._grad_entropy)
