"""One file for each kind of action, and the rule that gives each part of an action its kind."""

from trustclip.envs.spaces.actions import ActionCodec
from trustclip.errors import UsageError
from trustclip.policies.kinds.base import Part
from trustclip.policies.kinds.bits import Bits
from trustclip.policies.kinds.choice import Choice
from trustclip.policies.kinds.reals import Reals
from trustclip.policies.kinds.state_dependent import StateDependent
from trustclip.settings.config import PPOConfig


def kinds_for(codec: ActionCodec, config: PPOConfig) -> list[type[Part]]:
    """The kind of each of the codec's parts."""
    if config.use_sde and not codec.is_real.any():
        raise UsageError(f"use_sde needs continuous actions, not {codec.space}")
    for_reals: type[Part] = StateDependent if config.use_sde else Reals
    by_name: dict[str, type[Part]] = {"choice": Choice, "bits": Bits, "reals": for_reals}
    kinds = [by_name[part.kind] for part in codec.parts]
    if Reals not in kinds:
        config.refuse(["noise_correlation"], "continuous actions, without use_sde")
    return kinds
