"""The fused loss for PyTorch training loops, on any device."""

from trustclip.errors import require_extra

require_extra("torch", "trustclip.torch", "torch")

from trustclip.torch.functional import log_probs_and_entropy, ppo_clipped_loss  # noqa: E402
from trustclip.torch.language.causal_lm import CausalLMLoss  # noqa: E402
from trustclip.torch.language.linear import (  # noqa: E402
    linear_log_probs_and_entropy,
    linear_ppo_clipped_loss,
)

__all__ = [
    "CausalLMLoss",
    "linear_log_probs_and_entropy",
    "linear_ppo_clipped_loss",
    "log_probs_and_entropy",
    "ppo_clipped_loss",
]
