"""A matrix product for small matrices, C = start + A B, in tiles that stay in registers.

          depth                 n                     n
      +-----------+         +-------+             +-------+
    6 | A[row, k] |    x    | B[k]  | depth   =   | c0..c5| 6
      +-----------+         |  ...  |             +-------+
                            +-------+

For each k, one row of B is loaded as a vector, and six entries of A are spread across vectors. An
entry of C adds its terms in the order of k whatever its tile, so a row's result does not depend on
the rows beside it. Matrices are (pointer, row stride); A also has a column stride, so that it can
be a transpose: one of its two strides is 1.
`start` is (pointer, row stride, whether to use it): with a stride of 0, a bias.
"""

from typing import Any

from trustclip.backends.cpu.jit import inlined, outlined
from trustclip.backends.cpu.softmax import to_columns
from trustclip.backends.cpu.vectors.memory import load_like, scratch, store, zeros
from trustclip.backends.cpu.vectors.simd import HAS_AVX512, LANES, total

# Six rows of a panel fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
PANEL = LANES * (4 if HAS_AVX512 else 2)
_STRIP, _RUN, _THIN = 64, 4 * LANES, 3
# A panel of B this deep fills half of the first-level cache.
_DEPTH = 4096 // PANEL
_PACKED_SIZE = _DEPTH * PANEL


@inlined
def _six_rows(zero: Any, a: Any, b: Any, c: Any, start: Any, shape: Any, copy: Any) -> None:
    """One tile, `n` columns wide. Past the last row, that row is done again.

    `copy` is (where to put the rows of B side by side, whether to).
    """
    rows, depth, n = shape
    r1, r2, r3 = min(1, rows - 1), min(2, rows - 1), min(3, rows - 1)
    r4, r5 = min(4, rows - 1), min(5, rows - 1)
    left, left_row, left_step = a
    initial, initial_row, has_initial = start
    c0 = c1 = c2 = c3 = c4 = c5 = zero
    if has_initial:
        c0 = load_like(zero, initial, n)
        c1 = load_like(zero, initial + r1 * initial_row, n)
        c2 = load_like(zero, initial + r2 * initial_row, n)
        c3 = load_like(zero, initial + r3 * initial_row, n)
        c4 = load_like(zero, initial + r4 * initial_row, n)
        c5 = load_like(zero, initial + r5 * initial_row, n)
    for k in range(depth):
        right, column = load_like(zero, b[0] + k * b[1], n), left + k * left_step
        if copy[1]:
            store(copy[0] + k * n, right, n)
        c0 += column[0] * right
        c1 += column[r1 * left_row] * right
        c2 += column[r2 * left_row] * right
        c3 += column[r3 * left_row] * right
        c4 += column[r4 * left_row] * right
        c5 += column[r5 * left_row] * right
    store(c[0], c0, n)
    store(c[0] + r1 * c[1], c1, n)
    store(c[0] + r2 * c[1], c2, n)
    store(c[0] + r3 * c[1], c3, n)
    store(c[0] + r4 * c[1], c4, n)
    store(c[0] + r5 * c[1], c5, n)


@inlined
def _one_row(zero: Any, a: Any, b: Any, c: Any, start: Any, depth: int, n: int) -> None:
    sums = load_like(zero, start[0], n) if start[2] else zero
    for k in range(depth):
        sums += a[0][k * a[2]] * load_like(zero, b[0] + k * b[1], n)
    store(c[0], sums, n)


@inlined
def _corners(a: Any, c: Any, start: Any, row: int, column: int) -> Any:
    """A, C and `start` as the tile at this row and column sees them."""
    return (
        (a[0] + row * a[1], a[1], a[2]),
        (c[0] + (row * c[1] + column), c[1]),
        (start[0] + (row * start[1] + column), start[1], start[2]),
    )


@outlined
def _tiled_product(a: Any, b: Any, c: Any, start: Any, shape: Any) -> None:
    rows, depth, columns = shape
    packed, column = scratch(c[0], _PACKED_SIZE), 0
    wide, narrow, no_copy = zeros(packed, PANEL), zeros(packed, LANES), (packed, False)
    while column < columns:
        n, right, row = columns - column, (b[0] + column, b[1]), 0
        while row < rows:
            left, out, first = _corners(a, c, start, row, column)
            rest, taken = rows - row, 6
            if n < PANEL:
                _six_rows(narrow, left, right, out, first, (rest, depth, n), no_copy)
            elif right[1] > _STRIP and rest > 12:
                # Rows of B that lie far apart would compete for the same few lines of the cache.
                _six_rows(wide, left, right, out, first, (6, depth, PANEL), (packed, True))
                right = (packed, PANEL)
            elif rest > 8 or 4 < rest < 7:
                _six_rows(wide, left, right, out, first, (rest, depth, PANEL), no_copy)
            else:  # LLVM drops the two rows that are always repeats here
                taken = min(rest, 4)
                _six_rows(wide, left, right, out, first, (taken, depth, PANEL), no_copy)
            row += taken
        column += PANEL if n >= PANEL else LANES


@outlined
def _row_by_row(a: Any, b: Any, c: Any, start: Any, shape: Any) -> None:
    rows, depth, columns = shape
    for row in range(rows):
        column = 0
        while column < columns:
            n, right = columns - column, (b[0] + column, b[1])
            left, out, first = _corners(a, c, start, row, column)
            if n >= _STRIP:
                _one_row(zeros(c[0], _STRIP), left, right, out, first, depth, _STRIP)
            else:
                _one_row(zeros(c[0], LANES), left, right, out, first, depth, n)
            column += _STRIP if n >= _STRIP else LANES


@outlined
def _thin_product(a: Any, b: Any, c: Any, start: Any, shape: Any) -> None:
    """A few columns would leave most lanes idle, so here the vectors run along A instead."""
    rows, depth, columns = shape
    left, left_row, left_step = a
    right, sums = scratch(c[0], _DEPTH), scratch(c[0], _RUN)
    for column in range(columns):
        for k in range(depth):
            right[k] = b[0][k * b[1] + column]
        for first in range(0, rows, _RUN):
            n = min(_RUN, rows - first)
            if left_step == 1:
                for row in range(n):
                    sums[row] = _dot(left + (first + row) * left_row, right, depth)
            elif n == _RUN:  # a constant count needs no masked loads, which can be slow
                store(sums, _weighted_runs(left + first, left_step, right, depth, _RUN), _RUN)
            else:
                store(sums, _weighted_runs(left + first, left_step, right, depth, n), _RUN)
            for row in range(first, first + n):
                initial = start[0][row * start[1] + column] if start[2] else 0.0
                c[0][row * c[1] + column] = initial + sums[row - first]


@inlined
def _weighted_runs(first: Any, stride: int, weights: Any, depth: int, n: int) -> Any:
    sums = zeros(weights, _RUN)
    for k in range(depth):
        sums += weights[k] * load_like(sums, first + k * stride, n)
    return sums


@inlined
def _dot(x: Any, y: Any, size: int) -> Any:
    sums, k = zeros(x, _RUN), 0
    while k + _RUN <= size:
        sums += load_like(sums, x + k, _RUN) * load_like(sums, y + k, _RUN)
        k += _RUN
    if k < size:
        sums += load_like(sums, x + k, size - k) * load_like(sums, y + k, size - k)
    return total(sums)


@outlined
def product(a: Any, b: Any, c: Any, start: Any, shape: Any) -> None:
    """`shape` is (rows, depth, columns)."""
    rows, depth, columns = shape
    for k in range(0, depth, _DEPTH):
        left, right = (a[0] + k * a[2], a[1], a[2]), (b[0] + k * b[1], b[1])
        so_far = (c[0], c[1], True) if k else start
        part = (rows, min(_DEPTH, depth - k), columns)
        if columns <= _THIN:
            _thin_product(left, right, c, so_far, part)
        elif rows <= 2:
            _row_by_row(left, right, c, so_far, part)
        else:
            _tiled_product(left, right, c, so_far, part)


@outlined
def product_by_transpose(a: Any, b: Any, c: Any, shape: Any) -> None:
    """C = A B'. B is transposed a panel at a time, so B' never leaves the first-level cache."""
    rows, depth, columns = shape
    panel = scratch(c[0], _PACKED_SIZE)
    for k in range(0, depth, _DEPTH):
        left, deep = (a[0] + k * a[2], a[1], a[2]), min(_DEPTH, depth - k)
        for column in range(0, columns, PANEL):
            n, out = min(PANEL, columns - column), c[0] + column
            for at in range(0, n, LANES):
                source = b[0] + ((column + at) * b[1] + k)
                to_columns(source, b[1], n - at, deep, panel + at, PANEL)
            right, so_far, part = (panel, PANEL), (out, c[1], k > 0), (rows, deep, n)
            if columns <= _THIN:
                _thin_product(left, right, (out, c[1]), so_far, part)
            else:
                _tiled_product(left, right, (out, c[1]), so_far, part)
