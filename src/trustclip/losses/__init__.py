"""The loss classes. `docs/losses.md` is their contract."""

from trustclip.losses.ppo import LossStats, PPOClippedLoss
from trustclip.losses.regression import DQNLoss, MSELoss
from trustclip.losses.softmax import CrossEntropyLoss, PolicyGradientLoss, log_probs

__all__ = [
    "CrossEntropyLoss",
    "DQNLoss",
    "LossStats",
    "MSELoss",
    "PPOClippedLoss",
    "PolicyGradientLoss",
    "log_probs",
]
