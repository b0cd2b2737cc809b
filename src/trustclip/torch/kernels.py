"""Calls the backend's row kernels for every function of this package."""

import math

import torch
from torch import Tensor

from trustclip.backends import RowExtras, RowOp, RowResult, backend_for
from trustclip.backends.diagnosis import raise_for_bad_rows
from trustclip.backends.ops import ACTION, LOSS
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


def score(
    op: RowOp,
    logits: Tensor,
    rows: Rows,
    options: Options,
    divisor: float = 1.0,
    row_numbers: Tensor | None = None,
) -> RowResult:
    """Run `LogProbs`, `PpoTerms` or `PpoGrad`. Its `means` are sums over `divisor`.

    On the CPU a bad row raises, under its entry of `row_numbers` if they are given.
    """
    operands = [_as_rows(logits), rows.actions]
    old = rows.old_log_probs
    if rows.advantages is not None:
        if options.kl_coef and rows.ref_log_probs is None:
            raise ValueError("kl_coef needs ref_log_probs")
        operands += [torch.zeros_like(rows.advantages) if old is None else old, rows.advantages]
    extras = RowExtras(
        rows.mask, rows.weights, rows.ref_log_probs, options.kl_coef, old is None, divisor
    )
    backend = backend_for(logits)
    result = backend.rl_rows(op, *operands, options=options.for_kernels(), extras=extras)
    # Elsewhere a check would wait for the device, so a bad row stays NaN.
    if backend.name == "cpu" and not math.isfinite(result.means[LOSS]):
        named_as = RowOp.PpoTerms if op is RowOp.PpoGrad else op  # `logits`, not `new_logits`
        raise_for_bad_rows(named_as, operands, extras, row_numbers)
    return result


def tabulate(
    logits: Tensor, rows: Rows, options: Options, row_numbers: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The table of per-row values, and the sums over the rows kept."""
    op = RowOp.LogProbs if rows.advantages is None else RowOp.PpoTerms
    _, table, sums = score(op, logits, rows, options, row_numbers=row_numbers)
    return table, torch.as_tensor(sums, device=table.device)


def differentiate(
    logits: Tensor,
    table: Tensor,
    by_log_probs: Tensor,
    by_entropy: Tensor,
    options: Options,
    overwrite: bool = False,
) -> Tensor:
    """The gradient by the logits that gave `table`. A row whose two factors are 0 gets zeros."""
    rows = _as_rows(logits)
    gradient: Tensor = backend_for(logits).rl_rows(
        RowOp.LogProbsGrad, rows, table[ACTION].long(), by_log_probs, by_entropy,
        options=options.for_kernels(), table=table, spare=rows if overwrite else None,
    ).gradient  # fmt: skip
    return gradient if gradient.ndim == logits.ndim else gradient.view(logits.shape)
