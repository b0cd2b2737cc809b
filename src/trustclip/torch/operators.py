"""The custom operators on logits, with their autograd formulas.

Forward reads the logits and keeps a small table of per-row values. Backward turns the incoming
gradients into two per-row factors, and one wide kernel writes the only N x K result. It reads
nothing else of the caller's, so per-row inputs may change in between. They are flat here.
"""

from typing import Any

import torch
from torch import Tensor

from trustclip.backends.ops import (
    ALL_MEANS,
    BOTH_SLOPES,
    ENTROPY,
    ENTROPY_SLOPE,
    LOG_PROB,
    TERM,
)
from trustclip.torch import kernels
from trustclip.torch.arguments import Rows, result_type, unpack
from trustclip.torch.kernels import empty_table
from trustclip.torch.registration import Operator


def log_probs_outputs(table: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    dtype = result_type(dtype)
    return table[LOG_PROB].to(dtype, copy=True), table[ENTROPY].to(dtype, copy=True), table


def empty_terms_outputs(actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    table = empty_table(actions)
    return table[TERM].clone(), table, table.new_empty(ALL_MEANS)


def log_probs_factors(
    table: Tensor, has_mask: bool, by_log_probs: Tensor | None, by_entropy: Tensor | None
) -> list[Tensor]:
    """The incoming gradients, with 0 for an unused output and in dropped rows."""
    factors = [
        table.new_zeros(table.shape[1], dtype=torch.float32) if each is None else each
        for each in (by_log_probs, by_entropy)
    ]
    if not has_mask:
        return factors
    return [torch.where(table[ENTROPY_SLOPE] == 0, 0, each) for each in factors]


def term_factors(table: Tensor, by_terms: Tensor | None) -> list[Tensor]:
    """The gradients by log-probability and by entropy. A slope of 0 gives 0, even times NaN."""
    slopes = table[BOTH_SLOPES]
    factors = slopes * (0.0 if by_terms is None else by_terms)
    return list(factors.masked_fill(slopes == 0, 0).unbind())


def _logits_gradient(
    logits: Tensor, table: Tensor, by_log_probs: Tensor, by_entropy: Tensor, options: Tensor
) -> Tensor:
    return kernels.differentiate(logits, table, by_log_probs, by_entropy, unpack(options))


def _log_probs_and_entropy(
    logits: Tensor, actions: Tensor, mask: Tensor | None, options: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table, _ = kernels.tabulate(logits, Rows(actions, mask), unpack(options))
    return log_probs_outputs(table, logits.dtype)


def _save_log_probs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (logits, _, mask, options), (_, _, table) = inputs, output
    ctx.has_mask = mask is not None
    ctx.mark_non_differentiable(table)
    ctx.save_for_backward(logits, table, options)


def _log_probs_backward(ctx: Any, by_log_probs: Tensor, by_entropy: Tensor, _: None) -> Any:
    logits, table, options = ctx.saved_tensors
    factors = log_probs_factors(table, ctx.has_mask, by_log_probs, by_entropy)
    return (logits_gradient(logits, table, *factors, options),)


def _ppo_terms(
    logits: Tensor,
    actions: Tensor,
    mask: Tensor | None,
    old_log_probs: Tensor | None,
    advantages: Tensor,
    weights: Tensor | None,
    ref_log_probs: Tensor | None,
    options: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's weighted term, the table, and the sums for statistics."""
    rows = Rows(actions, mask, old_log_probs, advantages, weights, ref_log_probs)
    table, sums = kernels.tabulate(logits, rows, unpack(options))
    return table[TERM].clone(), table, sums


def _save_terms(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (logits, *_, options), (_, table, sums) = inputs, output
    ctx.mark_non_differentiable(table, sums)
    ctx.save_for_backward(logits, table, options)


def _terms_backward(ctx: Any, by_terms: Tensor, *_: None) -> Any:
    logits, table, options = ctx.saved_tensors
    return (logits_gradient(logits, table, *term_factors(table, by_terms), options),)


logits_gradient = Operator(_logits_gradient, fake=lambda logits, *_: logits.new_empty(logits.shape))
log_probs_and_entropy = Operator(
    _log_probs_and_entropy,
    fake=lambda logits, actions, *_: log_probs_outputs(empty_table(actions), logits.dtype),
    autograd=(_save_log_probs, _log_probs_backward),
)
ppo_terms = Operator(
    _ppo_terms,
    fake=lambda _, actions, *__: empty_terms_outputs(actions),
    autograd=(_save_terms, _terms_backward),
)
