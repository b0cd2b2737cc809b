"""Plain sentences about training figures that look unhealthy. The thresholds are rules of thumb."""

import math

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.actions import ActionPart
from trustclip.ppo.metrics import EVAL_INFO
from trustclip.report.runs import LoggedRun

_LOW_KL, _HIGH_KL, _HIGH_KL_WITH_SDE = 0.002, 0.05, 0.5
_HIGH_CLIP_FRACTION, _LOW_EXPLAINED_VARIANCE = 0.5, 0.1
_COLLAPSED_SHARE, _FEW_UPDATES, _KEPT_SHARE = 0.02, 10, 0.9
_FEW_ROWS = 64  # in a shorter rollout, returns hardly vary and explained variance is noise


def findings(run: LoggedRun, parts: list[ActionPart]) -> dict[str, str]:
    """Metric -> a sentence, for the metrics that look wrong."""
    found = {
        "approx_kl": _large_steps(run),
        "clip_fraction": _mostly_clipped(run),
        "entropy": _early_certainty(run, parts),
        "explained_variance": _useless_critic(run),
    }
    return {metric: sentence for metric, sentence in found.items() if sentence}


def _fifths(values: Array) -> Array:
    """The median of each fifth of the run."""
    known = values[np.isfinite(values)]
    return np.array([np.median(each) for each in np.array_split(known, 5) if len(each)] or [np.nan])


def _mostly_or_lately(values: Array) -> float:
    """A schedule quietens the end of a run, however wild the rest was."""
    return float(max(np.median(fifths := _fifths(values)), fifths[-1]))


def _high_kl(run: LoggedRun) -> float:
    """gSDE's deviations move with the hidden layer, so its healthy runs have a larger KL."""
    return _HIGH_KL_WITH_SDE if run.config.use_sde else _HIGH_KL


def _large_steps(run: LoggedRun) -> str | None:
    if (kl := _mostly_or_lately(run.metrics["approx_kl"])) > _high_kl(run):
        return (
            f"The policy moves far in each update (KL {kl:.2g}): "
            "lower learning_rate or set target_kl."
        )
    return None


def _mostly_clipped(run: LoggedRun) -> str | None:
    """Some tuned settings clip most rows, and so take steps of just the usual size."""
    clipped, kl = (_mostly_or_lately(run.metrics[name]) for name in ("clip_fraction", "approx_kl"))
    if clipped > _HIGH_CLIP_FRACTION and not _LOW_KL <= kl <= _high_kl(run):
        cure = "widen clip_range" if kl < _LOW_KL else "lower learning_rate or n_epochs"
        return f"Most rows are clipped ({clipped:.0%}), so they teach little: {cure}."
    return None


def _early_certainty(run: LoggedRun, parts: list[ActionPart]) -> str | None:
    """A policy that has learned its task is right to grow certain, so that alone is no fault."""
    entropy = run.metrics["entropy"]
    first, last = entropy[0], _fifths(entropy)[-1]
    # A Gaussian's entropy has no floor: there, it is the deviation that shrinks to that share.
    n_reals = sum(size for kind, size in parts if kind == "reals")
    floor = first + n_reals * math.log(_COLLAPSED_SHARE) if n_reals else _COLLAPSED_SHARE * first
    is_sudden = (entropy[:_FEW_UPDATES] < floor).any()
    is_game = np.isfinite(run.column(EVAL_INFO + "win_rate")).any()  # self-play's return is 0
    returns = run.metrics["eval_return" if is_game else "mean_return"]
    if last < floor and (is_sudden or not _keeps_its_gains(returns)):
        how = "within a few updates" if is_sudden else "and the return has no gain to show for it"
        return (
            f"Entropy has collapsed, from {first:.2g} to {last:.2g}, {how}. The policy no longer "
            "explores: lower learning_rate or raise ent_coef."
        )
    return None


def _keeps_its_gains(returns: Array) -> bool:
    """Whether the return has risen, and ends near its best."""
    known, fifths = returns[np.isfinite(returns)], _fifths(returns)
    return len(known) > 0 and bool(fifths[-1] - known[0] > _KEPT_SHARE * (fifths.max() - known[0]))


def _useless_critic(run: LoggedRun) -> str | None:
    """Any critic starts badly, and on a solved task there may be nothing left to explain."""
    steps, best = run.metrics["steps"], _fifths(run.metrics["explained_variance"]).max()
    had_time = len(steps) >= _FEW_UPDATES and steps[-1] >= run.config.n_timesteps / 2
    if (
        had_time
        and run.config.n_envs * run.config.n_steps >= _FEW_ROWS
        and best < _LOW_EXPLAINED_VARIANCE
    ):
        return (
            f"The critic has never explained much of the returns ({best:.2f} at best): "
            "try normalize, or a lower gamma."
        )
    return None
