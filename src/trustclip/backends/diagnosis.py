"""Names the cause after a kernel has reported a bad row. Only failing calls pay for this."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from trustclip.backends.ops import (
    CISPO,
    ELEMENTWISE_OPS,
    OPERANDS,
    WHOLE_NUMBER_TOLERANCE,
    RowExtras,
    RowOp,
)
from trustclip.backends.tensors import Array, Tensor, is_torch, to_numpy
from trustclip.errors import BadValueError

_NO_EXTRAS = RowExtras()


def raise_for_bad_rows(
    op: RowOp,
    operands: Sequence[Tensor],
    extras: RowExtras = _NO_EXTRAS,
    row_numbers: Tensor = None,
) -> NoReturn:
    """Raise the ValueError for the first bad row that is kept.

    `row_numbers` says what to call each row, when the operands are a part of the caller's.
    """
    names, arrays = OPERANDS[op], [to_numpy(operand) for operand in operands]
    has_columns = op not in ELEMENTWISE_OPS
    if has_columns:
        arrays[0] = arrays[0].reshape(-1, arrays[0].shape[-1])
    arrays = [array.reshape(len(arrays[0]), -1) for array in arrays]
    extra = {name: to_numpy(rows).reshape(-1, 1) for name, rows in extras.tensors().items()}
    considered = extra.pop("mask", 1) != 0
    numbers = range(len(arrays[0])) if row_numbers is None else row_numbers.tolist()

    def refuse(bad: Array, values: Array, name: str, problem: str) -> None:
        for row, column in np.argwhere(bad & considered)[:1]:
            cause = problem.format(values[row, column])
            raise BadValueError(f"{name}, row {numbers[row]}: {cause}")

    with np.errstate(all="ignore"):
        for index, (name, values) in enumerate(zip(names, arrays, strict=True)):
            if has_columns and index == 0:
                refuse(np.isnan(values) | (values == np.inf), values, name, "found {}")
                none_legal = (values == -np.inf).all(axis=1, keepdims=True)
                refuse(none_legal, values, name, "no legal action: every entry is -inf")
            elif has_columns and index == 1:
                width, whole = arrays[0].shape[1], np.rint(values.astype(np.float64))
                fractional = ~(np.abs(values - whole) <= WHOLE_NUMBER_TOLERANCE)
                refuse(fractional, values, name, "{} is not a whole number")
                refuse(
                    (whole < 0) | (whole >= width), values, name, f"{{}} is outside [0, {width})"
                )
            else:
                refuse(~np.isfinite(values), values, name, "found {}")
        for name, values in extra.items():
            refuse(~np.isfinite(values), values, name, "found {}")

        taken = arrays[0].astype(np.float64)
        if has_columns:
            columns = np.nan_to_num(np.rint(arrays[1].astype(np.float64))).clip(0, width - 1)
            chosen = np.take_along_axis(taken, columns.astype(np.int64), axis=1)
            # A plain ratio is simply 0 there.
            has_ratio = op in (RowOp.PpoGrad, RowOp.PpoTerms) and not extras.on_policy
            if not has_ratio or "ref_log_probs" in extra or extras.surrogate == CISPO:
                refuse(chosen == -np.inf, arrays[1], names[1], "{} is illegal: its entry is -inf")
            if op is not RowOp.DqnGrad:
                chosen = chosen - np.logaddexp.reduce(taken, axis=1, keepdims=True)
            taken = chosen
        size = _term_sizes(op, taken, arrays)
        if "ref_log_probs" in extra:
            size = np.fmax(size, extra["ref_log_probs"] - taken)
        if "weights" in extra:
            size = size + np.log(np.abs(extra["weights"]))
        largest = np.nan_to_num(np.where(considered, size, -np.inf)).max(axis=1).argmax()
    suspects = " and ".join([*names[1 + has_columns :], *extra]) or names[0]
    kind = operands[0].dtype if is_torch(operands[0]) else arrays[0].dtype
    raise BadValueError(
        f"{names[0]}, row {numbers[largest]}: the loss or its gradient "
        f"overflows {str(kind).removeprefix('torch.')}; check {suspects}"
    )


def _term_sizes(op: RowOp, taken: Array, arrays: Sequence[Array]) -> Array:
    """A number that grows with each row's share of the loss, to find the one that overflowed."""
    last = arrays[-1].astype(np.float64)
    if op in (RowOp.DqnGrad, RowOp.MseGrad):
        return np.abs(taken - last)
    if OPERANDS[op][-1] == "advantages":
        log_ratio = taken - arrays[-2]
        return np.log(np.abs(last)) + np.where(last < 0, log_ratio, np.minimum(log_ratio, 0))
    return np.abs(taken * last) if op is RowOp.PolicyGradientGrad else np.abs(taken)
