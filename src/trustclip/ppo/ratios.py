"""How far an update moved the policy, for the report."""

import math
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.ppo.learner import standardise_advantages
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Rollout

_MOST_ROWS = 2048


def sample_ratios(policy: Policy, rollout: Rollout) -> dict[str, Any]:
    """Log-ratios and advantages of evenly spread rows, as the loss would see them."""
    rows, valid = rollout.rows, np.flatnonzero(rollout.valid)
    stride, advantages = math.ceil(len(valid) / _MOST_ROWS), rows.advantages[valid][None]
    if policy.config.normalize_advantage:
        standardise_advantages(advantages, np.array([[0, len(valid)]]), Ranks())
    chosen = valid[::stride]
    log_ratios = _log_probs_now(policy, rollout, chosen) - rows.log_probs[chosen]
    return {"log_ratios": log_ratios, "advantages": advantages[0, ::stride]}


def _log_probs_now(policy: Policy, rollout: Rollout, chosen: Array) -> Array:
    names = "inputs", "actions", "masks", "starts"
    if policy.memory_size:
        decisions = [getattr(rollout, name) for name in names]
        memory = rollout.memories[0]
    else:
        # Rows are independent, so any will do as a step: as many as an update holds at a time.
        width = min(len(chosen), max(policy.config.batch_size, 256))
        grid = np.resize(chosen, (math.ceil(len(chosen) / width), width))
        decisions = [getattr(rollout.rows, name)[grid] for name in names]
        memory, chosen = np.zeros((width, 0)), np.arange(len(chosen))
    inputs, actions, masks, starts = decisions
    log_probs: Array = policy.assess(inputs, actions, masks, starts, memory).ravel()[chosen]
    return log_probs
