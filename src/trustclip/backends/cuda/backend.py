"""The CUDA backend: settles types, allocates results and launches kernels. It never waits."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from trustclip.backends.base import DeviceBackend
from trustclip.backends.cuda import kernels
from trustclip.backends.on_device import checked_operands, flat, gradient_for, indices
from trustclip.backends.ops import (
    ALL_MEANS,
    BOUND_SLACK_FLOAT32,
    BOUND_SLACK_FLOAT64,
    PLAIN_MEANS,
    TABLE_FIELDS,
    TABLE_OPS,
    RowExtras,
    RowOp,
    RowOptions,
    RowResult,
)
from trustclip.backends.tensors import Tensor


class Tiling(NamedTuple):
    """A program's tile has at most `size` logits: part of one wide row, or many narrow ones."""

    size: int
    warps: int


TILING = Tiling(size=8192, warps=8)
"""Not tuned on any card. `make gpu-check` searches it."""

_MOST_ROWS = 128
_WITHOUT_SOFTMAX = (RowOp.PpoClipGrad, RowOp.DqnGrad, RowOp.MseGrad)


class CudaBackend(DeviceBackend):
    """Runs the row operations as Triton kernels."""

    name = "cuda"

    def _run(
        self,
        op: RowOp,
        operands: Sequence[Tensor],
        options: RowOptions,
        table: Tensor,
        spare: Tensor,
        extras: RowExtras | None,
    ) -> RowResult:
        n_means = PLAIN_MEANS if extras is None else ALL_MEANS
        extras = RowExtras() if extras is None else extras
        values, rest = checked_operands(op, operands, extras, "cuda", _is_in_reach)
        n_rows = len(rest[0])
        if op in TABLE_OPS:
            gradient, table = None, values.new_empty((TABLE_FIELDS, n_rows), dtype=torch.float64)
        else:
            gradient = gradient_for(values, spare is operands[0] and op not in _WITHOUT_SOFTMAX)
        if op is RowOp.LogProbsGrad:
            table = table.to(values.device, torch.float64).contiguous()
        # Kernels write per-row values and torch takes the means: no atomics, so runs repeat.
        n_stats = 1 if op in (RowOp.DqnGrad, RowOp.MseGrad) else ALL_MEANS
        stats = values.new_zeros((n_stats, n_rows), dtype=torch.float64)
        with torch.cuda.device_of(values):
            _launch(op, values, rest, gradient, table, stats, options, extras)
        return RowResult(gradient, table, stats[:n_means].sum(dim=1) / (extras.divisor or n_rows))


def _is_in_reach(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda or triton.knobs.runtime.interpret)


def _launch(
    op: RowOp,
    values: Tensor,
    rest: list[Tensor],
    gradient: Tensor,
    table: Tensor,
    stats: Tensor,
    options: RowOptions,
    extras: RowExtras,
) -> None:
    n_rows, double = stats.shape[1], values.dtype == torch.float64
    compute = tl.float64 if double else tl.float32
    largest_term = torch.finfo(torch.float64 if double else torch.float32).max
    limits = _bits(largest_term, torch.finfo(values.dtype).max)
    slack = BOUND_SLACK_FLOAT64 if double else BOUND_SLACK_FLOAT32
    clip = _bits(options.clip_low, options.clip_high, options.dual_clip, slack)

    if op is RowOp.PpoClipGrad:
        kernels.ppo_clip_rows[(triton.cdiv(n_rows, _MOST_ROWS),)](
            values.contiguous(), *_doubles(rest), gradient, stats, n_rows, *clip, *limits,
            ROWS=_MOST_ROWS, COMPUTE=compute,
        )  # fmt: skip
        return

    values = values.reshape(-1, 1) if op is RowOp.MseGrad else values
    values = values if values.ndim == 3 else values[None]
    layout = (n_rows, *values.shape[1:], *values.stride())
    tile = tile_for(values.shape[-1])
    grid = (triton.cdiv(n_rows, tile["ROWS"]),)
    if op in (RowOp.DqnGrad, RowOp.MseGrad):
        actions = indices(rest[0]) if op is RowOp.DqnGrad else None
        kernels.squared_error_rows[grid](
            values, actions, rest[-1].double(), gradient, stats, *layout, *limits,
            COMPUTE=compute, HAS_ACTIONS=actions is not None, **tile,
        )  # fmt: skip
        return

    # A pointer that an operation does not use still needs the type that the others give it.
    floats = _doubles(rest[1:]) or [stats]
    # Only a gradient that overwrites its logits has gaps between its rows.
    gradient_stride = values.shape[-1]
    if gradient is not None and not gradient.is_contiguous():
        gradient_stride = gradient.stride(0)
    kernels.softmax_rows[grid](
        values, indices(rest[0]), floats[0], floats[-1],
        values.new_empty(1) if gradient is None else gradient,
        stats if table is None else table, stats,
        int(op), *layout, gradient_stride, *_extra_arguments(extras, stats),
        *_bits(options.entropy_coef, options.temperature), *clip, *limits,
        COMPUTE=compute, CAPPED=extras.softcap > 0, **tile,
    )  # fmt: skip


def _extra_arguments(extras: RowExtras, stats: Tensor) -> tuple[Any, ...]:
    """Three pointers, whether each is real, and the scalars. `stats` stands in for the absent."""
    mask, weights, reference = extras.mask, extras.weights, extras.ref_log_probs
    return (
        (stats if mask is None else flat(mask).bool()).view(torch.int8),
        stats if weights is None else flat(weights).double(),
        stats if reference is None else flat(reference).double(),
        *(int(rows is not None) for rows in (mask, weights, reference)),
        *map(int, (extras.on_policy, extras.is_slice, extras.surrogate, extras.kl_estimator)),
        *_bits(extras.kl_coef, extras.divisor or stats.shape[1]),
        *_bits(extras.sapo_positive, extras.sapo_negative, extras.softcap),
    )


def tile_for(width: int) -> dict[str, Any]:
    columns = min(triton.next_power_of_2(width), TILING.size)
    rows = max(1, min(_MOST_ROWS, TILING.size // 2 // columns))
    # The loops' bound is a constant: Triton 3.6's interpreter cannot loop up to an argument.
    span = triton.cdiv(width, columns) * columns
    warps = TILING.warps if rows * columns >= TILING.size // 2 else 4
    return {"ROWS": rows, "COLUMNS": columns, "SPAN": span, "num_warps": warps}


def _bits(*numbers: float) -> tuple[int, ...]:
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


def _doubles(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.double() for tensor in tensors]
