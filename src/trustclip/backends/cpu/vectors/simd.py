"""Explicit vectors for Numba kernels.

Numba has no vector maths library and will not vectorise across rows, so kernels say what they
want: a `Vector` is an LLVM vector, which becomes AVX-512, AVX2 or NEON code. A scalar that meets
a vector takes the vector's type, so Python literals do not promote float32.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()
HAS_AVX512 = "+avx512f" in _FEATURES
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or "+neon" in _FEATURES
LANES = 16 if HAS_AVX512 else 8
# NEON and SSE have no masked loads or stores. LLVM makes a branch for each lane of one.
HAS_MASKS = "+avx" in _FEATURES
_TRIPLE = llvmlite.binding.get_process_triple()
IS_X86, IS_ARM = _TRIPLE.startswith("x86"), _TRIPLE.startswith(("aarch64", "arm64"))
N_REGISTERS = 16 if IS_X86 and not HAS_AVX512 else 32
REGISTER_LANES = LANES if HAS_MASKS else 4

I32, I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    """Numba's type for `lanes` numbers that are computed together."""

    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Lays a `Vector` out as an LLVM vector."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def emits(result: Any, *arguments: Any) -> Callable[..., Any]:
    """Turn `emit(context, builder, *values)` into what an `@intrinsic` returns."""

    def wrap(emit: Callable[..., Any]) -> Any:
        return result(*arguments), lambda context, builder, _, values: emit(
            context, builder, *values
        )

    return wrap


def constant(vector_type: Any, value: float) -> Any:
    return ir.Constant(vector_type, [value] * vector_type.count)


def lane_numbers(lanes: list[int]) -> Any:
    return ir.Constant(ir.VectorType(I32, len(lanes)), lanes)


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, lane_numbers([0] * lanes))


def call_llvm(builder: Any, name: str, result: Any, arguments: list[Any], **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def suffix(vector_type: Any) -> str:
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


def _common_vector(*kinds: Any) -> Any:
    vectors = {kind for kind in kinds if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _define_operator(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        vector = _common_vector(left, right)
        return Vector(types.boolean, vector.lanes) if vector and compares else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _common_vector(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, *pair, vector) for pair in pairs))

    type_callable(function)(lambda context: typer)
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *kinds)(lower)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, *values: getattr(builder, instruction)(*values, flags=["contract"])


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


for _name, _code in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define_operator(getattr(operator, _name), _arithmetic(_code))
    _define_operator(getattr(operator, "i" + _name), _arithmetic(_code))
for _name, _code in ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "=="):
    _define_operator(getattr(operator, _name), _comparison(_code), compares=True)
_define_operator(operator.and_, ir.IRBuilder.and_)
_define_operator(operator.or_, ir.IRBuilder.or_)


@intrinsic
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    vector = _common_vector(yes, no) or Vector(types.float64, condition.lanes)

    @emits(vector, condition, yes, no)
    def emit(context: Any, builder: Any, test: Any, first: Any, second: Any) -> Any:
        first = as_vector(context, builder, first, yes, vector)
        return builder.select(test, first, as_vector(context, builder, second, no, vector))

    return emit


@intrinsic
def like(_: Any, model: Any, value: Any) -> Any:
    """`value`, a scalar or a vector of floats or bytes, as a vector of `model`'s type."""

    @emits(model, model, value)
    def emit(context: Any, builder: Any, target: Any, source: Any) -> Any:
        if isinstance(value, Vector) and value.dtype == types.uint8:
            return builder.uitofp(source, target.type)
        source = as_vector(context, builder, source, value, model)
        return convert(builder, source, target.type)

    return emit


@intrinsic
def doubles(_: Any, value: Any) -> Any:
    """`value`, a scalar or a vector, as a float64 vector."""
    vector = Vector(types.float64)

    @emits(vector, value)
    def emit(context: Any, builder: Any, source: Any) -> Any:
        source = as_vector(context, builder, source, value, vector)
        return convert(builder, source, context.get_value_type(vector))

    return emit


def convert(builder: Any, value: Any, target: Any) -> Any:
    if value.type == target:
        return value
    if isinstance(value.type.element, ir.IntType):
        return builder.sitofp(value, target)
    widens = isinstance(target.element, ir.DoubleType)
    return builder.fpext(value, target) if widens else builder.fptrunc(value, target)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return emits(vector.dtype, vector, types.intp)(
        lambda context, builder, value, position: builder.extract_element(value, position)
    )


@intrinsic
def with_lane(_: Any, vector: Any, index: Any, scalar: Any) -> Any:
    return emits(vector, vector, types.intp, vector.dtype)(
        lambda context, builder, value, position, new: builder.insert_element(value, new, position)
    )


def lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    count = builder.select(builder.icmp_signed("<", count, I64(lanes)), count, I64(lanes))
    limit = splat(builder, builder.trunc(count, I32), lanes)
    return builder.icmp_signed("<", lane_numbers(list(range(lanes))), limit)


@intrinsic
def first_lanes(_: Any, count: Any) -> Any:
    """A mask of the first `count` lanes."""
    return emits(Vector(types.boolean), types.intp)(
        lambda context, builder, value: lanes_below(builder, value, LANES)
    )


def _reduction(combine: Callable[..., Any]) -> Any:
    """Fold a vector in halves: a fixed order, so results do not depend on the optimiser."""

    def reduce(_: Any, vector: Any) -> Any:
        @emits(vector.dtype, vector)
        def emit(context: Any, builder: Any, value: Any) -> Any:
            while (half := value.type.count // 2) > 0:
                low, high = (
                    builder.shuffle_vector(value, value, lane_numbers([*range(at, at + half)]))
                    for at in (0, half)
                )
                value = combine(builder, low, high)
            return builder.extract_element(value, I32(0))

        return emit

    return intrinsic(reduce)


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
