"""A sample of the latest update, which a checkpoint keeps for the report."""

import math
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.ppo.advantages import standardise_advantages
from trustclip.ppo.ranks import ALONE
from trustclip.ppo.rollout import Rollout

_MOST_SAMPLED_ROWS = 2048


def sample_ratios(policy: Policy, rollout: Rollout, clip_range: float) -> dict[str, Any]:
    """Log-ratios after the update, and advantages as the loss saw them, of evenly spread rows."""
    rows, valid = rollout.rows, np.flatnonzero(rollout.valid)
    stride, advantages = math.ceil(len(valid) / _MOST_SAMPLED_ROWS), rows.advantages[valid][None]
    if policy.config.normalize_advantage:
        standardise_advantages(advantages, np.array([[0, len(valid)]]), ALONE)
    chosen = valid[::stride]
    return {
        "log_ratios": _log_probs_now(policy, rollout, chosen) - rows.log_probs[chosen],
        "advantages": advantages[0, ::stride],
        "clip_range": clip_range,
    }


def _log_probs_now(policy: Policy, rollout: Rollout, chosen: Array) -> Array:
    names = "inputs", "actions", "masks", "starts"
    if policy.memory_size:
        decisions = [getattr(rollout, name)[: rollout.depth] for name in names]
        memory = rollout.memories[0]
    else:
        # Rows are independent, so any will do as a step: as many as an update holds at a time.
        width = min(len(chosen), max(policy.config.minibatch_size(rollout.n_envs), 256))
        grid = np.resize(chosen, (math.ceil(len(chosen) / width), width))
        decisions = [getattr(rollout.rows, name)[grid] for name in names]
        memory, chosen = np.zeros((width, 0)), np.arange(len(chosen))
    inputs, actions, masks, starts = decisions
    log_probs: Array = policy.assess(inputs, actions, masks, starts, memory).ravel()[chosen]
    return log_probs
