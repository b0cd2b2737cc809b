"""Running statistics. `moments` has rows of count, mean, sum of squared deviations and epsilon."""

import math

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.tensors import Array

EPSILON, LIMIT = 1e-8, 10.0
# How many times a column's usual size a wild value is, once that size is known and before.
_WILD, _WILD_UNKNOWN = 1e3, 1e12
# Ten times the squared deviations that a constant column has from the prior, for a mean of 1.
_UNVARIED = 1e-3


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
    return min(max(value / _spread(moments, column), -LIMIT), LIMIT)


@inlined
def is_wild(moments: Array, column: int, value: float, least_size: float, settled: int) -> bool:
    """Whether this one sample would wipe out what the column has learned of its scale.

    A column's scale is unknown until it has varied and has `settled` samples. A first reward or a
    feature's first move may then be of almost any size.
    """
    count, mean, squares = moments[0, column], moments[1, column], moments[2, column]
    deviation = abs(value - mean)
    if deviation * deviation <= squares or count < 1.0:  # the variance would not even double
        return False
    is_known = count >= settled and squares > _UNVARIED * (1.0 + mean * mean)
    usual_size = max(_spread(moments, column), abs(mean), least_size)
    return bool(deviation > usual_size * (_WILD if is_known else _WILD_UNKNOWN))


@inlined
def tamed(moments: Array, column: int, value: float) -> float:
    """`value` as a network sees it. If such values keep coming, the statistics still follow."""
    mean = moments[1, column]
    return float(mean + scaled(moments, column, value - mean) * _spread(moments, column))


@inlined
def _spread(moments: Array, column: int) -> float:
    return math.sqrt(moments[2, column] / moments[0, column] + moments[3, column])
