"""What an update minimises. Both engines read it here, and hand `clip` to the same kernel.

loss = clipped surrogate - ent_coef * entropy + vf_coef * (value - return)**2
"""

import math
from typing import NamedTuple

from trustclip.backends import RowOptions
from trustclip.errors import UsageError
from trustclip.ppo.rates import Rates
from trustclip.settings.config import PPOConfig

_KL_MARGIN = 1.5  # as in Stable-Baselines3


class Objective(NamedTuple):
    """A bound that is turned off is infinite."""

    clip: RowOptions
    """The ratio's bounds, and the weight of the entropy."""
    vf_coef: float
    clip_range_vf: float
    """A value counts as if it were at most this far from the old one."""
    most_kl: float
    """The update ends at the first minibatch whose KL is above this."""
    desired_kl: float
    """The KL that the learning rate adapts to keep. With 0, the rate stays."""
    imitates: bool = False
    """Each action's old log-probability is taken to be its present one, so every ratio is 1.

    With advantages of 1, the surrogate's gradient is then that of the negative log-likelihood.
    """

    @classmethod
    def of(cls, config: PPOConfig, rates: Rates) -> "Objective":
        if not 0 < rates.clip_range < 1:
            raise UsageError(f"clip_range must be between 0 and 1, not {rates.clip_range}")
        clip = RowOptions(
            clip_low=1 - rates.clip_range,
            clip_high=1 + (config.clip_range_high or rates.clip_range),
            dual_clip=config.dual_clip or math.inf,
            entropy_coef=rates.ent_coef,
        )
        most_kl = _KL_MARGIN * (config.target_kl or math.inf)
        clip_range_vf = config.clip_range_vf or math.inf
        return cls(clip, config.vf_coef, clip_range_vf, most_kl, config.desired_kl or 0.0)


class Losses(NamedTuple):
    """One minibatch's figures, before any is weighted."""

    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float
