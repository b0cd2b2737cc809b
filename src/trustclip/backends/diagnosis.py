"""Names the cause after a kernel has reported a bad row. Only failing calls pay for this."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from trustclip.backends.ops import ELEMENTWISE_OPS, OPERANDS, WHOLE_NUMBER_TOLERANCE, RowOp
from trustclip.backends.tensors import Array, Tensor, is_torch, to_numpy
from trustclip.errors import BadValueError


def raise_for_bad_rows(op: RowOp, operands: Sequence[Tensor], kept: Tensor = None) -> NoReturn:
    """Raise the ValueError for the first bad row, among the `kept` ones if given."""
    names, arrays = OPERANDS[op], [to_numpy(operand) for operand in operands]
    has_columns = op not in ELEMENTWISE_OPS
    if has_columns:
        arrays[0] = arrays[0].reshape(-1, arrays[0].shape[-1])
    arrays = [array.reshape(len(arrays[0]), -1) for array in arrays]
    considered = True if kept is None else to_numpy(kept).reshape(-1, 1)

    def refuse(bad: Array, values: Array, name: str, problem: str) -> None:
        for row, column in np.argwhere(bad & considered)[:1]:
            raise BadValueError(f"{name}, row {row}: {problem.format(values[row, column])}")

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

        taken = arrays[0].astype(np.float64)
        if has_columns:
            columns = np.nan_to_num(np.rint(arrays[1].astype(np.float64))).clip(0, width - 1)
            chosen = np.take_along_axis(taken, columns.astype(np.int64), axis=1)
            if op not in (RowOp.PpoGrad, RowOp.PpoTerms):
                refuse(chosen == -np.inf, arrays[1], names[1], "{} is illegal: its entry is -inf")
            if op is not RowOp.DqnGrad:
                chosen = chosen - np.logaddexp.reduce(taken, axis=1, keepdims=True)
            taken = chosen
        size = np.where(considered, _term_sizes(op, taken, arrays), 0.0)
    suspects = " and ".join(names[1 + has_columns :]) or names[0]
    kind = operands[0].dtype if is_torch(operands[0]) else arrays[0].dtype
    raise BadValueError(
        f"{names[0]}, row {np.nan_to_num(size).max(axis=1).argmax()}: the loss or its gradient "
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
