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
from trustclip.backends.cpu.vectors.memory import load_like, load_within, scratch, store, zeros
from trustclip.backends.cpu.vectors.simd import (
    HAS_AVX512,
    HAS_MASKS,
    LANES,
    N_REGISTERS,
    REGISTER_LANES,
    total,
)

# Six rows of a panel fill three quarters of the registers.
PANEL = N_REGISTERS // 8 * REGISTER_LANES
_HALF_PANEL = PANEL // 2
# One row's sums are enough to keep the multipliers busy, and leave as many registers for B.
_STRIP = min(64, 8 * REGISTER_LANES)
_HALF_STRIP = _STRIP // 2
# A panel of B this deep fills half of the first-level cache.
_DEPTH = 64 if HAS_AVX512 else 256
_PACKED_SIZE = _DEPTH * max(PANEL, LANES)
_FAR_APART = 64
# Products with so few columns add up in runs, so `_RUN` and `_DEPTH` decide how they round.
_THIN, _RUN = 3, 4 * LANES
_THIN_SIZE, _THIN_SUMS = _THIN * _DEPTH + _RUN, _THIN * _STRIP


@inlined
def _row_of_b(model: Any, source: Any, n: int) -> Any:
    return load_like(model, source, n if HAS_MASKS else _STRIP)


@outlined
def _padded(b: Any, depth: int, n: int, space: Any) -> Any:
    """B, which has `n` columns left. Without masks, its rows must be at least whole vectors."""
    if HAS_MASKS or n >= LANES:
        return b
    for k in range(depth):
        row = load_within(zeros(space, LANES), b[0] + k * b[1], n, (depth - 1 - k) * b[1] + n)
        store(space + k * LANES, row, LANES)
    return space, LANES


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
        right, column = _row_of_b(zero, b[0] + k * b[1], n), left + k * left_step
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
        sums += a[0][k * a[2]] * _row_of_b(zero, b[0] + k * b[1], n)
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
    wide, half, narrow = zeros(packed, PANEL), zeros(packed, _HALF_PANEL), zeros(packed, LANES)
    no_copy = (packed, False)
    while column < columns:
        n, row = columns - column, 0
        is_half = _HALF_PANEL > LANES and n >= _HALF_PANEL
        right = _padded((b[0] + column, b[1]), depth, n, packed)
        while row < rows:
            left, out, first = _corners(a, c, start, row, column)
            rest, taken = rows - row, 6
            if n < PANEL and is_half:
                _six_rows(half, left, right, out, first, (rest, depth, _HALF_PANEL), no_copy)
            elif n < PANEL:
                _six_rows(narrow, left, right, out, first, (rest, depth, n), no_copy)
            elif right[1] > _FAR_APART and rest > 12:
                # Rows of B that lie far apart would compete for the same few lines of the cache.
                _six_rows(wide, left, right, out, first, (6, depth, PANEL), (packed, True))
                right = (packed, PANEL)
            elif rest > 8 or 4 < rest < 7:
                _six_rows(wide, left, right, out, first, (rest, depth, PANEL), no_copy)
            else:  # LLVM drops the two rows that are always repeats here
                taken = min(rest, 4)
                _six_rows(wide, left, right, out, first, (taken, depth, PANEL), no_copy)
            row += taken
        column += PANEL if n >= PANEL else _HALF_PANEL if is_half else LANES


@outlined
def _row_by_row(a: Any, b: Any, c: Any, start: Any, shape: Any) -> None:
    rows, depth, columns = shape
    packed, column = scratch(c[0], _PACKED_SIZE), 0
    while column < columns:
        n = columns - column
        right = _padded((b[0] + column, b[1]), depth, n, packed)
        for row in range(rows):
            left, out, first = _corners(a, c, start, row, column)
            if n >= _STRIP:
                _one_row(zeros(packed, _STRIP), left, right, out, first, depth, _STRIP)
            elif n >= _HALF_STRIP:
                _one_row(zeros(packed, _HALF_STRIP), left, right, out, first, depth, _HALF_STRIP)
            else:
                _one_row(zeros(packed, LANES), left, right, out, first, depth, n)
        column += _STRIP if n >= _STRIP else _HALF_STRIP if n >= _HALF_STRIP else LANES


@outlined
def _thin_product(a: Any, b: Any, c: Any, start: Any, shape: Any) -> None:
    """A few columns would leave most lanes idle, so here the vectors run along A instead."""
    rows, depth, columns = shape
    left, left_row, left_step = a
    right, sums = scratch(c[0], _THIN_SIZE), scratch(c[0], _THIN_SUMS)
    no_start = (sums, 0, False)
    if left_step == 1:
        for column in range(columns):
            for k in range(depth):
                right[column * depth + k] = b[0][k * b[1] + column]
    for first in range(0, rows, _STRIP):
        # `sums` gets the transpose of these rows of A B.
        n, corner = min(_STRIP, rows - first), left + first * left_row
        if left_step == 1:
            for column in range(columns):
                for row in range(n):
                    x, y = corner + row * left_row, right + column * depth
                    sums[column * n + row] = _dot(x, y, depth, (n - 1 - row) * left_row + depth)
        elif n == 1:
            _row_by_row((corner, 0, left_step), b, (sums, 0), no_start, (1, depth, columns))
        else:
            flipped = (b[0], 1, b[1])
            _row_by_row(flipped, (corner, left_step), (sums, n), no_start, (columns, depth, n))
        for column in range(columns):
            _, out, initial = _corners(a, c, start, first, column)
            own = sums + column * n
            if start[2]:
                for row in range(n):
                    out[0][row * out[1]] = initial[0][row * initial[1]] + own[row]
            else:
                for row in range(n):
                    out[0][row * out[1]] = own[row]


@inlined
def _dot(x: Any, y: Any, size: int, readable: int) -> Any:
    """This may touch `readable` values of `x`, and a run past the end of `y`."""
    sums, k = zeros(x, _RUN), 0
    while k + _RUN <= size:
        sums += load_like(sums, x + k, _RUN) * load_like(sums, y + k, _RUN)
        k += _RUN
    if k < size:
        n = size - k
        sums += load_within(sums, x + k, n, readable - k) * load_within(sums, y + k, n, _RUN)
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
