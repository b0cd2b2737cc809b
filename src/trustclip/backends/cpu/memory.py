"""Raw pointers, and vector loads and stores through them. Nothing here checks bounds.

Numba has no half-precision arrays, so those travel as 16-bit integers: uint16 holds bfloat16 and
int16 holds float16. Loads widen both to float32, and stores round back to nearest even.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from trustclip.backends.cpu.simd import (
    I32,
    I64,
    LANES,
    Vector,
    call_llvm,
    constant,
    convert,
    emits,
    lane_numbers,
    lanes_below,
    suffix,
)

_BFLOAT16, _FLOAT16 = types.uint16, types.int16


class Pointer(types.Type):
    """Supports `pointer + elements` and `pointer[index]`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.computes_in = types.float32 if dtype in (_BFLOAT16, _FLOAT16) else dtype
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
def take_ticket(_: Any, counter: Any) -> Any:
    """Atomically take the next number from a counter that threads share."""
    return emits(types.int64, counter)(
        lambda context, builder, value: builder.atomic_rmw("add", value, I64(1), "monotonic")
    )


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start moving a cache line into the second-level cache. Any address is safe."""

    @emits(types.none, pointer)
    def emit(context: Any, builder: Any, value: Any) -> Any:
        arguments = [builder.bitcast(value, cgutils.voidptr_t), I32(0), I32(2), I32(1)]
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return emit


def _load(builder: Any, source: Any, dtype: Any, count: Any, lanes: int) -> Any:
    stored = ir.VectorType(source.type.pointee, lanes)
    mask = lanes_below(builder, count, lanes)
    arguments = [builder.bitcast(source, stored.as_pointer()), I32(1), mask, stored(None)]
    value = call_llvm(builder, f"llvm.masked.load.{suffix(stored)}.p0", stored, arguments)
    floats, words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(I32, lanes)
    if dtype == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, words), constant(words, 16)), floats)
    if dtype == _FLOAT16:
        return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), lanes)), floats)
    return value


def _store(builder: Any, target: Any, dtype: Any, value: Any, count: Any) -> None:
    lanes = value.type.count
    stored = ir.VectorType(target.type.pointee, lanes)
    if dtype in (_BFLOAT16, _FLOAT16):
        value = convert(builder, value, ir.VectorType(ir.FloatType(), lanes))
    if dtype == _BFLOAT16:
        words = ir.VectorType(I32, lanes)
        bits, sixteen = builder.bitcast(value, words), constant(words, 16)
        odd = builder.and_(builder.lshr(bits, sixteen), constant(words, 1))
        rounded = builder.add(bits, builder.add(odd, constant(words, 0x7FFF)))
        rounded = builder.select(builder.fcmp_ordered("==", value, value), rounded, bits)
        value = builder.trunc(builder.lshr(rounded, sixteen), stored)
    elif dtype == _FLOAT16:
        value = builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), lanes)), stored)
    arguments = [
        convert(builder, value, stored),
        builder.bitcast(target, stored.as_pointer()),
        I32(1),
        lanes_below(builder, count, lanes),
    ]
    call_llvm(builder, f"llvm.masked.store.{suffix(stored)}.p0", ir.VoidType(), arguments)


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


@intrinsic
def transpose_tile(
    _: Any, source: Any, source_stride: Any, target: Any, target_stride: Any, rows: Any, columns: Any
) -> Any:
    """Write the transpose of a tile of up to LANES x LANES values, shuffled in registers."""

    @emits(types.none, source, types.intp, target, types.intp, types.intp, types.intp)
    def emit(context: Any, builder: Any, *values: Any) -> Any:
        read, read_stride, write, write_stride, n_rows, n_columns = values

        def line(start: Any, stride: Any, index: int) -> Any:
            return builder.gep(start, [builder.mul(stride, I64(index))])

        # Lines past the last repeat the first, so that every address is valid.
        lines = []
        for index in range(LANES):
            exists = builder.icmp_signed("<", I64(index), n_rows)
            start = builder.select(exists, line(read, read_stride, index), read)
            lines.append(_load(builder, start, source.dtype, n_columns, LANES))
        # Interleaving line i with line i + LANES / 2, log2(LANES) times, is a transposition.
        half = LANES // 2
        zips = [[at + n // 2 + n % 2 * LANES for n in range(LANES)] for at in (0, half)]
        for _ in range(half.bit_length()):
            lines = [
                builder.shuffle_vector(lines[index], lines[index + half], lane_numbers(order))
                for index in range(half)
                for order in zips
            ]
        done = builder.append_basic_block()
        for index, value in enumerate(lines):
            more = builder.append_basic_block()
            builder.cbranch(builder.icmp_signed("<", I64(index), n_columns), more, done)
            builder.position_at_end(more)
            _store(builder, line(write, write_stride, index), target.dtype, value, n_rows)
        builder.branch(done)
        builder.position_at_end(done)

    return emit
