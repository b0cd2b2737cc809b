"""What a device has to provide, and the shape checks that guard every kernel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from trustclip.backends.ops import (
    EXTRAS_OPS,
    OPERANDS,
    TABLE_FIELDS,
    RowExtras,
    RowOp,
    RowOptions,
    RowResult,
)
from trustclip.backends.tensors import Tensor, device_of, is_torch

_DEFAULT_OPTIONS = RowOptions()
_MSE, _CLIP, _FROM_TABLE = RowOp.MseGrad, RowOp.PpoClipGrad, RowOp.LogProbsGrad


class DeviceBackend(ABC):
    """Runs row operations on one kind of device. It holds no state, so losses share it."""

    name: str

    def rl_rows(
        self,
        op: RowOp | int,
        *operands: Tensor,
        options: RowOptions = _DEFAULT_OPTIONS,
        table: Tensor = None,
        spare: Tensor = None,
        extras: RowExtras | None = None,
    ) -> RowResult:
        """Run `op` with one lane per row.

        Logits are (N, K), or (B, T, K) for N = B * T rows that are not evenly spaced. Per-row
        operands are (N,) or (N, 1). Results are of the first operand's kind and on its device.
        `spare` is an earlier gradient that the backend may overwrite instead of allocating. For
        an operation that takes a softmax, it may be the logits themselves.
        """
        op = op if type(op) is RowOp else RowOp(op)  # the checks below tell ops apart by identity
        if extras is None and (result := self._shortcut(op, operands, options)):
            return result
        names = OPERANDS[op]
        if len(operands) != len(names):
            raise TypeError(f"{op.name} takes {', '.join(names)}")
        for operand in operands:
            if type(operand) is not np.ndarray:
                operands = _on_one_device(names, operands)
                break
        if extras is not None and op not in EXTRAS_OPS:
            raise TypeError(f"{op.name} takes no extras")
        if op is _MSE:
            _check_same_shape(names, operands)
        else:
            n_rows = _check_rows(names, operands, has_columns=op is not _CLIP)
            if op is _FROM_TABLE and getattr(table, "shape", None) != (TABLE_FIELDS, n_rows):
                raise ValueError("LogProbsGrad needs the table that LogProbs gave for these rows")
        if extras is not None and (given := extras.tensors()):
            names = (names[0], *given)
            tensors = _on_one_device(names, (operands[0], *given.values()))
            _check_rows(names, tensors, has_columns=True)
            extras = extras._replace(**dict(zip(given, tensors[1:], strict=True)))
        return self._run(op, operands, options, table if op is _FROM_TABLE else None, spare, extras)

    def _shortcut(
        self, op: RowOp, operands: Sequence[Tensor], options: RowOptions
    ) -> RowResult | None:
        """`op` on unchecked operands, if the backend can tell quickly that they are fine."""
        return None

    @abstractmethod
    def _run(
        self,
        op: RowOp,
        operands: Sequence[Tensor],
        options: RowOptions,
        table: Tensor,
        spare: Tensor,
        extras: RowExtras | None,
    ) -> RowResult:
        """Run `op` on operands whose shapes agree. Their values are still unchecked."""


def _on_one_device(names: Sequence[str], operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if is_torch(first := operands[0]) and all(
        type(each) is type(first) and each.device == first.device for each in operands
    ):
        return tuple(operands)
    device, tensors = device_of(first), []
    for name, operand in zip(names, operands, strict=True):
        if device_of(operand) != device:
            raise ValueError(
                f"mixed devices: {name} is on {device_of(operand)}, but {names[0]} is on {device}"
            )
        try:
            tensors.append(operand if is_torch(operand) else np.asarray(operand))
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from error
    return tuple(tensors)


def _check_rows(names: Sequence[str], operands: Sequence[Tensor], has_columns: bool) -> int:
    shape = operands[0].shape
    if not shape or (has_columns and not 2 <= len(shape) <= 3):
        expected = "(N, K)" if has_columns else "(N,)"
        raise ValueError(f"{names[0]} must have shape {expected}, not {tuple(shape)}")
    if 0 in shape:
        raise ValueError(f"{names[0]} is empty: its shape is {tuple(shape)}")
    n_rows: int = shape[0] if len(shape) < 3 else math.prod(shape[:-1])
    for index in range(has_columns, len(operands)):
        found = operands[index].shape
        if found != (n_rows,) and found != (n_rows, 1):
            raise ValueError(
                f"{names[index]} must have shape ({n_rows},) or ({n_rows}, 1), "
                f"one value per row of {names[0]}, not {tuple(found)}"
            )
    return n_rows


def _check_same_shape(names: Sequence[str], operands: Sequence[Tensor]) -> None:
    first, second = operands[0].shape, operands[1].shape
    if not first or 0 in first:
        raise ValueError(f"{names[0]} must have at least one row and column, not {tuple(first)}")
    if first != second and {tuple(first), tuple(second)} != {(first[0],), (first[0], 1)}:
        raise ValueError(
            f"{names[1]} must have the shape of {names[0]}, {tuple(first)}, not {tuple(second)}"
        )
