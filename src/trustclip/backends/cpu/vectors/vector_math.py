"""Elementary functions on vectors, good to a few units in the last place. NaN stays NaN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from trustclip.backends.cpu.vectors.simd import I32, I64, call_llvm, constant, emits, suffix

LN_2, LOG2_E = math.log(2), 1 / math.log(2)

# (2**r - 1) / r on [-1/2, 1/2]: a minimax fit for float32, and Taylor's series for float64.
_EXP2_FLOAT32 = [0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272]
_EXP2_FLOAT64 = [LN_2**n / math.factorial(n) for n in range(1, 13)]


class _Emitter:
    """Emits arithmetic on one float vector type; Python numbers become constants."""

    def __init__(self, builder: Any, floats: Any) -> None:
        self.builder, self.floats = builder, floats
        double = isinstance(floats.element, ir.DoubleType)
        self.bits = ir.VectorType(I64 if double else I32, floats.count)
        self.mantissa, self.bias = (52, 1023) if double else (23, 127)
        self.exp2_series = _EXP2_FLOAT64 if double else _EXP2_FLOAT32

    def vector(self, value: Any) -> Any:
        return value if isinstance(value, ir.Value) else constant(self.floats, float(value))

    def call(self, name: str, *values: Any) -> Any:
        arguments = [self.vector(value) for value in values]
        return call_llvm(self.builder, f"llvm.{name}.{suffix(self.floats)}", self.floats, arguments)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call("fmuladd", a, b, c)

    def add(self, a: Any, b: Any) -> Any:
        return self.builder.fadd(a, self.vector(b))

    def bound(self, value: Any, symbol: str, limit: float) -> Any:
        past = self.builder.fcmp_ordered(symbol, value, self.vector(limit))
        return self.builder.select(past, self.vector(limit), value)

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        if len(coefficients) > 6:
            # Even and odd terms apart: two short chains of dependent steps, not one long one.
            square = self.builder.fmul(x, x)
            even, odd = (self.polynomial(square, coefficients[start::2]) for start in (0, 1))
            return self.fma(odd, x, even)
        result = self.vector(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.fma(result, x, coefficient)
        return result

    def exp2_parts(self, x: Any) -> tuple[Any, Any, Any]:
        """(scale, r, q) with 2**x = scale * (1 + r * q) and scale a power of two."""
        # Adding 1.5 * 2**mantissa rounds x and leaves the biased exponent in the low bits.
        magic = 1.5 * 2**self.mantissa + self.bias
        shifted = self.add(x, magic)
        r = self.builder.fsub(x, self.add(shifted, -magic))
        bits = self.builder.bitcast(shifted, self.bits)
        bits = self.builder.shl(bits, constant(self.bits, self.mantissa))
        return self.builder.bitcast(bits, self.floats), r, self.polynomial(r, self.exp2_series)


def _vector_function(body: Callable[[_Emitter, Any], Any]) -> Any:
    def function(_: Any, vector: Any) -> Any:
        return emits(vector, vector)(
            lambda context, builder, value: body(_Emitter(builder, value.type), value)
        )

    function.__name__, function.__doc__ = body.__name__, body.__doc__
    return intrinsic(function)


@_vector_function
def exp2_floor(emit: _Emitter, x: Any) -> Any:
    """Raise `x` to the finite value at which `exp2` is exactly 0."""
    return emit.bound(x, "<", -emit.bias)


@_vector_function
def exp2_ceiling(emit: _Emitter, x: Any) -> Any:
    """Lower `x` to the value at which `exp2` is infinite."""
    return emit.bound(x, ">", emit.bias + 1)


@_vector_function
def exp2(emit: _Emitter, x: Any) -> Any:
    """2**x, for x between `exp2_floor` and `exp2_ceiling`."""
    scale, r, q = emit.exp2_parts(x)
    return emit.builder.fmul(scale, emit.fma(r, q, 1))


@_vector_function
def tanh(emit: _Emitter, x: Any) -> Any:
    """m / (m + 2) with m = exp(2x) - 1, which keeps its digits near 0."""
    x = emit.builder.fmul(x, emit.vector(2 * LOG2_E))
    scale, r, q = emit.exp2_parts(emit.bound(emit.bound(x, "<", -60), ">", 60))
    m = emit.fma(scale, emit.builder.fmul(r, q), emit.add(scale, -1))
    return emit.builder.fdiv(m, emit.add(m, 2))


@_vector_function
def expm1_below_zero(emit: _Emitter, x: Any) -> Any:
    """exp(min(x, 0)) - 1."""
    x = emit.builder.fmul(x, emit.vector(LOG2_E))
    scale, r, q = emit.exp2_parts(emit.bound(emit.bound(x, "<", -60), ">", 0))
    return emit.fma(scale, emit.builder.fmul(r, q), emit.add(scale, -1))


@_vector_function
def log1p(emit: _Emitter, x: Any) -> Any:
    """log(1 + x) for finite float64 x >= 0: k ln 2 + 2 atanh(s), with 2**k nearest 1 + x."""
    builder, shift = emit.builder, constant(emit.bits, emit.mantissa)
    biased = builder.lshr(builder.bitcast(emit.fma(x, 2**0.5, 2**0.5), emit.bits), shift)
    power = builder.bitcast(builder.shl(biased, shift), emit.floats)
    s = builder.fdiv(builder.fsub(x, emit.add(power, -1)), emit.add(x, emit.add(power, 1)))
    narrowed = builder.trunc(biased, ir.VectorType(I32, emit.floats.count))
    k = emit.add(builder.sitofp(narrowed, emit.floats), -emit.bias)
    series = emit.polynomial(builder.fmul(s, s), [2 / (2 * n + 1) for n in range(10)])
    return emit.fma(k, LN_2, builder.fmul(s, series))


@_vector_function
def sqrt(emit: _Emitter, x: Any) -> Any:
    return emit.call("sqrt", x)


@_vector_function
def magnitude(emit: _Emitter, x: Any) -> Any:
    return emit.call("fabs", x)
