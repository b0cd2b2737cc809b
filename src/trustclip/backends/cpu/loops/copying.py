"""Copies between arrays. Numba's own slice assignment takes a second to compile at each use."""

from typing import Any

from numba.core import cgutils, types
from numba.extending import lower_builtin, type_callable

from trustclip.backends.cpu.jit import outlined
from trustclip.backends.tensors import Array

_SHORT_ROW = 4  # its entries move in less time than a call takes


def copy(target: Array, source: Array) -> None:
    """Write `source` over the start of `target`. They are contiguous, and may overlap."""
    target.reshape(-1)[: source.size] = source.reshape(-1)


@type_callable(copy)
def _type_copy(context: Any) -> Any:
    def typer(target: Any, source: Any) -> Any:
        alike = target.dtype == source.dtype and target.layout == source.layout == "C"
        return types.none if alike else None

    return typer


@lower_builtin(copy, types.Array, types.Array)
def _copy(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pairs = zip(signature.args, values, strict=True)
    target, source = (context.make_array(kind)(context, builder, value) for kind, value in pairs)
    with cgutils.if_unlikely(builder, builder.icmp_signed("<", target.nitems, source.nitems)):
        context.call_conv.return_user_exc(builder, ValueError, ("a copy's target is too short",))
    with builder.if_then(cgutils.is_not_null(builder, source.nitems)):  # unused columns are empty
        cgutils.raw_memmove(builder, target.data, source.data, source.nitems, source.itemsize)
    return context.get_dummy_value()


@outlined
def take_rows(target: Array, source: Array, rows: Array) -> None:
    """target[:len(rows)] = source[rows], for two dimensions."""
    if len(target) < len(rows):
        raise ValueError("a copy's target is too short")
    if source.shape[1] > min(_SHORT_ROW, target.shape[1]):
        for index in range(len(rows)):
            copy(target[index], source[rows[index]])
    else:
        for column in range(source.shape[1]):
            for index in range(len(rows)):
                target[index, column] = source[rows[index], column]


@outlined
def spread_rows(target: Array, source: Array, rows: Array) -> None:
    """target[rows] = source[:len(rows)], and the other rows are zeros."""
    for row in range(len(target)):
        for column in range(target.shape[1]):
            target[row, column] = 0
    for index in range(len(rows)):
        copy(target[rows[index]], source[index])
