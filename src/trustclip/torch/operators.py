"""The custom operators under `trustclip.torch`, with their autograd formulas.

Forward reads the logits and keeps a small table of per-row values. Backward turns the incoming
gradients into two per-row weights, and one wide kernel writes the only N x K result.
Per-row tensors are flat here, and per-row results are float64.
"""

import math
from typing import Any

import torch
from torch import Tensor

from trustclip.backends import RowOp, RowOptions, backend_for
from trustclip.backends.diagnosis import raise_for_bad_rows
from trustclip.backends.ops import ENTROPY, LOG_PROB, SLOPE, TABLE_FIELDS, TERM
from trustclip.torch.registration import Operator


def _as_rows(logits: Tensor) -> Tensor:
    """(N, K) or (B, T, K). It is a view unless the rows need three or more strides."""
    if logits.ndim in (2, 3):
        return logits
    width, sizes = logits.shape[-1], logits.shape[:-1]
    for split in range(len(sizes)):
        try:
            return logits.view(math.prod(sizes[:split]), math.prod(sizes[split:]), width)
        except RuntimeError:
            continue
    return logits.reshape(math.prod(sizes), width)


def _read_options(packed: Tensor) -> RowOptions:
    epsilon, epsilon_high, dual_clip, entropy_coef, temperature = packed.tolist()
    for name, value, low, high in (
        ("clip_epsilon", epsilon, 0, 1),
        ("clip_epsilon_high", epsilon_high, 0, math.inf),
        ("entropy_coef", entropy_coef, -math.inf, math.inf),
        ("temperature", temperature, 0, math.inf),
    ):
        if not low < value < high:
            raise ValueError(f"{name} must be between {low} and {high}, not {value}")
    if not dual_clip > 1:
        raise ValueError(f"dual_clip must be above 1, not {dual_clip}")
    return RowOptions(1 - epsilon, 1 + epsilon_high, dual_clip, entropy_coef, temperature)


def _table(op: RowOp, operands: tuple[Tensor, ...], options: Tensor, kept: Tensor | None) -> Tensor:
    backend = backend_for(operands[0])
    operands = (_as_rows(operands[0]), *operands[1:])
    result = backend.rl_rows(op, *operands, options=_read_options(options))
    table: Tensor = result.table
    # Elsewhere a check would wait for the device, so a bad row stays NaN.
    if backend.name == "cpu" and not math.isfinite(result.means[0]):
        bad = table[TERM].isnan()
        if (bad if kept is None else bad & kept).any():
            raise_for_bad_rows(op, operands, kept)
    return table


def _empty_rows(actions: Tensor, *leading: int) -> Tensor:
    return actions.new_empty((*leading, actions.shape[0]), dtype=torch.float64)


def _weigh(rows: Tensor, mask: Tensor | None, weights: Tensor | None) -> Tensor:
    rows = rows if weights is None else rows * weights
    return rows if mask is None else torch.where(mask.bool(), rows, 0.0)


def _refuse(bad: Tensor, name: str, problem: str) -> None:
    if bad.any():
        raise ValueError(f"{name}, row {int(bad.nonzero()[0])}: {problem}")


def _or_zeros(gradient: Tensor | None, actions: Tensor) -> Tensor:
    return _empty_rows(actions).zero_() if gradient is None else gradient


def _logits_gradient(
    logits: Tensor,
    actions: Tensor,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    table: Tensor,
    options: Tensor,
) -> Tensor:
    """A row whose two weights are 0 gets zeros, whatever it holds."""
    operands = (_as_rows(logits), actions, grad_log_probs, grad_entropy)
    run = backend_for(logits).rl_rows
    gradient: Tensor = run(
        RowOp.LogProbsGrad, *operands, options=_read_options(options), table=table
    ).gradient
    return gradient if gradient.ndim == logits.ndim else gradient.view(logits.shape)


def _log_probs_and_entropy(
    logits: Tensor, actions: Tensor, options: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table = _table(RowOp.LogProbs, (logits, actions), options, None)
    return table[LOG_PROB].clone(), table[ENTROPY].clone(), table


def _ppo_terms(
    logits: Tensor,
    actions: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor | None,
    weights: Tensor | None,
    options: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row's weighted term, with exactly 0 in dropped rows."""
    kept = None if mask is None else mask.bool()
    table = _table(RowOp.PpoTerms, (logits, actions, old_log_probs, advantages), options, kept)
    if logits.is_cpu and mask is not None and mask.dtype != torch.bool:
        _refuse((mask != 0) & (mask != 1), "mask", "must be 0 or 1; use weights to scale rows")
    if logits.is_cpu and weights is not None:
        _refuse(_weigh(torch.zeros_like(weights), mask, weights).isnan(), "weights", "not finite")
    return _weigh(table[TERM].clone(), mask, weights), table


def _save(ctx: Any, inputs: tuple[Tensor | None, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[-1], *inputs)


def _log_probs_backward(ctx: Any, by_log_probs: Tensor, by_entropy: Tensor, _: Tensor) -> Any:
    table, logits, actions, options = ctx.saved_tensors
    by_log_probs, by_entropy = (_or_zeros(each, actions) for each in (by_log_probs, by_entropy))
    return logits_gradient(logits, actions, by_log_probs, by_entropy, table, options), None, None


def _ppo_backward(ctx: Any, by_terms: Tensor, _: Tensor) -> Any:
    table, logits, actions, _old, _advantages, mask, weights, options = ctx.saved_tensors
    by_terms = _or_zeros(by_terms, actions)
    by_log_probs = _weigh(by_terms * table[SLOPE], mask, weights)
    by_entropy = _weigh(by_terms * -options[3], mask, weights)
    return logits_gradient(logits, actions, by_log_probs, by_entropy, table, options), *[None] * 6


logits_gradient = Operator(_logits_gradient, fake=lambda logits, *_: logits.new_empty(logits.shape))
log_probs_and_entropy = Operator(
    _log_probs_and_entropy,
    fake=lambda _, actions, *__: (
        _empty_rows(actions),
        _empty_rows(actions),
        _empty_rows(actions, TABLE_FIELDS),
    ),
    autograd=(_save, _log_probs_backward),
)
ppo_terms = Operator(
    _ppo_terms,
    fake=lambda _, actions, *__: (_empty_rows(actions), _empty_rows(actions, TABLE_FIELDS)),
    autograd=(_save, _ppo_backward),
)
