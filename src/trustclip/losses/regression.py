"""Squared-error losses."""

from trustclip.backends import RowOp
from trustclip.backends.ops import LOSS
from trustclip.backends.tensors import Tensor
from trustclip.losses.base import Loss


class DQNLoss(Loss):
    """mean((q[action] - target) ** 2). Other actions get a gradient of exactly 0."""

    def forward(self, q_values: Tensor, actions: Tensor, targets: Tensor) -> float:
        """The loss for (N, K) `q_values`, and (N,) `actions` and `targets`."""
        return self._forward(RowOp.DqnGrad, q_values, actions, targets)[LOSS]


class MSELoss(Loss):
    """mean((prediction - target) ** 2) over all elements."""

    def forward(self, predictions: Tensor, targets: Tensor) -> float:
        """The loss for `predictions` and `targets` of the same shape."""
        return self._forward(RowOp.MseGrad, predictions, targets)[LOSS]
