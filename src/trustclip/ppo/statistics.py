"""The figures of an iteration, over all ranks."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.stepping.numbers import Numbers
from trustclip.ppo.collector import Collector
from trustclip.ppo.metrics import Metrics, Progress, check_logged_name
from trustclip.ppo.objective import Losses
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rates import Rates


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
        "unexplained": _squared_deviations(rollout.advantages[rollout.valid]),
        "spread": _squared_deviations(rollout.returns[rollout.valid]),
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


def _squared_deviations(values: Array) -> float:
    return float(np.square(values - values.sum(dtype=float) / max(1, len(values))).sum())


def _quotient(total: float, count: float) -> float:
    return total / count if count else math.nan
