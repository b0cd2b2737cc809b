"""What one iteration reports."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from trustclip.errors import UsageError

INFO, EVAL_INFO = "info/", "eval_info/"
_LONGEST_NAME = 200


class Progress(NamedTuple):
    """How far training has come."""

    iteration: int = 0
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0

    @classmethod
    def after(cls, metrics: "Metrics") -> "Progress":
        return cls(metrics.iteration, metrics.steps, metrics.episodes, metrics.seconds)


class _Figures(NamedTuple):
    """The numbers that make up the tuple of `Metrics`."""

    iteration: int
    steps: int
    episodes: int
    seconds: float
    steps_per_second: float
    mean_return: float
    """Over each env's latest training episodes, about 100 in all, before any normalisation."""
    mean_length: float
    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float
    explained_variance: float
    minibatches: int
    """Fewer than usual when the KL stop ended the update."""
    learning_rate: float
    clip_range: float
    ent_coef: float


class Metrics(_Figures):
    """The figures of one iteration, such as `steps`, `mean_return` and `approx_kl`.

    Losses and their statistics are means over the update's minibatches. NaN means not known.
    It is a tuple of numbers, which a logger can loop over. The names below are not part of it.
    """

    info: Mapping[str, float] = MappingProxyType({})
    """The mean of each of `info_keys`, over each env's latest episodes that gave it."""
    eval_return: float = math.nan
    """In a run, the mean return of the evaluation that followed this iteration."""
    logged: Mapping[str, float] = MappingProxyType({})
    """Other numbers of this iteration, such as a callback's, by the names of their columns."""


COLUMNS = (*Metrics._fields, "eval_return")
"""Those that every log has."""


def columns_of(metrics: Metrics) -> dict[str, float]:
    """The iteration's row of the log, without its evaluation."""
    info = {INFO + key: value for key, value in metrics.info.items()}
    return metrics._asdict() | info | dict(metrics.logged)


def check_logged_name(name: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise UsageError(
            f"a logged number's name must be 1 to {_LONGEST_NAME} printable characters, "
            f"not {name!r:.80}"
        )
    if name in COLUMNS or name.startswith((INFO, EVAL_INFO)):
        raise UsageError(f"{name!r} is a name that the log uses itself: choose another")
