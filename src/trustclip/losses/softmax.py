"""Log-probabilities of a softmax, and the losses that are linear in them."""

from trustclip.backends import RowOp, RowOptions
from trustclip.backends.ops import LOG_PROB, LOSS
from trustclip.backends.tensors import Tensor, is_torch, to_numpy
from trustclip.losses.base import Loss, run_checked


def log_probs(logits: Tensor, actions: Tensor) -> Tensor:
    """log softmax(logits)[row, actions[row]], of shape (N,), with no gradient.

    Given to `PPOClippedLoss` with the same logits, these make every ratio exactly 1. They are
    float32 for float32 and half-precision logits, and otherwise float64.
    """
    result, _ = run_checked(None, RowOp.LogProbs, (logits, actions), RowOptions())
    values = result.table[LOG_PROB]
    if is_torch(logits):
        single = logits.is_floating_point() and logits.dtype.itemsize <= 4
        return values.float() if single else values.clone()
    return values.astype("f4" if to_numpy(logits).dtype.char in "ef" else "f8")


class PolicyGradientLoss(Loss):
    """REINFORCE: mean(-returns * log p[action])."""

    def forward(self, logits: Tensor, actions: Tensor, returns: Tensor) -> float:
        """The loss for raw (N, K) `logits`, and (N,) `actions` and `returns`."""
        return self._forward(RowOp.PolicyGradientGrad, logits, actions, returns)[LOSS]


class CrossEntropyLoss(Loss):
    """mean(-log p[target]), with the softmax fused."""

    def forward(self, logits: Tensor, targets: Tensor) -> float:
        """The loss for raw (N, K) `logits`, and the (N,) indices of the right classes."""
        return self._forward(RowOp.CrossEntropyGrad, logits, targets)[LOSS]
