"""Emits conversions between float32 vectors and half-precision ones, rounding to nearest even.

Numba has no half-precision arrays, so those travel as 16-bit integers: uint16 holds bfloat16 and
int16 holds float16.

              sign  exponent  mantissa  bias
    float32     1      8        23      127
    bfloat16    1      8         7      127    the upper half of a float32
    float16     1      5        10       15
"""

from typing import Any

from llvmlite import ir
from numba.core import types

from trustclip.backends.cpu.vectors.simd import CONVERTS_FLOAT16, I32, constant

BFLOAT16, FLOAT16 = types.uint16, types.int16

_REBIAS = (127 - 15) << 23
_INFINITY, _ONE_HALF = 0x7F80_0000, 0x3F00_0000
_FLOAT16_SMALLEST_NORMAL, _FLOAT16_INFINITY, _FLOAT16_NAN = 0x0400, 0x7C00, 0x7E00


def widen(builder: Any, stored: Any, dtype: Any) -> Any:
    floats, words = _vector_types(stored)
    if dtype == BFLOAT16:
        bits = builder.shl(builder.zext(stored, words), constant(words, 16))
    elif CONVERTS_FLOAT16:
        halves = builder.bitcast(stored, ir.VectorType(ir.HalfType(), floats.count))
        return builder.fpext(halves, floats)
    else:
        bits = _widen_float16(builder, builder.zext(stored, words))
    return builder.bitcast(bits, floats)


def narrow(builder: Any, value: Any, dtype: Any) -> Any:
    floats, words = _vector_types(value)
    stored, bits = ir.VectorType(ir.IntType(16), floats.count), builder.bitcast(value, words)
    if dtype == BFLOAT16:
        is_number = builder.fcmp_ordered("==", value, value)
        unrounded = builder.lshr(bits, constant(words, 16))
        bits = builder.select(is_number, _round_off(builder, bits, 16), unrounded)
    elif CONVERTS_FLOAT16:
        halves = builder.fptrunc(value, ir.VectorType(ir.HalfType(), floats.count))
        return builder.bitcast(halves, stored)
    else:
        bits = _narrow_float16(builder, bits)
    return builder.trunc(bits, stored)


def _vector_types(value: Any) -> tuple[Any, Any]:
    return ir.VectorType(ir.FloatType(), value.type.count), ir.VectorType(I32, value.type.count)


def _round_off(builder: Any, bits: Any, n_bits: int) -> Any:
    """Drop the lowest `n_bits`. A carry into the exponent is the right result."""
    shift = constant(bits.type, n_bits)
    odd = builder.and_(builder.lshr(bits, shift), constant(bits.type, 1))
    just_under_half = constant(bits.type, 2 ** (n_bits - 1) - 1)
    return builder.lshr(builder.add(bits, builder.add(odd, just_under_half)), shift)


# Without an instruction for float16, LLVM calls a runtime function that Numba does not link.


def _widen_float16(builder: Any, bits: Any) -> Any:
    floats, words = _vector_types(bits)
    size = builder.and_(bits, constant(words, 0x7FFF))
    sign = builder.shl(builder.xor(bits, size), constant(words, 16))
    shifted = builder.shl(size, constant(words, 13))
    subnormal = builder.fmul(builder.sitofp(size, floats), constant(floats, 2.0**-24))
    result = builder.select(
        builder.icmp_signed("<", size, constant(words, _FLOAT16_SMALLEST_NORMAL)),
        builder.bitcast(subnormal, words),
        builder.add(shifted, constant(words, _REBIAS)),
    )
    is_finite = builder.icmp_signed("<", size, constant(words, _FLOAT16_INFINITY))
    result = builder.select(is_finite, result, builder.or_(shifted, constant(words, _INFINITY)))
    return builder.or_(result, sign)


def _narrow_float16(builder: Any, bits: Any) -> Any:
    floats, words = _vector_types(bits)
    size = builder.and_(bits, constant(words, 0x7FFF_FFFF))
    sign = builder.lshr(builder.xor(bits, size), constant(words, 16))
    normal = _round_off(builder, builder.sub(size, constant(words, _REBIAS)), 13)
    infinity = constant(words, _FLOAT16_INFINITY)
    normal = builder.select(builder.icmp_signed("<", normal, infinity), normal, infinity)
    # Floats next to 1/2 are 2**-24 apart, as float16's subnormals are, so this sum rounds to one.
    subnormal = builder.fadd(builder.bitcast(size, floats), constant(floats, 0.5))
    subnormal = builder.sub(builder.bitcast(subnormal, words), constant(words, _ONE_HALF))
    smallest_normal = constant(words, _REBIAS + (_FLOAT16_SMALLEST_NORMAL << 13))
    result = builder.select(builder.icmp_signed("<", size, smallest_normal), subnormal, normal)
    is_nan = builder.icmp_signed(">", size, constant(words, _INFINITY))
    return builder.or_(builder.select(is_nan, constant(words, _FLOAT16_NAN), result), sign)
