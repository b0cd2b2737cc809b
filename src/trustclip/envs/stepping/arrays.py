"""The arrays in which a driver leaves the results of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder


@dataclass
class StepArrays:
    """A row for each env."""

    observations: Array
    final_observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    masks: Array
    valid: Array
    """The step completed a transition. It does not if it only resets an env in next-step mode."""
    deciding: Array
    """The next step takes this row's action."""
    states: Array
    """For the critic. It has no columns unless that was asked for."""
    final_states: Array

    @staticmethod
    def blank(
        n_rows: int, encoder: ObservationEncoder, codec: ActionCodec, state_size: int = 0
    ) -> "StepArrays":
        return StepArrays(
            observations=np.zeros((n_rows, *encoder.shape), encoder.dtype),
            final_observations=np.zeros((n_rows, *encoder.shape), encoder.dtype),
            rewards=np.zeros(n_rows),
            terminated=np.zeros(n_rows, bool),
            truncated=np.zeros(n_rows, bool),
            masks=np.ones((n_rows, codec.mask_size), bool),
            valid=np.ones(n_rows, bool),
            deciding=np.ones(n_rows, bool),
            states=np.zeros((n_rows, state_size), np.float32),
            final_states=np.zeros((n_rows, state_size), np.float32),
        )

    def map(self, function: Callable[[Any], Any]) -> Self:
        return type(self)(*map(function, vars(self).values()))
