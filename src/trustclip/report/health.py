"""Plain sentences about training figures that look unhealthy. The thresholds are rules of thumb."""

import math

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.actions import ActionPart
from trustclip.report.runs import LoggedRun

_HIGH_KL, _HIGH_CLIP_FRACTION, _LOW_EXPLAINED_VARIANCE = 0.05, 0.5, 0.1
_COLLAPSED_SHARE = 0.02


def _lately(values: Array) -> float:
    """The median over the last fifth of the run."""
    known = values[np.isfinite(values)]
    return float(np.median(known[-max(1, len(known) // 5) :])) if len(known) else math.nan


def findings(run: LoggedRun, parts: list[ActionPart]) -> dict[str, str]:
    """Metric -> a sentence, for the metrics that look wrong."""
    names = ("approx_kl", "clip_fraction", "entropy", "explained_variance")
    kl, clipped, entropy, explained = (_lately(run.metrics[name]) for name in names)
    first_entropy, found = run.metrics["entropy"][0], {}
    if kl > _HIGH_KL:
        found["approx_kl"] = (
            f"The policy moves far in each update (KL {kl:.2g}): "
            "lower learning_rate or set target_kl."
        )
    if clipped > _HIGH_CLIP_FRACTION:
        found["clip_fraction"] = (
            f"Most rows are clipped ({clipped:.0%}), so they teach little: "
            "lower learning_rate or n_epochs."
        )
    # A Gaussian's entropy has no floor: there, it is the deviation that shrinks to that share.
    n_reals = sum(size for kind, size in parts if kind == "reals")
    collapsed = (
        first_entropy + n_reals * math.log(_COLLAPSED_SHARE)
        if n_reals
        else _COLLAPSED_SHARE * first_entropy
    )
    if entropy < collapsed:
        found["entropy"] = (
            f"Entropy has collapsed, from {first_entropy:.2g} to {entropy:.2g}, and the policy "
            "no longer explores: unless the task is solved, raise ent_coef."
        )
    if explained < _LOW_EXPLAINED_VARIANCE:
        found["explained_variance"] = (
            f"The critic explains almost nothing of the returns ({explained:.2g}): unless "
            "they hardly vary any more, try normalize."
        )
    return found
