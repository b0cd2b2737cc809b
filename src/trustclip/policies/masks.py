"""Refuses to act without the action masks that an agent needs.

An agent that trained with masks never learned to avoid an illegal action, and may prefer one.
"""

import math

from trustclip.backends.tensors import Array
from trustclip.envs.checks import MASK
from trustclip.envs.drivers import Driver
from trustclip.errors import UsageError
from trustclip.policies.base import Policy


def require_mask(policy: Policy, masks: Array) -> None:
    """Check the masks that a user passed. They have no columns if there were none."""
    if policy.masked and not masks.size:
        raise UsageError(
            "this agent trained with action masks, and without one it would choose illegal "
            "actions: pass action_mask, with all ones if every action is legal"
        )


def require_env_masks(policy: Policy, driver: Driver) -> None:
    """Check envs that have been reset."""
    if policy.masked and driver.masks is None:
        raise UsageError(
            "this agent trained with action masks, but this env gives none: add the wrapper that "
            "gave them, or an action_masks() of all ones if every action is legal"
        )


def refuse_unused_mask(policy: Policy, driver: Driver) -> None:
    """Refuse a Dict's `action_mask` entry that would be only an input, since it does not fit."""
    encoder, codec = policy.encoder, policy.codec
    sizes = [leaf.size for leaf in encoder.leaves if leaf.path[:1] == (MASK,)]
    if not (sizes and codec.mask_size) or driver.masks is not None:
        return
    if encoder.mask_columns(codec.mask_size):
        return
    if sum(sizes) == math.prod(part.size for part in codec.parts) != codec.mask_size:
        problem = f"spans several choices at once: make the action one Discrete({sum(sizes)})"
    else:
        problem = f"does not fit {codec.space}: give it {codec.mask_size} entries of 0 or 1"
    raise UsageError(f"the observation's {MASK} {problem}, or rename the entry to train unmasked")
