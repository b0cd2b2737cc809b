"""One choice among several: a softmax over logits."""

import numpy as np

from trustclip.backends import RowOp, get_backend
from trustclip.backends.cpu.training import sample_categorical
from trustclip.backends.ops import ENTROPY, LOG_PROB
from trustclip.backends.tensors import Array
from trustclip.losses import LossStats, PPOClippedLoss
from trustclip.policies.heads.base import ActionHead


class CategoricalHead(ActionHead):
    action_size, action_dtype = 1, np.int64

    def __init__(self, n_actions: int) -> None:
        self.n_outputs = self.mask_size = n_actions

    def masked(self, outputs: Array, masks: Array | None) -> Array:
        return outputs if masks is None else np.where(masks, outputs, -np.inf)

    def sample(self, outputs: Array, noise: Array) -> Array:
        actions = np.empty((len(outputs), 1), np.int64)
        sample_categorical(outputs, noise, actions)
        return actions

    def mode(self, outputs: Array) -> Array:
        actions: Array = outputs.argmax(axis=1, keepdims=True)
        return actions

    def log_probs_and_entropy(self, outputs: Array, actions: Array) -> tuple[Array, Array]:
        self._operands = outputs, actions.astype(np.int64, copy=False)
        self._table = get_backend("cpu").rl_rows(RowOp.LogProbs, *self._operands).table
        return self._table[LOG_PROB], self._table[ENTROPY]

    def backward(self, grad_log_probs: Array, grad_entropy: float) -> Array:
        operands = (*self._operands, grad_log_probs, np.full_like(grad_log_probs, grad_entropy))
        result = get_backend("cpu").rl_rows(RowOp.LogProbsGrad, *operands, table=self._table)
        gradient: Array = result.gradient
        return gradient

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
        """On its own, this head's softmax is fused into the loss."""
        value = loss.forward(
            outputs, actions, old_log_probs, advantages, clip_range, entropy_coef=ent_coef
        )
        return value, loss.stats

    def loss_backward(self, loss: PPOClippedLoss) -> Array:
        gradient: Array = loss.backward()
        return gradient
