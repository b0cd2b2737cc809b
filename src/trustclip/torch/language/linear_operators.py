"""The custom operators on hidden states and an output layer, with their autograd formulas.

A row's gradient is known as soon as its log-probability is, up to the factor that backward brings.
For a sum that factor is one number, so `linear_ppo_sum` makes all three products in forward.
Per-row results get a factor for each row, so their backward projects the rows again: four products.

Each starts with the fields of a `Layer`, whose `hidden` is (N, H).
"""

from typing import Any

import torch
from torch import Tensor

from trustclip.backends.cpu.operands import row_mask
from trustclip.backends.ops import ACTION, ALL_MEANS, BOTH_SLOPES, LOSS, TERM
from trustclip.torch.arguments import Rows, unpack
from trustclip.torch.kernels import empty_table
from trustclip.torch.language.output_layer import Gradients, Layer, OutputLayer, new_gradients
from trustclip.torch.one_pass import scaled
from trustclip.torch.operators import (
    empty_terms_outputs,
    log_probs_factors,
    log_probs_outputs,
    term_factors,
)
from trustclip.torch.registration import Operator, refuse_second_derivative


def _score(
    layer: Layer, options: Tensor, rows: Rows, gradients: Gradients | None = None
) -> tuple[Tensor, Tensor]:
    """The table and sums of the rows kept. The gradients of the terms' sum go into `gradients`."""
    output, table = OutputLayer(layer, unpack(options)), empty_table(rows.actions).zero_()
    sums = table.new_zeros(ALL_MEANS)
    if rows.mask is None:
        kept = torch.arange(len(rows.actions), device=table.device)
    else:
        # The only wait for the device: the products' shapes depend on how many rows are kept.
        n_kept = int(row_mask(rows.mask.cpu()).sum())
        # Found on the device. A copy from the host would wait again, or on MPS read freed memory.
        kept = (rows.mask == 0).int().argsort(stable=True)[:n_kept]
    for chunk in output.chunks(kept):
        own, own_sums = output.tabulate(chunk, rows._replace(mask=None))
        table[:, chunk.numbers] = own
        sums += own_sums
        if gradients is not None:
            output.add_gradients(gradients, chunk, own, *own[BOTH_SLOPES])
    if gradients is not None:
        output.finish(gradients)
    return table, sums


def _linear_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, precision: torch.dtype,
    chunk_rows: int | None, group_name: str | None, options: Tensor,
    actions: Tensor, by_log_probs: Tensor, by_entropy: Tensor,
    wants_hidden: bool, wants_weight: bool, wants_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    layer = Layer(hidden, weight, bias, precision, chunk_rows, group_name)
    gradients = new_gradients(layer, (wants_hidden, wants_weight, wants_bias))
    output = OutputLayer(layer, unpack(options))
    for chunk in output.chunks(((by_log_probs != 0) | (by_entropy != 0)).nonzero()[:, 0]):
        # Among other rows a product may round differently, so forward's table would not fit.
        table, _ = output.tabulate(chunk, Rows(actions))
        factors = by_log_probs[chunk.numbers], by_entropy[chunk.numbers]
        output.add_gradients(gradients, chunk, table, *factors)
    output.finish(gradients)
    return gradients.hidden, gradients.weight, gradients.bias


def _save_layer(ctx: Any, inputs: tuple[Any, ...], table: Tensor, *constants: Tensor) -> None:
    hidden, weight, bias, precision, chunk_rows, group_name, options, _, mask, *_ = inputs
    ctx.settings, ctx.has_mask = (precision, chunk_rows, group_name), mask is not None
    ctx.mark_non_differentiable(table, *constants)
    ctx.save_for_backward(hidden, weight, bias, options, table)


def _project_again(ctx: Any, saved: tuple[Tensor, ...], factors: list[Tensor]) -> Any:
    hidden, weight, bias, options, table = saved
    wanted = ctx.needs_input_grad[:3]
    gradients = linear_gradients(
        hidden, weight, bias, *ctx.settings, options, table[ACTION].long(), *factors, *wanted
    )
    return tuple(each if wants else None for each, wants in zip(gradients, wanted, strict=True))


def _linear_log_probs_and_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, precision: torch.dtype,
    chunk_rows: int | None, group_name: str | None, options: Tensor,
    actions: Tensor, mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    layer = Layer(hidden, weight, bias, precision, chunk_rows, group_name)
    table, _ = _score(layer, options, Rows(actions, mask))
    return log_probs_outputs(table, precision)


def _save_log_probs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, table = output
    _save_layer(ctx, inputs, table)


def _log_probs_backward(ctx: Any, by_log_probs: Tensor, by_entropy: Tensor, _: None) -> Any:
    *_, table = saved = ctx.saved_tensors
    factors = log_probs_factors(table, ctx.has_mask, by_log_probs, by_entropy)
    return _project_again(ctx, saved, factors)


def _linear_ppo_terms(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, precision: torch.dtype,
    chunk_rows: int | None, group_name: str | None, options: Tensor,
    actions: Tensor, mask: Tensor | None, old_log_probs: Tensor | None, advantages: Tensor,
    weights: Tensor | None, ref_log_probs: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    layer = Layer(hidden, weight, bias, precision, chunk_rows, group_name)
    rows = Rows(actions, mask, old_log_probs, advantages, weights, ref_log_probs)
    table, sums = _score(layer, options, rows)
    return table[TERM].clone(), table, sums


def _save_terms(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, table, sums = output
    _save_layer(ctx, inputs, table, sums)


def _terms_backward(ctx: Any, by_terms: Tensor, *_: None) -> Any:
    *_, table = saved = ctx.saved_tensors
    return _project_again(ctx, saved, term_factors(table, by_terms))


def _linear_ppo_sum(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, precision: torch.dtype,
    chunk_rows: int | None, group_name: str | None, options: Tensor,
    actions: Tensor, mask: Tensor | None, old_log_probs: Tensor | None, advantages: Tensor,
    weights: Tensor | None, ref_log_probs: Tensor | None,
    wants_hidden: bool, wants_weight: bool, wants_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The sum of the terms, the table, the sums for statistics, and the first's gradients."""
    layer = Layer(hidden, weight, bias, precision, chunk_rows, group_name)
    rows = Rows(actions, mask, old_log_probs, advantages, weights, ref_log_probs)
    gradients = new_gradients(layer, (wants_hidden, wants_weight, wants_bias))
    table, sums = _score(layer, options, rows, gradients)
    return sums[LOSS].clone(), table, sums, *gradients


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """The gradients stay differentiable, so that an attempt at it arrives in backward."""
    _, table, sums, *gradients = output
    ctx.dtypes = [None if each is None else each.dtype for each in inputs[:3]]
    ctx.mark_non_differentiable(table, sums)
    ctx.save_for_backward(*gradients)


def _sum_backward(ctx: Any, by_total: Tensor, *by_others: Tensor | None) -> Any:
    _, _, *by_gradients = by_others
    if any(each is not None for each in by_gradients):
        refuse_second_derivative()
    parts = zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad[:3], strict=True)
    return tuple(scaled(each, by_total, dtype) if wants else None for each, dtype, wants in parts)


def _fake_gradients(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(new_gradients(Layer._make(inputs[: len(Layer._fields)]), inputs[-3:]))


def _fake_log_probs(
    hidden: Tensor, _: Any, __: Any, precision: torch.dtype, *rest: Any
) -> tuple[Tensor, ...]:
    return log_probs_outputs(empty_table(hidden), precision)


def _fake_sum(hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, table, sums = empty_terms_outputs(hidden)
    return sums[LOSS].clone(), table, sums, *_fake_gradients(hidden, *rest)


linear_gradients = Operator(_linear_gradients, fake=_fake_gradients)
linear_log_probs_and_entropy = Operator(
    _linear_log_probs_and_entropy,
    fake=_fake_log_probs,
    autograd=(_save_log_probs, _log_probs_backward),
)
linear_ppo_terms = Operator(
    _linear_ppo_terms,
    fake=lambda hidden, *_: empty_terms_outputs(hidden),
    autograd=(_save_terms, _terms_backward),
)
linear_ppo_sum = Operator(_linear_ppo_sum, fake=_fake_sum, autograd=(_save_sum, _sum_backward))
