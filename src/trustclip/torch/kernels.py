"""Calls the backend's row kernels for every function of this package."""

import math

import torch
from torch import Tensor

from trustclip.backends import RowExtras, RowOp, RowResult, backend_for
from trustclip.backends.diagnosis import raise_for_bad_rows
from trustclip.backends.on_device import widest_float
from trustclip.backends.ops import ACTION, ALL_MEANS, LOSS, TABLE_FIELDS
from trustclip.torch.arguments import Options, Rows


def backend_name(tensor: Tensor) -> str:
    return backend_for(tensor).name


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


def extras_for(rows: Rows, options: Options, divisor: float = 1.0) -> RowExtras:
    if options.kl_coef and rows.advantages is not None and rows.ref_log_probs is None:
        raise ValueError("kl_coef needs ref_log_probs")
    return RowExtras(
        rows.mask, rows.weights, rows.ref_log_probs, options.kl_coef, rows.old_log_probs is None,
        divisor, int(options.surrogate), options.sapo_positive, options.sapo_negative,
        int(options.kl_estimator), _kernel_cap(options),
    )  # fmt: skip


def _kernel_cap(options: Options) -> float:
    return options.softcap if options.softcap < math.inf else 0.0


def loss_operands(rows: Rows) -> list[Tensor]:
    """The operands after the actions."""
    if rows.advantages is None:
        return []
    old = rows.old_log_probs
    return [torch.zeros_like(rows.advantages) if old is None else old, rows.advantages]


def score(
    op: RowOp,
    logits: Tensor,
    rows: Rows,
    options: Options,
    divisor: float = 1.0,
    row_numbers: Tensor | None = None,
    may_raise: bool = True,
) -> RowResult:
    """Run `LogProbs`, `PpoTerms` or `PpoGrad`. Its `means` are sums over `divisor`.

    On the CPU a bad row raises, under its entry of `row_numbers` if they are given.
    """
    operands = [_as_rows(logits), rows.actions, *loss_operands(rows)]
    backend, extras = backend_for(logits), extras_for(rows, options, divisor)
    result = backend.rl_rows(op, *operands, options=options.for_kernels(), extras=extras)
    # Elsewhere a check would wait for the device, so a bad row stays NaN.
    if may_raise and backend.name == "cpu" and not math.isfinite(result.means[LOSS]):
        named_as = RowOp.PpoTerms if op is RowOp.PpoGrad else op  # `logits`, not `new_logits`
        raise_for_bad_rows(named_as, operands, extras, row_numbers)
    return result


def tabulate(
    logits: Tensor, rows: Rows, options: Options, row_numbers: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The table of per-row values, and the sums over the rows kept."""
    if not len(rows.actions):
        table = empty_table(rows.actions)
        return table, table.new_zeros(ALL_MEANS)
    op = RowOp.LogProbs if rows.advantages is None else RowOp.PpoTerms
    _, table, sums = score(op, logits, rows, options, row_numbers=row_numbers)
    return table, torch.as_tensor(sums, device=table.device)


def empty_table(actions: Tensor) -> Tensor:
    return actions.new_empty((TABLE_FIELDS, actions.shape[0]), dtype=widest_float(actions))


def differentiate(
    logits: Tensor,
    table: Tensor,
    by_log_probs: Tensor,
    by_entropy: Tensor,
    options: Options,
    overwrite: bool = False,
    first_column: Tensor | None = None,
) -> Tensor:
    """The gradient by the logits that gave `table`. A row whose two factors are 0 gets zeros.

    With `first_column`, these logits are the slice of those that starts there.
    """
    if not table.shape[1]:
        return logits.new_empty(logits.shape)
    rows, actions = _as_rows(logits), table[ACTION].long()
    gradient: Tensor = backend_for(logits).rl_rows(
        RowOp.LogProbsGrad, rows, actions if first_column is None else actions - first_column,
        by_log_probs, by_entropy,
        options=options.for_kernels(), table=table, spare=rows if overwrite else None,
        extras=RowExtras(softcap=_kernel_cap(options), is_slice=first_column is not None),
    ).gradient  # fmt: skip
    return gradient if gradient.ndim == logits.ndim else gradient.view(logits.shape)
