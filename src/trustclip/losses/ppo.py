"""PPO's clipped surrogate loss (Schulman et al. 2017, arXiv:1707.06347)."""

import math
from functools import lru_cache
from typing import NamedTuple

from trustclip.backends import RowOp, RowOptions
from trustclip.backends.ops import LOSS
from trustclip.backends.tensors import Tensor
from trustclip.losses.base import Loss

_FROM_LOGITS, _FROM_LOG_PROBS = RowOp.PpoGrad, RowOp.PpoClipGrad


class LossStats(NamedTuple):
    """Means over the rows of one `forward`."""

    approx_kl: float
    """The mean of (ratio - 1) - log(ratio)."""
    clip_fraction: float
    """The share of ratios outside the clip range, on either side."""
    entropy: float
    """The softmax's. It is 0 after `forward_log_probs`, which sees no distribution."""


class PPOClippedLoss(Loss):
    """mean(-min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A)), and its gradient, in one pass."""

    _means: list[float]

    def forward(
        self,
        new_logits: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        clip_epsilon: float,
        *,
        entropy_coef: float = 0.0,
    ) -> float:
        """The loss for raw (N, K) logits, less `entropy_coef` times their mean entropy.

        `actions`, `old_log_probs` and `advantages` are (N,). `backward` then gives the gradient.
        """
        self._ready = False
        options = _options(float(clip_epsilon), float(entropy_coef))
        self._means = self._forward(
            _FROM_LOGITS, new_logits, actions, old_log_probs, advantages, options=options
        )
        return self._means[LOSS]

    def forward_log_probs(
        self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip_epsilon: float
    ) -> float:
        """The same loss for any distribution, given its (N,) log-probabilities."""
        self._ready = False
        options = _options(float(clip_epsilon), 0.0)
        self._means = self._forward(
            _FROM_LOG_PROBS, log_probs, old_log_probs, advantages, options=options
        )
        return self._means[LOSS]

    @property
    def stats(self) -> LossStats:
        """The approximate KL, clip fraction and entropy of the last `forward`."""
        if not self._ready:
            raise RuntimeError("stats needs a successful forward() before it")
        _, entropy, approx_kl, clip_fraction = self._means
        return LossStats(approx_kl, clip_fraction, entropy)


@lru_cache(maxsize=4)
def _options(clip_epsilon: float, entropy_coef: float) -> RowOptions:
    if not 0.0 < clip_epsilon < 1.0:
        raise ValueError(f"clip_epsilon must be between 0 and 1, not {clip_epsilon}")
    if not math.isfinite(entropy_coef):
        raise ValueError(f"entropy_coef must be finite, not {entropy_coef}")
    return RowOptions(1.0 - clip_epsilon, 1.0 + clip_epsilon, math.inf, entropy_coef)
