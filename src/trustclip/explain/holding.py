"""Measures what a feature is worth: the return that is lost when the agent is not shown it."""

import copy
import math
from typing import NamedTuple

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.formatting import format_number
from trustclip.policies.base import Policy, Runner


class Loss(NamedTuple):
    """The return that is lost, over the same episodes with and without a feature."""

    mean: float
    standard_error: float

    def __str__(self) -> str:
        return f"{format_number(self.mean)} +/- {format_number(self.standard_error)}"

    @classmethod
    def between(cls, returns: Array, returns_without: Array) -> "Loss":
        lost = returns - returns_without
        lost = lost[~np.isnan(lost)]
        if len(lost) < 2:
            return cls(math.nan, math.nan)
        return cls(float(lost.mean()), float(lost.std(ddof=1)) / math.sqrt(len(lost)))


def holding(policy: Policy, columns: Array, values: Array) -> Policy:
    """The same weights, with `values` in place of these columns of each new observation.

    The values are as the networks read them. Older frames and the memory get them in their turn.
    """
    newest = policy.input_size - policy.encoder.size + columns
    values = values.round() if policy.encoder.dtype == np.uint8 else values

    def runner(n_rows: int, team: Team | None = None) -> Runner:
        plain = policy.runner(n_rows, team)

        def run() -> None:
            plain.batch.inputs[:, newest] = values
            plain.run()

        return plain._replace(run=run)

    held = copy.copy(policy)
    held.runner = runner  # type: ignore[method-assign]
    return held
