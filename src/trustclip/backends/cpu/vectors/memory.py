"""Raw pointers, and vector loads and stores through them. Nothing here checks bounds.

Loads widen half precision to float32, and stores round back: see `halves`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from trustclip.backends.cpu.vectors.halves import BFLOAT16, FLOAT16, narrow, widen
from trustclip.backends.cpu.vectors.simd import (
    HAS_MASKS,
    I32,
    I64,
    LANES,
    Vector,
    call_llvm,
    convert,
    emits,
    lane_numbers,
    lanes_below,
    suffix,
)

TILE = 4


class Pointer(types.Type):
    """Supports `pointer + elements` and `pointer[index]`, to read or to assign."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.computes_in = types.float32 if dtype in (BFLOAT16, FLOAT16) else dtype
        super().__init__(f"Pointer({dtype})")


register_model(Pointer)(models.PointerModel)


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda pointer, offset: pointer if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@type_callable(operator.getitem)
def _type_item(context: Any) -> Any:
    return lambda pointer, index: pointer.dtype if isinstance(pointer, Pointer) else None


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _item(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(builder.gep(values[0], [values[1]]))


@type_callable(operator.setitem)
def _type_assignment(context: Any) -> Any:
    return lambda pointer, index, value: types.none if isinstance(pointer, Pointer) else None


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _assign(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].dtype)
    builder.store(value, builder.gep(values[0], [values[1]]))
    return context.get_dummy_value()


@intrinsic
def address(_: Any, array: Any) -> Any:
    return emits(Pointer(array.dtype), array)(
        lambda context, builder, value: context.make_array(array)(context, builder, value).data
    )


@intrinsic(prefer_literal=True)
def scratch(_: Any, pointer: Any, size: Any) -> Any:
    """Stack space for `size` values of the type that `pointer` loads as."""

    @emits(Pointer(pointer.computes_in), pointer, size)
    def emit(context: Any, builder: Any, *_: Any) -> Any:
        kind = context.get_data_type(pointer.computes_in)
        space = cgutils.alloca_once(builder, kind, size.literal_value)
        space.align = 64
        return space

    return emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start moving a cache line into the second-level cache. Any address is safe."""

    @emits(types.none, pointer)
    def emit(context: Any, builder: Any, value: Any) -> Any:
        arguments = [builder.bitcast(value, cgutils.voidptr_t), I32(0), I32(2), I32(1)]
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return emit


def _masked(builder: Any, count: Any, lanes: int, emit: Callable[[Any], Any]) -> None:
    """Emit a move of `count` lanes, given its mask. Without masks, a whole vector skips theirs."""
    if HAS_MASKS:
        emit(lanes_below(builder, count, lanes))
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(lanes)), likely=True) as cases:
        for case, n in zip(cases, (I64(lanes), count), strict=True):
            with case:
                emit(lanes_below(builder, n, lanes))


def _load(builder: Any, source: Any, dtype: Any, count: Any, lanes: int) -> Any:
    stored = ir.VectorType(source.type.pointee, lanes)
    name, result = f"llvm.masked.load.{suffix(stored)}.p0", cgutils.alloca_once(builder, stored)

    def emit(mask: Any) -> None:
        arguments = [builder.bitcast(source, stored.as_pointer()), I32(1), mask, stored(None)]
        builder.store(call_llvm(builder, name, stored, arguments), result)

    _masked(builder, count, lanes, emit)
    value = builder.load(result)
    return widen(builder, value, dtype) if dtype in (BFLOAT16, FLOAT16) else value


def _store(builder: Any, target: Any, dtype: Any, value: Any, count: Any) -> None:
    lanes = value.type.count
    stored = ir.VectorType(target.type.pointee, lanes)
    if dtype in (BFLOAT16, FLOAT16):
        floats = convert(builder, value, ir.VectorType(ir.FloatType(), lanes))
        value = narrow(builder, floats, dtype)
    name = f"llvm.masked.store.{suffix(stored)}.p0"
    arguments = (
        convert(builder, value, stored),
        builder.bitcast(target, stored.as_pointer()),
        I32(1),
    )
    _masked(
        builder,
        count,
        lanes,
        lambda mask: call_llvm(builder, name, ir.VoidType(), [*arguments, mask]),
    )


@intrinsic
def load(_: Any, pointer: Any, count: Any) -> Any:
    """A vector of the first `count` values, then zeros. Memory past them is not touched."""
    return emits(Vector(pointer.computes_in), pointer, types.intp)(
        lambda context, builder, source, n: _load(builder, source, pointer.dtype, n, LANES)
    )


@intrinsic
def load_like(_: Any, model: Any, pointer: Any, count: Any) -> Any:
    """`load`, with as many lanes as `model`."""
    return emits(Vector(pointer.computes_in, model.lanes), model, pointer, types.intp)(
        lambda context, builder, _, source, n: _load(builder, source, pointer.dtype, n, model.lanes)
    )


@intrinsic
def load_within(_: Any, model: Any, pointer: Any, count: Any, readable: Any) -> Any:
    """`load_like`, which may touch `readable` values. Without masks, that is far quicker."""

    @emits(model, model, pointer, types.intp, types.intp)
    def emit(context: Any, builder: Any, like: Any, source: Any, n: Any, most: Any) -> Any:
        value = _load(builder, source, pointer.dtype, n if HAS_MASKS else most, model.lanes)
        return builder.select(lanes_below(builder, n, model.lanes), value, like.type(None))

    return emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, pointer: Any, lanes: Any) -> Any:
    """A zero vector of `lanes` lanes, of the type that `pointer` loads as."""
    vector = Vector(pointer.computes_in, lanes.literal_value)
    return emits(vector, pointer, lanes)(lambda context, *_: context.get_value_type(vector)(None))


@intrinsic
def store(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` lanes."""
    return emits(types.none, pointer, vector, types.intp)(
        lambda context, builder, target, value, n: _store(builder, target, pointer.dtype, value, n)
    )


def _concatenate(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        order = lane_numbers(list(range(2 * pieces[0].type.count)))
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [builder.shuffle_vector(left, right, order) for left, right in pairs]
    return pieces[0]


def _transpose_squares(builder: Any, rows: list[Any]) -> list[Any]:
    """Each four lanes of these four vectors are a square. Every shuffle is one instruction."""

    def mix(left: Any, right: Any, *order: int) -> Any:
        """In `order`, 0 to 3 are a square's lanes in `left`, and 4 to 7 its lanes in `right`."""
        lanes = [at + i % 4 + i // 4 * LANES for at in range(0, LANES, 4) for i in order]
        return builder.shuffle_vector(left, right, lane_numbers(lanes))

    columns = []
    for half in (0, 4, 1, 5), (2, 6, 3, 7):
        upper, lower = mix(rows[0], rows[1], *half), mix(rows[2], rows[3], *half)
        columns += [mix(upper, lower, 0, 1, 4, 5), mix(upper, lower, 2, 3, 6, 7)]
    return columns


def _row_starts(builder: Any, first: Any, stride: Any, n_rows: Any) -> list[Any]:
    """LANES row addresses. Those past `n_rows` repeat the first, so that all are valid."""
    starts = []
    for row in range(LANES):
        exists = builder.icmp_signed("<", I64(row), n_rows)
        offset = builder.select(exists, builder.mul(stride, I64(row)), I64(0))
        starts.append(builder.gep(first, [offset]))
    return starts


@intrinsic
def load_columns(_: Any, pointer: Any, stride: Any, rows: Any, count: Any) -> Any:
    """The first `count` of TILE columns of up to LANES rows: a vector a column, a lane a row."""
    result = types.UniTuple(Vector(pointer.computes_in), TILE)

    @emits(result, pointer, types.intp, types.intp, types.intp)
    def emit(context: Any, builder: Any, first: Any, step: Any, n_rows: Any, n: Any) -> Any:
        starts = _row_starts(builder, first, step, n_rows)
        loaded = [_load(builder, at, pointer.dtype, n, TILE) for at in starts]
        squares = [_concatenate(builder, loaded[row::TILE]) for row in range(TILE)]
        return context.make_tuple(builder, result, _transpose_squares(builder, squares))

    return emit


@intrinsic
def store_columns(_: Any, pointer: Any, stride: Any, rows: Any, count: Any, columns: Any) -> Any:
    """The reverse of `load_columns`."""

    @emits(types.none, pointer, types.intp, types.intp, types.intp, columns)
    def emit(context: Any, builder: Any, first: Any, step: Any, n_rows: Any, n: Any, v: Any) -> Any:
        tile = _concatenate(builder, cgutils.unpack_tuple(builder, v))
        order = [at // TILE + at % TILE * LANES for at in range(LANES * TILE)]
        tile = builder.shuffle_vector(tile, tile, lane_numbers(order))
        # Last row first: the real first row then overwrites the lanes that stood in for it.
        for row, start in reversed(list(enumerate(_row_starts(builder, first, step, n_rows)))):
            order = list(range(row * TILE, (row + 1) * TILE))
            piece = builder.shuffle_vector(tile, tile, lane_numbers(order))
            _store(builder, start, pointer.dtype, piece, n)

    return emit
