"""Warnings about envs that keep to the interface, but would train badly."""

import warnings
from collections.abc import Iterable

_SELF_NORMALISING = {"NormalizeObservation", "NormalizeReward", "VecNormalize"}


def warn_if_self_normalising(layer_names: Iterable[str]) -> None:
    for name in _SELF_NORMALISING.intersection(layer_names):
        warnings.warn(
            f"{name} changes the returns shown or keeps statistics that are not saved and "
            "start afresh in evaluation: use the normalize setting instead",
            stacklevel=1,
        )
