"""The CPU backend: settles types and layouts, allocates results, and calls the kernels."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core import types

from trustclip.backends.base import DeviceBackend
from trustclip.backends.cpu import rows
from trustclip.backends.cpu.threads import share_work, thread_count
from trustclip.backends.ops import (
    OPERANDS,
    TABLE_FIELDS,
    TABLE_OPS,
    WHOLE_NUMBER_TOLERANCE,
    RowOp,
    RowOptions,
    RowResult,
)
from trustclip.backends.tensors import Array, Tensor, to_numpy

_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
# Half precision travels as 16-bit integers: see `halves`.
_BFLOAT16, _FLOAT16 = np.dtype(np.uint16), np.dtype(np.int16)
_LARGEST = {
    _FLOAT64: float(np.finfo(np.float64).max),
    _FLOAT32: float(np.finfo(np.float32).max),
    _BFLOAT16: 3.38e38,
    _FLOAT16: 65504.0,
}
_NO_TABLE, _NO_TICKETS = np.empty((0, 0)), np.empty(0, _INT64)
_PPO, _DQN, _MSE, _CLIP = RowOp.PpoGrad, RowOp.DqnGrad, RowOp.MseGrad, RowOp.PpoClipGrad

# A chunk of this many logits is worth one ticket, and a thread is worth waking for several chunks.
# A row's own arithmetic costs as much as `_ROW_COST` logits.
_CHUNK_SIZE, _ROW_COST, _CHUNKS_PER_THREAD = 65_536, 24, 4
_SMALL_SIZE = _CHUNK_SIZE // (_ROW_COST + 1)  # so many logits are one chunk, in any shape


class CpuBackend(DeviceBackend):
    name = "cpu"

    def _shortcut(
        self, op: RowOp, operands: Sequence[Tensor], options: RowOptions
    ) -> RowResult | None:
        """A small float32 minibatch, for which the general checks cost more than the kernel."""
        if op is _PPO and len(operands) == 4:
            return _small_ppo(operands, options)
        return _small_mse(*operands) if op is _MSE and len(operands) == 2 else None

    def _run(
        self,
        op: RowOp,
        operands: Sequence[Tensor],
        options: RowOptions,
        table: Tensor,
        spare: Tensor,
    ) -> RowResult:
        given = operands[0]
        values = _stored_floats(OPERANDS[op][0], given)
        gradient = None if op in TABLE_OPS else _gradient_for(values, spare)
        if op is _MSE or op is _CLIP:
            means = _elementwise(op, values, operands, gradient, options)
        elif op is _DQN:
            means = _dqn(values, operands, gradient)
        else:
            table, means = _softmax(op, values, operands, gradient, table, options)

        if type(given) is not np.ndarray:
            torch = sys.modules["torch"]
            table = None if table is None else torch.from_numpy(table)
            gradient = None if gradient is None else _to_torch(gradient)
        elif gradient is not None and values.dtype is _FLOAT16:
            gradient = gradient.view(np.float16)
        return RowResult(gradient, table, means)


def _small_ppo(operands: Sequence[Tensor], options: RowOptions) -> RowResult | None:
    logits, actions, old, advantages = operands
    if not (
        type(logits) is type(actions) is type(old) is type(advantages) is np.ndarray
        and logits.dtype is old.dtype is advantages.dtype is _FLOAT32
        and actions.dtype is _INT64
        and logits.ndim == 2
        and 0 < logits.size < _SMALL_SIZE
        and old.shape == advantages.shape == (len(logits),)
        and actions.shape in (old.shape, (len(logits), 1))
    ):
        return None
    gradient, means = np.empty(logits.shape, _FLOAT32), np.empty((1, 4))
    _softmax_kernel(_FLOAT32, _FLOAT32)(
        _PPO, np.ascontiguousarray(logits)[None],
        actions.ravel(), old.ravel(), advantages.ravel(),
        gradient.ravel(), _NO_TABLE, means, _NO_TICKETS, options, _LARGEST[_FLOAT32],
    )  # fmt: skip
    return tuple.__new__(RowResult, (gradient, None, means[0]))


def _small_mse(predictions: Tensor, targets: Tensor) -> RowResult | None:
    if not (
        type(predictions) is type(targets) is np.ndarray
        and predictions.dtype is targets.dtype is _FLOAT32
        and predictions.shape == targets.shape == (predictions.size,)
        and 0 < predictions.size < _SMALL_SIZE
    ):
        return None
    gradient, means = np.empty(predictions.size, _FLOAT32), np.zeros(4)
    means[0] = rows.mse_rows(predictions.ravel(), targets.ravel(), gradient, _LARGEST[_FLOAT32])
    return tuple.__new__(RowResult, (gradient, None, means))


def _gradient_for(values: Array, spare: Tensor) -> Array:
    """Reuse `spare` where it fits: fresh pages cost as much as the wide kernel itself."""
    fits = type(spare) is np.ndarray and spare.shape == values.shape and spare.dtype is values.dtype
    if fits and spare.flags.c_contiguous:
        spare.setflags(True)
        return spare  # type: ignore[no-any-return]
    return np.empty(values.shape, values.dtype)


def _softmax(
    op: RowOp,
    logits: Array,
    operands: Sequence[Tensor],
    gradient: Tensor,
    table: Tensor,
    options: RowOptions,
) -> tuple[Tensor, Array]:
    actions = _indices(OPERANDS[op][1], operands[1])
    first, second = _row_floats(op, operands, 2, len(actions))
    if logits.strides[-1] != logits.itemsize:
        # The kernel reads rows as vectors, but can work in place: this costs no extra memory.
        packed = np.empty(logits.shape, logits.dtype) if gradient is None else gradient
        packed[...] = logits
        logits = packed
    if gradient is None:
        table = np.empty((TABLE_FIELDS, len(actions)))
    elif table is not None:
        table = np.ascontiguousarray(to_numpy(table), _FLOAT64)

    width = logits.shape[-1]
    n_chunks = len(actions) * (width + _ROW_COST) // _CHUNK_SIZE + 1
    means = np.empty((n_chunks, 4))
    run = _softmax_kernel(logits.dtype, first.dtype)
    arguments = (
        op,
        logits if logits.ndim == 3 else logits[None],
        actions,
        first,
        second,
        np.empty(0, logits.dtype) if gradient is None else gradient.ravel(),
        _NO_TABLE if table is None else table,
        means,
        _NO_TICKETS if n_chunks == 1 else np.zeros(1, _INT64),
        options,
        _LARGEST[logits.dtype],
    )
    if n_chunks == 1:
        run(*arguments)
        return table, means[0]
    share_work(run, arguments, min(thread_count(), n_chunks // _CHUNKS_PER_THREAD))
    return table, means.sum(axis=0)


@cache
def _softmax_kernel(logit_type: Any, row_type: Any) -> Callable[..., None]:
    """The one compiled form for these types, whatever the strides and writability."""

    def array(dtype: Any, rank: int, layout: str = "C") -> Any:
        return types.Array(numba.from_dtype(dtype), rank, layout)

    compiled: Callable[..., None] = rows.softmax_rows.compile(
        (
            types.int64,
            array(logit_type, 3, "A"),
            array(_INT64, 1),
            array(row_type, 1),
            array(row_type, 1),
            array(logit_type, 1),
            array(_FLOAT64, 2),
            array(_FLOAT64, 2),
            array(_INT64, 1),
            types.UniTuple(types.float64, len(RowOptions._fields)),
            types.float64,
        )
    )
    return compiled


def _elementwise(
    op: RowOp, values: Array, operands: Sequence[Tensor], gradient: Tensor, options: RowOptions
) -> Array:
    first, second = _row_floats(op, operands, 1, values.size)
    means, largest = np.zeros(4), _LARGEST[values.dtype]
    if op is _MSE:
        means[0] = rows.mse_rows(values.ravel(), first, gradient.ravel(), largest)
    else:
        scalars = tuple(map(float, options))
        rows.ppo_clip_rows(values.ravel(), first, second, gradient.ravel(), means, scalars, largest)
    return means


def _dqn(q_values: Array, operands: Sequence[Tensor], gradient: Tensor) -> Array:
    actions = _indices("actions", operands[1])
    targets, _ = _row_floats(_DQN, operands, 2, len(actions))
    q_values = np.ascontiguousarray(q_values).reshape(len(actions), -1)
    value = rows.dqn_rows(q_values, actions, targets, gradient.ravel(), _LARGEST[q_values.dtype])
    return np.array([value, 0.0, 0.0, 0.0])


def _to_torch(gradient: Array) -> Tensor:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(gradient)
    if gradient.itemsize > 2:
        return tensor
    return tensor.view(torch.bfloat16 if gradient.dtype == _BFLOAT16 else torch.float16)


def _real(name: str, tensor: Tensor) -> Array:
    if type(tensor) is not np.ndarray:
        if not tensor.is_cpu:
            raise ValueError(f"mixed devices: {name} is on {tensor.device}, the backend on cpu")
        tensor = to_numpy(tensor)
    if tensor.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {tensor.dtype}")
    array: Array = tensor
    return array


def _stored_floats(name: str, tensor: Tensor) -> Array:
    """The first operand as the kernels read it. Float types are not copied."""
    if tensor.dtype is _FLOAT32 and tensor.flags.aligned:
        return tensor  # type: ignore[no-any-return]
    if type(tensor) is not np.ndarray and tensor.is_cpu and tensor.dtype.itemsize == 2:
        torch = sys.modules["torch"]
        if tensor.dtype == torch.bfloat16:
            return to_numpy(tensor.detach().view(torch.int16)).view(_BFLOAT16)
    array = _real(name, tensor)
    if not array.flags.aligned:
        array = array.copy()
    if array.dtype == np.float16:
        return array.view(_FLOAT16)
    return array.astype(_FLOAT32 if array.dtype.char == "f" else _FLOAT64, copy=False)


def _indices(name: str, tensor: Tensor) -> Array:
    """Actions as int64. One that is not a whole number becomes -1, which the kernels report."""
    array: Array = (tensor if tensor.dtype is _INT64 else _real(name, tensor)).ravel()
    if array.dtype is _INT64:
        return array
    if array.dtype.kind == "f":
        whole = np.rint(array, dtype=_FLOAT64).clip(-1, 2.0**53)
        array = np.where(np.abs(array - whole) <= WHOLE_NUMBER_TOLERANCE, whole, -1)
    return array.astype(_INT64)


def _row_floats(
    op: RowOp, operands: Sequence[Tensor], start: int, n_rows: int
) -> tuple[Array, Array]:
    """The one or two float operands from `start` on: flat, of one type, and never rounded."""
    if len(operands) == start:
        unused = np.zeros(n_rows, _FLOAT32)
        return unused, unused
    first, second = operands[start], operands[-1]
    if not first.dtype is second.dtype is _FLOAT32:
        first, second = _real(OPERANDS[op][start], first), _real(OPERANDS[op][-1], second)
    if first.dtype is _FLOAT32 and second.dtype is _FLOAT32:
        return first.ravel(), second.ravel()
    return first.astype(_FLOAT64, copy=False).ravel(), second.astype(_FLOAT64, copy=False).ravel()
