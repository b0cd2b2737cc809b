"""A vertical scale on which the ends of the curves can be told apart, however far they climbed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array

_FINEST = 0.05
"""The scale is even within this share of the best end's size, or more."""
_VISIBLE = 1 / 30
"""A gap of this share of the axis shows well enough on a linear scale."""
_N_TICKS, _MARGIN = 9, 0.04


def stretch_the_ends(axes: Any, ends: Sequence[float]) -> None:
    """If need be, make the axis linear near the best end, and logarithmic away from it."""
    if not ends:
        return
    best, *others = sorted(ends, reverse=True)
    unit = max(_FINEST * abs(best), best - others[0] if others else 0)
    low, high = axes.dataLim.intervaly
    if not 0 < unit < _VISIBLE * (high - low):
        return

    def position(value: Any) -> Array:
        return np.asarray(np.arcsinh((np.asarray(value) - best) / unit))

    def value(position: Any) -> Array:
        return np.asarray(best + unit * np.sinh(position))

    bottom, top = position([low, high])
    margin, gap = _MARGIN * (top - bottom), (top - bottom) / (_N_TICKS - 1)
    ticks = []
    for at in np.linspace(bottom, top, _N_TICKS):
        leeway = float(value(at + gap / 4) - value(at - gap / 4))
        ticks.append(round(float(value(at)), -math.floor(math.log10(leeway))))
    axes.set_yscale("function", functions=(position, value))
    axes.set_yticks(ticks)
    axes.set_ylim(value([bottom - margin, top + margin]))
    axes.set_ylabel(f"{axes.get_ylabel()} (stretched near the best)")
