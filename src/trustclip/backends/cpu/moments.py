"""Running statistics. `moments` has rows of count, mean and sum of squared deviations."""

import math

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.tensors import Array

EPSILON, LIMIT = 1e-8, 10.0


@inlined
def add_sample(moments: Array, column: int, value: float) -> None:
    """Welford's update."""
    moments[0, column] += 1.0
    share, deviation = 1.0 / moments[0, column], value - moments[1, column]
    moments[1, column] += deviation * share
    moments[2, column] += deviation * deviation * (1.0 - share)


@inlined
def scaled(moments: Array, column: int, value: float) -> float:
    """`value` in the column's deviations, within the limit."""
    spread = math.sqrt(moments[2, column] / moments[0, column] + EPSILON)
    return min(max(value / spread, -LIMIT), LIMIT)
