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
from trustclip.backends.cpu.operands import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    LARGEST,
    indices,
    row_floats,
    row_mask,
    stored_floats,
    to_torch,
)
from trustclip.backends.cpu.threads import share_work, thread_count
from trustclip.backends.ops import (
    ALL_MEANS,
    LOSS,
    OPERANDS,
    PLAIN_MEANS,
    TABLE_FIELDS,
    TABLE_OPS,
    RowExtras,
    RowOp,
    RowOptions,
    RowResult,
)
from trustclip.backends.tensors import Array, Tensor, to_numpy

_NO_TABLE, _NO_TICKETS = np.empty((0, 0)), np.empty(0, INT64)
_DEFAULT_EXTRAS = RowExtras()
_NO_EXTRAS = {
    dtype: RowExtras(np.empty(0, np.int8), np.empty(0, dtype), np.empty(0, dtype))
    for dtype in (FLOAT32, FLOAT64)
}
_PPO, _DQN, _MSE, _CLIP = RowOp.PpoGrad, RowOp.DqnGrad, RowOp.MseGrad, RowOp.PpoClipGrad

# A chunk of this many logits is worth one ticket, and a thread is worth waking for several chunks.
# A row's own arithmetic costs as much as `_ROW_COST` logits.
_CHUNK_SIZE, _ROW_COST, _CHUNKS_PER_THREAD = 65_536, 24, 4
_SMALL_SIZE = _CHUNK_SIZE // (_ROW_COST + 1)  # so many logits are one chunk, in any shape
# Past this many chunks they grow, until two threads seldom clear the same huge page.
_MANY_CHUNKS, _LARGEST_CHUNK_SIZE = 64, 2**20


class CpuBackend(DeviceBackend):
    """Runs the row operations as Numba kernels."""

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
        extras: RowExtras | None,
    ) -> RowResult:
        given = operands[0]
        values = stored_floats(OPERANDS[op][0], given)
        if spare is given:
            spare = values
        gradient = None if op in TABLE_OPS else _gradient_for(values, spare)
        if op is _MSE or op is _CLIP:
            means = _elementwise(op, values, operands, gradient, options)
        elif op is _DQN:
            means = _dqn(values, operands, gradient)
        else:
            table, means = _softmax(op, values, operands, gradient, table, options, extras)

        if type(given) is not np.ndarray:
            torch = sys.modules["torch"]
            table = None if table is None else torch.from_numpy(table)
            gradient = None if gradient is None else to_torch(gradient)
        elif gradient is not None and values.dtype is FLOAT16:
            gradient = gradient.view(np.float16)
        return RowResult(gradient, table, means)


def _small_ppo(operands: Sequence[Tensor], options: RowOptions) -> RowResult | None:
    logits, actions, old, advantages = operands
    if not (
        type(logits) is type(actions) is type(old) is type(advantages) is np.ndarray
        and logits.dtype is old.dtype is advantages.dtype is FLOAT32
        and actions.dtype is INT64
        and logits.ndim == 2
        and 0 < logits.size < _SMALL_SIZE
        and old.shape == advantages.shape == (len(logits),)
        and actions.shape in (old.shape, (len(logits), 1))
    ):
        return None
    gradient, means = np.empty(logits.shape, FLOAT32), np.empty((1, ALL_MEANS))
    _softmax_kernel(FLOAT32, FLOAT32)(
        _PPO, np.ascontiguousarray(logits)[None],
        actions.ravel(), old.ravel(), advantages.ravel(),
        gradient.ravel(), _NO_TABLE, means, _NO_TICKETS, options, LARGEST[FLOAT32],
        _NO_EXTRAS[FLOAT32],
    )  # fmt: skip
    return tuple.__new__(RowResult, (gradient, None, means[0, :PLAIN_MEANS]))


def _small_mse(predictions: Tensor, targets: Tensor) -> RowResult | None:
    if not (
        type(predictions) is type(targets) is np.ndarray
        and predictions.dtype is targets.dtype is FLOAT32
        and predictions.shape == targets.shape == (predictions.size,)
        and 0 < predictions.size < _SMALL_SIZE
    ):
        return None
    gradient, means = np.empty(predictions.size, FLOAT32), np.zeros(PLAIN_MEANS)
    means[LOSS] = rows.mse_rows(predictions.ravel(), targets.ravel(), gradient, LARGEST[FLOAT32])
    return tuple.__new__(RowResult, (gradient, None, means))


def _gradient_for(values: Array, spare: Tensor) -> Array:
    """Reuse `spare` where it fits: fresh pages cost as much as the wide kernel itself."""
    fits = type(spare) is np.ndarray and spare.shape == values.shape and spare.dtype is values.dtype
    if fits and spare.flags.c_contiguous:
        if not spare.flags.writeable:
            spare.setflags(write=True)
        return spare  # type: ignore[no-any-return]
    return np.empty(values.shape, values.dtype)


def _softmax(
    op: RowOp,
    logits: Array,
    operands: Sequence[Tensor],
    gradient: Tensor,
    table: Tensor,
    options: RowOptions,
    extras: RowExtras | None,
) -> tuple[Tensor, Array]:
    actions = indices(OPERANDS[op][1], operands[1])
    n_means = PLAIN_MEANS if extras is None else ALL_MEANS
    first, second, extras = _per_row_inputs(OPERANDS[op][2:], operands[2:], extras, len(actions))
    if logits.strides[-1] != logits.itemsize:
        # The kernel reads rows as vectors, but can work in place: this costs no extra memory.
        packed = np.empty(logits.shape, logits.dtype) if gradient is None else gradient
        packed[...] = logits
        logits = packed
    if gradient is None:
        table = np.empty((TABLE_FIELDS, len(actions)))
    elif table is not None:
        table = np.ascontiguousarray(to_numpy(table), FLOAT64)

    cost = len(actions) * (logits.shape[-1] + _ROW_COST)
    n_chunks = min(cost // _CHUNK_SIZE + 1, max(_MANY_CHUNKS, cost // _LARGEST_CHUNK_SIZE))
    means = np.empty((n_chunks, ALL_MEANS))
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
        _NO_TICKETS if n_chunks == 1 else np.zeros(1, INT64),
        options,
        LARGEST[logits.dtype],
        extras,
    )
    if n_chunks == 1:
        run(*arguments)
        return table, means[0, :n_means]
    share_work(run, arguments, min(thread_count(), n_chunks // _CHUNKS_PER_THREAD))
    return table, means.sum(axis=0)[:n_means]


def _per_row_inputs(
    names: Sequence[str], operands: Sequence[Tensor], extras: RowExtras | None, n_rows: int
) -> tuple[Array, Array, RowExtras]:
    """The kernel's `first`, `second` and `extras`, with all their floats of one type."""
    if not operands:
        names, operands = ["unused"], [np.zeros(n_rows, FLOAT32)]
    extras = extras or _DEFAULT_EXTRAS
    if extras.softcap:
        raise ValueError("the CPU backend has no soft cap: apply it to the logits first")
    mask, weights, reference, *scalars = extras
    if weights is not None:
        names, operands = [*names, "weights"], [*operands, weights]
    if reference is not None:
        names, operands = [*names, "ref_log_probs"], [*operands, reference]
    floats = row_floats(names, operands)
    absent = _NO_EXTRAS[floats[0].dtype]
    reference = absent.ref_log_probs if reference is None else floats.pop()
    weights = absent.weights if weights is None else floats.pop()
    mask = absent.mask if mask is None else row_mask(mask)
    return floats[0], floats[-1], RowExtras._make((mask, weights, reference, *scalars))


@cache
def _softmax_kernel(logit_type: Any, row_type: Any) -> Callable[..., None]:
    """The one compiled form for these types, whatever the strides and writability."""

    def array(dtype: Any, rank: int, layout: str = "C") -> Any:
        return types.Array(numba.from_dtype(dtype), rank, layout)

    compiled: Callable[..., None] = rows.softmax_rows.compile(
        (
            types.int64,
            array(logit_type, 3, "A"),
            array(INT64, 1),
            array(row_type, 1),
            array(row_type, 1),
            array(logit_type, 1),
            array(FLOAT64, 2),
            array(FLOAT64, 2),
            array(INT64, 1),
            types.UniTuple(types.float64, len(RowOptions._fields)),
            types.float64,
            numba.typeof(_NO_EXTRAS[row_type]),
        )
    )
    return compiled


def _elementwise(
    op: RowOp, values: Array, operands: Sequence[Tensor], gradient: Tensor, options: RowOptions
) -> Array:
    floats = row_floats(OPERANDS[op][1:], operands[1:])
    means, largest = np.zeros(PLAIN_MEANS), LARGEST[values.dtype]
    if op is _MSE:
        means[LOSS] = rows.mse_rows(values.ravel(), *floats, gradient.ravel(), largest)
    else:
        scalars = tuple(map(float, options))
        rows.ppo_clip_rows(values.ravel(), *floats, gradient.ravel(), means, scalars, largest)
    return means


def _dqn(q_values: Array, operands: Sequence[Tensor], gradient: Tensor) -> Array:
    actions = indices("actions", operands[1])
    (targets,) = row_floats(["targets"], operands[2:])
    q_values = np.ascontiguousarray(q_values).reshape(len(actions), -1)
    value = rows.dqn_rows(q_values, actions, targets, gradient.ravel(), LARGEST[q_values.dtype])
    return np.array([value, 0.0, 0.0, 0.0])
