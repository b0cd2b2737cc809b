"""The figures of an iteration, over all ranks, and a sample of its update for the report."""

import math
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.stepping.numbers import Numbers
from trustclip.policies.base import Policy
from trustclip.ppo.advantages import standardise_advantages
from trustclip.ppo.collector import Collector
from trustclip.ppo.metrics import Metrics, Progress, check_logged_name
from trustclip.ppo.objective import Losses
from trustclip.ppo.ranks import ALONE, Ranks
from trustclip.ppo.rates import Rates
from trustclip.ppo.recent import RECENT_EPISODES
from trustclip.ppo.rollout import Rollout
from trustclip.settings.config import PPOConfig

_MOST_SAMPLED_ROWS = 2048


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


class AbsentKeys:
    """Warns, once, of the `info_keys` that no episode has given."""

    def __init__(self, config: PPOConfig, ranks: Ranks) -> None:
        is_default = config.info_keys == PPOConfig.model_fields["info_keys"].default
        self._keys, self._n_episodes = [] if is_default or ranks.rank else [*config.info_keys], 0

    def follow(self, metrics: Metrics, before: Progress) -> None:
        self._keys = [key for key in self._keys if key not in metrics.info]
        self._n_episodes += metrics.episodes - before.episodes
        if self._n_episodes >= RECENT_EPISODES:
            self.warn()

    def warn(self) -> None:
        if self._keys and self._n_episodes:
            keys, self._keys = ", ".join(map(repr, self._keys)), []
            warnings.warn(
                f"info_keys names {keys}, which none of {self._n_episodes:,} episodes has given: "
                "a key is read from an episode's last info, or as sum:KEY or mean:KEY from all",
                stacklevel=1,
            )


def _squared_deviations(values: Array) -> float:
    return float(np.square(values - values.sum(dtype=float) / max(1, len(values))).sum())


def _quotient(total: float, count: float) -> float:
    return total / count if count else math.nan


def sample_ratios(policy: Policy, rollout: Rollout, rates: Rates) -> dict[str, Any]:
    """Log-ratios after the update, and advantages as the loss saw them, of evenly spread rows."""
    rows, valid = rollout.rows, np.flatnonzero(rollout.valid)
    stride, advantages = math.ceil(len(valid) / _MOST_SAMPLED_ROWS), rows.advantages[valid][None]
    if policy.config.normalize_advantage:
        standardise_advantages(advantages, np.array([[0, len(valid)]]), ALONE)
    chosen = valid[::stride]
    return {
        "log_ratios": _log_probs_now(policy, rollout, chosen) - rows.log_probs[chosen],
        "advantages": advantages[0, ::stride],
        "clip_range": rates.clip_range,
    }


def _log_probs_now(policy: Policy, rollout: Rollout, chosen: Array) -> Array:
    names = "inputs", "actions", "masks", "starts"
    if policy.memory_size:
        decisions = [getattr(rollout, name)[: rollout.depth] for name in names]
        memory = rollout.memories[0]
    else:
        # Rows are independent, so any will do as a step: as many as an update holds at a time.
        width = min(len(chosen), max(policy.config.minibatch_size(rollout.n_envs), 256))
        grid = np.resize(chosen, (math.ceil(len(chosen) / width), width))
        decisions = [getattr(rollout.rows, name)[grid] for name in names]
        memory, chosen = np.zeros((width, 0)), np.arange(len(chosen))
    inputs, actions, masks, starts = decisions
    log_probs: Array = policy.assess(inputs, actions, masks, starts, memory).ravel()[chosen]
    return log_probs
