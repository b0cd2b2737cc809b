"""The public functions: shapes, options and the reduction around the operators."""

import math
from typing import Literal

import torch
from torch import Tensor

from trustclip.torch import operators


def log_probs_and_entropy(
    logits: Tensor, actions: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """log p[action] and the entropy of p = softmax(logits / temperature). Both differentiable.

    Logits are (..., K); `actions` and both results have the leading shape.
    """
    kind = _result_type(logits)
    options = _pack(0.2, 0.2, math.inf, 0.0, temperature)
    log_probs, entropy, _ = operators.log_probs_and_entropy(
        logits, _flat("actions", actions, logits), options
    )
    return log_probs.to(kind).view(logits.shape[:-1]), entropy.to(kind).view(logits.shape[:-1])


def ppo_clipped_loss(
    logits: Tensor,
    actions: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    clip_epsilon: float = 0.2,
    *,
    clip_epsilon_high: float | None = None,
    dual_clip: float | None = None,
    entropy_coef: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    denominator: float | Tensor | None = None,
) -> Tensor:
    """PPO's clipped surrogate loss, differentiable by the (..., K) logits and nothing else.

    Args:
        clip_epsilon_high: makes the upper bound 1 + this, instead of 1 + clip_epsilon.
        dual_clip: where the advantage is negative, holds the ratio at this value (above 1).
        entropy_coef: subtracts this much entropy from each row's term.
        temperature: divides the logits.
        mask: 0 or False drops a row, whatever it holds.
        weights: multiplies each row's term.
        denominator: what "mean" divides by, instead of the number of rows kept.
    """
    kind = _result_type(logits)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if denominator is not None and reduction != "mean":
        raise ValueError(f"denominator applies to reduction='mean', not {reduction!r}")
    if isinstance(denominator, int | float) and not denominator > 0:
        raise ValueError(f"denominator must be positive, not {denominator}")
    high = clip_epsilon if clip_epsilon_high is None else clip_epsilon_high
    dual = math.inf if dual_clip is None else dual_clip
    terms: Tensor = operators.ppo_terms(
        logits,
        _flat("actions", actions, logits),
        _flat("old_log_probs", old_log_probs, logits),
        _flat("advantages", advantages, logits),
        None if mask is None else _flat("mask", mask, logits),
        None if weights is None else _flat("weights", weights, logits),
        _pack(clip_epsilon, high, dual, entropy_coef, temperature),
    )[0]
    if reduction == "none":
        return terms.to(kind).view(logits.shape[:-1])
    if reduction == "sum":
        return terms.sum().to(kind)
    if denominator is None:
        if mask is None:
            return terms.mean().to(kind)
        denominator = mask.count_nonzero()
    if mask is not None and isinstance(denominator, Tensor):
        denominator = torch.where(mask.count_nonzero() > 0, denominator, 1)
    return (terms.sum() / denominator).to(kind)


def _pack(*options: float) -> Tensor:
    """Options travel in a host tensor: torch.compile would compile again for each new float."""
    if not torch.compiler.is_compiling():
        return torch.tensor(options, dtype=torch.float64, device="cpu")
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * option for option in options])


def _result_type(logits: Tensor) -> torch.dtype:
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.ndim == 0:
        raise ValueError("logits must be a floating-point tensor of shape (..., K)")
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def _flat(name: str, rows: Tensor, logits: Tensor) -> Tensor:
    leading = logits.shape[:-1]
    if not isinstance(rows, Tensor):
        raise ValueError(f"{name} must be a torch tensor, not {type(rows).__name__}")
    if rows.shape != leading and rows.shape != (*leading, 1):
        raise ValueError(
            f"{name} must have the logits' leading shape {tuple(leading)}, not {tuple(rows.shape)}"
        )
    if rows.device != logits.device:
        raise ValueError(f"mixed devices: {name} is on {rows.device}, logits on {logits.device}")
    rows = rows.detach() if rows.requires_grad else rows
    return rows if rows.ndim == 1 else rows.reshape(-1)
