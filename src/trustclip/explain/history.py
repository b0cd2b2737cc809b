"""What a decision rests on."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.stepping.batch import Observed
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.policies.player import Player


class History(NamedTuple):
    """All that one decision depends on."""

    inputs: Array
    """A row for each step, as the policy read it. The last is the decision's own."""
    memory: Array
    """A batch of one: the policy's memory before the first of those steps."""
    masks: Array
    """A batch of one, for the last step."""
    length: int
    """How many of the latest observations are to get a share."""


def history_of(policy: Policy, given: Any, action_mask: Any, agent: Any = None) -> History:
    """From one observation or, for a policy that remembers, the list of an episode's so far."""
    observations = given if policy.remembers else [given]
    try:
        if isinstance(observations, dict) or not isinstance(observations, Iterable):
            raise UsageError("this is not a list")
        shown = [policy.as_seen(each, action_mask, agent) for each in observations]
        if not (rows := [policy.encoded(each) for each, _ in shown]):
            raise UsageError("the list is empty")
    except UsageError as error:
        if not policy.remembers:
            raise
        raise UsageError(
            "this agent acts on earlier observations too, so explain takes a list of all of the "
            f"episode's so far, the oldest first ({error})"
        ) from error
    seen, inputs = Observed(rows[0].copy(), None, None), []
    player = Player(policy, seen, None)
    for row in rows:
        seen.observations[...] = row
        player.observe()
        seen.starts[...] = False
        inputs.append(player.batch.inputs.copy())
    steps = np.concatenate(inputs if policy.memory_size else inputs[-1:])
    return History(steps, player.batch.memory, policy.masks(shown[-1][1], rows[-1]), len(rows))
