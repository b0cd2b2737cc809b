"""What one iteration reports, and how that is measured over all ranks."""

import math
import time
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.stepping.numbers import Numbers
from trustclip.errors import UsageError
from trustclip.ppo.collector import Collector
from trustclip.ppo.learner import Losses, Rates
from trustclip.ppo.ranks import Ranks

INFO, EVAL_INFO = "info/", "eval_info/"
_LONGEST_NAME = 200
_OF_EACH_GROUP = ("mean_return", *Losses._fields, "explained_variance", "learning_rate")


class Progress(NamedTuple):
    """How far training has come."""

    iteration: int = 0
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0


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
    env_seconds: float = math.nan
    """Spent in this iteration's steps of the envs. With compiled envs, acting counts too."""
    update_seconds: float = math.nan
    """Spent on this iteration's advantages and update."""
    eval_return: float = math.nan
    """In a run, the mean return of the evaluation that followed this iteration."""
    logged: Mapping[str, float] = MappingProxyType({})
    """Other numbers of this iteration, such as a callback's, by the names of their columns."""


COLUMNS = (*Metrics._fields, "eval_return")
"""Those that every log has."""
TIMES = ("env_seconds", "update_seconds")


def columns_of(metrics: Metrics) -> dict[str, float]:
    """The iteration's row of the log, without its evaluation."""
    info = {INFO + key: value for key, value in metrics.info.items()}
    times = {name: getattr(metrics, name) for name in TIMES}
    return metrics._asdict() | times | info | dict(metrics.logged)


def check_logged_name(name: object) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise UsageError(
            f"a logged number's name must be 1 to {_LONGEST_NAME} printable characters, "
            f"not {name!r:.80}"
        )
    if name in COLUMNS or name in TIMES or name.startswith((INFO, EVAL_INFO)):
        raise UsageError(f"{name!r} is a name that the log uses itself: choose another")


def measure(
    collector: Collector, losses: Array, rates: Rates, before: Progress, start: float, ranks: Ranks
) -> Metrics:
    """The iteration began at the time `start`. Every rank must call this."""
    rollout = collector.rollout
    recent, info = collector.recent.results.means(), collector.recent.info_means()
    local_sums: dict[Any, Any] = {
        "steps": np.count_nonzero(rollout.valid),
        "episodes": len(collector.episodes),
        "n_recent": len(recent),
        **dict(zip(["returns", "lengths"], recent.sum(axis=0), strict=True)),
        "unexplained": rollout.unexplained,
        "spread": squared_deviations(rollout.returns[rollout.valid]),
        "minibatches": len(losses),
        **dict(zip(Losses._fields, losses.sum(axis=0), strict=True)),
        **{("sum", key): values.sum() for key, values in info.items()},
        **{("count", key): len(values) for key, values in info.items()},
    }
    ranks.add_up(sums := np.array([*local_sums.values()], float))
    total, seconds = dict(zip(local_sums, sums.tolist(), strict=True)), time.perf_counter() - start
    metrics = Metrics(
        iteration=before.iteration + 1,
        steps=before.steps + int(total["steps"]),
        episodes=before.episodes + int(total["episodes"]),
        seconds=before.seconds + seconds,
        steps_per_second=total["steps"] / seconds,
        mean_return=_quotient(total["returns"], total["n_recent"]),
        mean_length=_quotient(total["lengths"], total["n_recent"]),
        explained_variance=1 - _quotient(total["unexplained"], total["spread"]),
        minibatches=len(losses),
        **{name: _quotient(total[name], total["minibatches"]) for name in Losses._fields},
        **rates._asdict(),
    )
    metrics.info = {
        key: total["sum", key] / total["count", key] for key in info if total["count", key]
    }
    return metrics


def combined(groups: Mapping[str, Metrics], before: Progress) -> Metrics:
    """The first group's figures, with the counts of all, and with columns for each."""
    first, *others = every = [*groups.values()]
    if not others:
        return first
    steps, episodes = (
        sum(getattr(each, name) - getattr(before, name) for each in every)
        for name in ("steps", "episodes")
    )
    metrics = first._replace(
        steps=before.steps + steps,
        episodes=before.episodes + episodes,
        seconds=every[-1].seconds,
        steps_per_second=steps / (every[-1].seconds - before.seconds),
    )
    metrics.info = {key: x for each in (*every, first) for key, x in each.info.items()}
    metrics.logged = {
        group_column(group, name): getattr(each, name)
        for group, each in groups.items()
        for name in _OF_EACH_GROUP
    }
    return metrics


def group_column(group: str, name: str) -> str:
    return f"{group}/{name}"


def take_numbers(parts: Sequence[Numbers], ranks: Ranks) -> dict[str, float]:
    """Empty the parts, and give their results over all ranks. Every rank must call this."""
    if not ranks.mean(float(any(parts))):
        return {}
    results = Numbers.pooled(ranks.gather(Numbers.pooled(parts))).results()
    for part in parts:
        part.clear()
    for name in results:
        check_logged_name(name)
    return results


def mean_kl(losses: Array, ranks: Ranks) -> float:
    """Over an update's minibatches and all ranks. Every rank must call this."""
    return ranks.mean(Losses(*losses.sum(axis=0)).approx_kl / max(1, len(losses)))


def squared_deviations(values: Array) -> float:
    return float(np.square(values - values.sum(dtype=float) / max(1, len(values))).sum())


def _quotient(total: float, count: float) -> float:
    return total / count if count else math.nan
