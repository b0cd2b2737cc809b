"""Forward and backward passes of a multilayer perceptron, on a register-blocked matrix product.

`parameters` holds, layer by layer, an (inputs, outputs) weight matrix and then a bias. `sizes`
lists the widths from input to output. `hidden` holds each hidden layer's (rows, width) outputs.
A row's output does not depend on the rows that share its batch.
"""

from itertools import pairwise
from typing import Any

from trustclip.backends.cpu.jit import inlined, kernel, outlined
from trustclip.backends.cpu.memory import TILE, address, load, load_like, store, zeros
from trustclip.backends.cpu.simd import HAS_AVX512, LANES, where
from trustclip.backends.cpu.softmax import to_columns
from trustclip.backends.cpu.vector_math import tanh
from trustclip.backends.tensors import Array

TANH, RELU = range(2)
# Six rows of a panel fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
_PANEL = LANES * (4 if HAS_AVX512 else 2)
_PAIR = 2 * LANES
# This many rows pass through all the layers at a time, so that they stay in the cache.
BLOCK_ROWS = 96
_SPARE_ROWS = TILE - 1  # `to_columns` writes whole tiles


@inlined
def _six_rows(zero: Any, a: Any, b: Any, c: Any, start: Any, rows: int, depth: int, n: int) -> None:
    """One tile of the product, `n` columns wide. Past the last row, that row is done again."""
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


@outlined
def _product(a: Any, b: Any, c: Any, start: Any, shape: Any) -> None:
    """C = start + A B, for `shape` = (rows, depth, columns).

    Each matrix is (pointer, row stride); A adds its column stride, so that it can be a transpose,
    and `start` adds whether to use it. A `start` with a row stride of 0 is a bias.
    """
    rows, depth, columns = shape
    column = 0
    while column < columns:
        wide = columns - column >= _PANEL
        for row in range(0, rows, 6):
            left, right = (a[0] + row * a[1], a[1], a[2]), (b[0] + column, b[1])
            out = (c[0] + (row * c[1] + column), c[1])
            first = (start[0] + (row * start[1] + column), start[1], start[2])
            if wide:
                _six_rows(zeros(c[0], _PANEL), left, right, out, first, rows - row, depth, _PANEL)
            else:
                n = columns - column
                _six_rows(zeros(c[0], LANES), left, right, out, first, rows - row, depth, n)
        column += _PANEL if wide else LANES


@kernel
def mlp_forward(
    parameters: Array, sizes: Array, activation: int, inputs: Array, hidden: Array, outputs: Array
) -> None:
    n_rows, last = len(inputs), len(sizes) - 2
    for row in range(0, n_rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, n_rows - row)
        source, weight, stored = (
            address(inputs) + row * sizes[0],
            address(parameters),
            address(hidden),
        )
        for layer in range(last + 1):
            n_in, n_out = sizes[layer], sizes[layer + 1]
            target = (address(outputs) if layer == last else stored) + row * n_out
            bias, size = weight + n_in * n_out, rows * n_out
            _product(
                (source, n_in, 1),
                (weight, n_out),
                (target, n_out),
                (bias, 0, True),
                (rows, n_in, n_out),
            )
            if layer < last:
                for at in range(0, size, _PAIR):
                    x = load_like(zeros(target, _PAIR), target + at, size - at)
                    x = tanh(x) if activation == TANH else where(x < 0.0, 0.0, x)
                    store(target + at, x, size - at)
            source, weight, stored = target, bias + n_out, stored + n_rows * n_out


@kernel
def mlp_backward(
    parameters: Array,
    sizes: Array,
    activation: int,
    inputs: Array,
    hidden: Array,
    grad_outputs: Array,
    gradients: Array,
    grad_inputs: Array,
    workspace: Array,
) -> None:
    """Overwrite `gradients`, and `grad_inputs` unless it is empty. See `workspace_size`."""
    n_rows, last = len(inputs), len(sizes) - 2
    lowest = 0 if len(grad_inputs) else 1
    widest, weight, transposed, stored = 0, 0, address(workspace), address(hidden)
    for layer in range(last + 1):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        if layer >= lowest:
            padded = -(-n_in // LANES) * LANES
            for row in range(0, n_in, LANES):
                source = address(parameters) + (weight + row * n_out)
                to_columns(source, n_out, n_in - row, n_out, transposed + row, padded)
            transposed = transposed + padded * (n_out + _SPARE_ROWS)
        if layer > 0:
            widest, stored = max(widest, n_in), stored + n_rows * n_in
        weight += (n_in + 1) * n_out

    for row in range(0, n_rows, BLOCK_ROWS):
        rows, delta = min(BLOCK_ROWS, n_rows - row), address(grad_outputs) + row * sizes[last + 1]
        grad, flipped, below = address(gradients) + weight, transposed, stored
        for step in range(last + 1):
            layer = last - step
            n_in, n_out = sizes[layer], sizes[layer + 1]
            grad_bias, grad = grad + -n_out, grad + -(n_in + 1) * n_out
            below = below + -n_rows * n_in if layer else address(inputs)
            x = below + row * n_in
            _product(
                (x, 1, n_in),
                (delta, n_out),
                (grad, n_out),
                (grad, n_out, row > 0),
                (n_in, rows, n_out),
            )
            for at in range(0, n_out, _PANEL):
                sums = load_like(zeros(grad, _PANEL), grad_bias + at, n_out - at if row else 0)
                for each in range(rows):
                    sums += load_like(sums, delta + (each * n_out + at), n_out - at)
                store(grad_bias + at, sums, n_out - at)
            if layer < lowest:
                break

            padded = -(-n_in // LANES) * LANES
            flipped, size = flipped + -padded * (n_out + _SPARE_ROWS), rows * n_in
            target = transposed + layer % 2 * BLOCK_ROWS * widest
            target = target if layer else address(grad_inputs) + row * n_in
            _product(
                (delta, n_out, 1),
                (flipped, padded),
                (target, n_in),
                (x, 0, False),
                (rows, n_out, n_in),
            )
            for at in range(0, size if layer else 0, LANES):
                y, dy = load(x + at, size - at), load(target + at, size - at)
                dy = dy * (1.0 - y * y) if activation == TANH else where(y > 0.0, dy, 0.0)
                store(target + at, dy, size - at)
            delta = target


def workspace_size(sizes: tuple[int, ...]) -> int:
    """Room for `mlp_backward`: every transposed weight, padded, and two blocks of gradients."""
    weights = sum((n_in + LANES) * (n_out + _SPARE_ROWS) for n_in, n_out in pairwise(sizes))
    return weights + 2 * BLOCK_ROWS * max(sizes[1:])
