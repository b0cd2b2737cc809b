"""The matrix product of a convolution, which finds its operands through tables of offsets.

    C[c_rows[i] + j * c_stride + lane]  =  sum over k of  A[a_rows[i] + a_steps[k]] * B[j, k, lane]

So an image's patches are read where they lie, and are never copied out as rows of a matrix. B is in
panels, j, whose rows are one cache line each. An entry of C adds its terms in the order of k
whatever its tile, so a row's result does not depend on the rows beside it.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from trustclip.backends.cpu.jit import inlined, outlined
from trustclip.backends.cpu.vectors.memory import load_like, store
from trustclip.backends.cpu.vectors.simd import HAS_AVX512, I64, Vector, emits, splat, where

PANEL = 16
# A tile fills 16 of AVX-512's 32 registers, or 12 of AVX2's 16. More rows would need more
# registers for their addresses than there are.
TILE_ROWS, TILE_PANELS = (8, 2) if HAS_AVX512 else (6, 1)
OVERWRITE, ADD, BIAS_AND_RELU = range(3)
"""What to do with the sums."""


@intrinsic(prefer_literal=True)
def _tile(_: Any, a: Any, n_rows: Any, b: Any, depth: Any, n_panels: Any) -> Any:
    """A tile's sums, panel after panel. Past the last row, that row is done again.

    It is written as LLVM code because Numba cannot keep a variable number of sums in registers.
    """
    vector, panels = Vector(types.float32, PANEL), range(n_panels.literal_value)
    result = types.UniTuple(vector, len(panels) * TILE_ROWS)

    @emits(result, a, types.intp, b, types.intp, n_panels)
    def emit(context: Any, builder: Any, left: Any, n: Any, right: Any, size: Any, _: Any) -> Any:
        def read(pointer: Any, index: Any) -> Any:
            return builder.load(builder.gep(pointer, [index]))

        kind = context.get_value_type(vector)
        values, rows, steps = cgutils.unpack_tuple(builder, left)
        first_panel, stride = cgutils.unpack_tuple(builder, right)
        last, starts = builder.sub(n, I64(1)), []
        for row in map(I64, range(TILE_ROWS)):
            existing = builder.select(builder.icmp_signed("<", row, last), row, last)
            starts.append(builder.gep(values, [read(rows, existing)]))
        sources = [builder.gep(first_panel, [builder.mul(stride, I64(j))]) for j in panels]
        sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in range(result.count)]

        with cgutils.for_range(builder, size) as loop:
            step = read(steps, loop.index)
            lines = [builder.bitcast(source, ir.PointerType(kind)) for source in sources]
            lines = [builder.load(builder.gep(at, [loop.index]), align=4) for at in lines]
            for row, start in enumerate(starts):
                entry = splat(builder, read(start, step), PANEL)
                for line, total in zip(lines, sums[row::TILE_ROWS], strict=True):
                    term = builder.fmul(entry, line, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(total), term, flags=["contract"]), total
                    )
        return context.make_tuple(builder, result, [builder.load(total) for total in sums])

    return emit


@inlined
def _finish(sums: Any, c: Any, n_rows: int, ending: int, bias: Any) -> None:
    values, rows, stride = c
    for panel in range(len(sums) // TILE_ROWS):
        for row in range(TILE_ROWS):
            if row < n_rows:
                target = values + (rows[row] + panel * stride)
                total = sums[panel * TILE_ROWS + row]
                if ending == ADD:
                    total += load_like(total, target, PANEL)
                elif ending == BIAS_AND_RELU:
                    total += load_like(total, bias + panel * PANEL, PANEL)
                    total = where(total < 0.0, 0.0, total)
                store(target, total, PANEL)


@outlined
def gathered_product(a: Any, b: Any, c: Any, shape: Any, ending: int, bias: Any) -> None:
    """`a` is (values, rows, steps), `b` is (values, stride), and `c` is (values, rows, stride).

    The strides are from one panel to the next, and `shape` is (rows, depth, panels).
    """
    n_rows, depth, n_panels = shape
    for panel in range(0, n_panels, TILE_PANELS):
        right, own_bias = (b[0] + panel * b[1], b[1]), bias + panel * PANEL
        for row in range(0, n_rows, TILE_ROWS):
            left, out = (a[0], a[1] + row, a[2]), (c[0] + panel * c[2], c[1] + row, c[2])
            n = n_rows - row
            if panel + TILE_PANELS <= n_panels:
                _finish(_tile(left, n, right, depth, TILE_PANELS), out, n, ending, own_bias)
            else:
                _finish(_tile(left, n, right, depth, 1), out, n, ending, own_bias)
