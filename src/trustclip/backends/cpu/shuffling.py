"""NumPy's shuffle, in a third of the time. It takes the same numbers and gives the same order."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.vectors.simd import I32, I64, emits
from trustclip.backends.tensors import Array


@intrinsic
def _next_uint32(_: Any, bit_generator: Any) -> Any:
    """Takes the address of NumPy's `bitgen_t`, which starts: state, next_uint64, next_uint32."""

    @emits(types.int64, types.intp)
    def emit(context: Any, builder: Any, address: Any) -> Any:
        draw = ir.FunctionType(I32, [cgutils.voidptr_t]).as_pointer()
        layout = ir.LiteralStructType([cgutils.voidptr_t, cgutils.voidptr_t, draw])
        members = builder.load(builder.inttoptr(address, layout.as_pointer()))
        state, _, function = cgutils.unpack_tuple(builder, members, 3)
        return builder.zext(builder.call(function, [state]), I64)

    return emit


@kernel
def _shuffle_rows(rows: Array, bit_generator: int) -> None:
    """Fisher and Yates. A draw that is too large is rejected by arithmetic, not by a branch."""
    for number in range(len(rows)):
        row, last, mask = rows[number], rows.shape[1] - 1, 0xFFFF_FFFF
        while last > 0:
            while last > mask >> 1:
                drawn = _next_uint32(bit_generator) & mask
                other = min(drawn, last)
                row[last], row[other] = row[other], row[last]
                last -= drawn <= last
            mask >>= 1


def shuffle_rows(rows: Array, rng: np.random.Generator) -> None:
    """`rng.permuted(rows, axis=1, out=rows)`, for fewer than 2**32 columns."""
    with rng.bit_generator.lock:
        _shuffle_rows(rows, rng.bit_generator.ctypes.bit_generator.value)
