"""An LSTM over (steps, rows) of inputs, and its backward pass through time. Gates are as in torch:

    i, f, g, o = x Wx + bx + h Wh + bh          sigmoid for i, f and o, and tanh for g
    c' = f c + i g,   h' = o tanh(c')

    parameters, gradients   | Wx (inputs, 4H) | bx | Wh (H, 4H) | bh |
    a row of `memory`       | h | c |
    a row of `kept`         | i | f | g | o | h | c | tanh(c') |      h and c as the step read them

Where `starts` is set, the step reads zeros for h and c, and no gradient goes further back.
"""

from typing import Any

from trustclip.backends.cpu.jit import inlined, kernel
from trustclip.backends.cpu.networks.product import product
from trustclip.backends.cpu.softmax import to_columns
from trustclip.backends.cpu.vectors.memory import TILE, address, load, scratch, store
from trustclip.backends.cpu.vectors.simd import LANES
from trustclip.backends.cpu.vectors.vector_math import tanh
from trustclip.backends.tensors import Array

INPUT, FORGET, CELL, OUTPUT, OLD_H, OLD_C, SQUASHED = range(7)
KEPT_BLOCKS = 7


def workspace_size(n_steps: int, n_rows: int, size: int, n_grad_inputs: int) -> int:
    """Room for the gates' gradients, those carried back a step, and a weight transposed."""
    transposed = (max(size, n_grad_inputs) + LANES) * (4 * size + TILE)
    return (4 * n_steps + 2) * n_rows * size + transposed


@inlined
def _put(target: Any, values: Any, count: int) -> None:
    # A masked store is slow on some processors, even with every lane set.
    if count >= LANES:
        store(target, values, LANES)
    else:
        store(target, values, count)


@inlined
def _sigmoid(x: Any) -> Any:
    return tanh(x * 0.5) * 0.5 + 0.5


@kernel
def lstm_forward(
    parameters: Array,
    inputs: Array,
    starts: Array,
    n_rows: int,
    memory: Array,
    kept: Array,
    outputs: Array,
) -> None:
    """Each step has `n_rows` of `inputs` and of `starts`. Updates `memory`."""
    n_steps, n_in, size = len(inputs) // n_rows, inputs.shape[1], outputs.shape[1]
    width, stride = 4 * size, KEPT_BLOCKS * size
    wx = address(parameters)
    bx, wh = wx + n_in * width, wx + (n_in + 1) * width
    bh, shape = wh + size * width, (n_steps * n_rows, n_in, width)
    product((address(inputs), n_in, 1), (wx, width), (address(kept), stride), (bx, 0, True), shape)

    for step in range(n_steps):
        gates = address(kept) + step * n_rows * stride
        for row in range(n_rows):
            state, old = address(memory[row]), gates + (row * stride + OLD_H * size)
            is_start = starts[step * n_rows + row]
            for at in range(0, 2 * size, LANES):
                count = 2 * size - at
                _put(old + at, load(state + at, 0 if is_start else count), count)
        h = (gates + OLD_H * size, stride, 1)
        product(h, (wh, width), (gates, stride), (gates, stride, True), (n_rows, size, width))

        for row in range(n_rows):
            for at in range(0, size, LANES):
                own, bias, n = gates + (row * stride + at), bh + at, size - at
                i = _sigmoid(load(own + INPUT * size, n) + load(bias + INPUT * size, n))
                f = _sigmoid(load(own + FORGET * size, n) + load(bias + FORGET * size, n))
                g = tanh(load(own + CELL * size, n) + load(bias + CELL * size, n))
                o = _sigmoid(load(own + OUTPUT * size, n) + load(bias + OUTPUT * size, n))
                c = f * load(own + OLD_C * size, n) + i * g
                squashed = tanh(c)
                _put(own + INPUT * size, i, n)
                _put(own + FORGET * size, f, n)
                _put(own + CELL * size, g, n)
                _put(own + OUTPUT * size, o, n)
                _put(own + SQUASHED * size, squashed, n)
                _put(address(memory[row]) + at, o * squashed, n)
                _put(address(memory[row]) + (size + at), c, n)
                _put(address(outputs[step * n_rows + row]) + at, o * squashed, n)


@kernel
def lstm_backward(
    parameters: Array,
    inputs: Array,
    starts: Array,
    n_rows: int,
    kept: Array,
    grad_outputs: Array,
    gradients: Array,
    grad_inputs: Array,
    workspace: Array,
) -> None:
    """Overwrite `gradients`, and `grad_inputs` unless it is empty. The first memory gets none."""
    n_steps, n_in, size = len(inputs) // n_rows, inputs.shape[1], grad_outputs.shape[1]
    width, stride, n_all = 4 * size, KEPT_BLOCKS * size, n_steps * n_rows
    grad_gates, padded = address(workspace), -(-size // LANES) * LANES
    later_h = grad_gates + n_all * width
    later_c, flipped = later_h + n_rows * size, later_h + 2 * n_rows * size
    wh = address(parameters) + (n_in + 1) * width
    for row in range(0, size, LANES):
        to_columns(wh + row * width, width, size - row, width, flipped + row, padded)

    for steps_back in range(n_steps):
        step = n_steps - 1 - steps_back
        for row in range(n_rows):
            cell = step * n_rows + row
            goes_on = steps_back > 0 and not starts[cell + n_rows]
            for at in range(0, size, LANES):
                own, n, carried = address(kept) + (cell * stride + at), size - at, row * size + at
                i, f = load(own + INPUT * size, n), load(own + FORGET * size, n)
                g, o = load(own + CELL * size, n), load(own + OUTPUT * size, n)
                old_c, squashed = load(own + OLD_C * size, n), load(own + SQUASHED * size, n)
                dh = load(address(grad_outputs[cell]) + at, n)
                dh += load(later_h + carried, n if goes_on else 0)
                dc = dh * o * (1.0 - squashed * squashed)
                dc += load(later_c + carried, n if goes_on else 0)
                grad = grad_gates + (cell * width + at)
                _put(grad + INPUT * size, dc * g * i * (1.0 - i), n)
                _put(grad + FORGET * size, dc * old_c * f * (1.0 - f), n)
                _put(grad + CELL * size, dc * i * (1.0 - g * g), n)
                _put(grad + OUTPUT * size, dh * squashed * o * (1.0 - o), n)
                _put(later_c + carried, dc * f, n)
        if step > 0:
            own_gates, shape = (grad_gates + step * n_rows * width, width, 1), (n_rows, width, size)
            product(own_gates, (flipped, padded), (later_h, size), (later_h, 0, False), shape)

    one, by_gates = scratch(grad_gates, 1), (grad_gates, width)
    one[0] = 1.0
    dwx = address(gradients)
    dbx, dwh, unused = dwx + n_in * width, dwx + (n_in + 1) * width, (dwx, 0, False)
    product((address(inputs), 1, n_in), by_gates, (dwx, width), unused, (n_in, n_all, width))
    old_h = (address(kept) + OLD_H * size, 1, stride)
    product(old_h, by_gates, (dwh, width), unused, (size, n_all, width))
    product((one, 0, 0), by_gates, (dbx, 0), unused, (1, n_all, width))
    for at in range(width):
        dwh[size * width + at] = dbx[at]

    if len(grad_inputs):
        wx, padded = address(parameters), -(-n_in // LANES) * LANES
        for row in range(0, n_in, LANES):
            to_columns(wx + row * width, width, n_in - row, width, flipped + row, padded)
        dx, shape = (address(grad_inputs), n_in), (n_all, width, n_in)
        product((grad_gates, width, 1), (flipped, padded), dx, unused, shape)
