"""Forward and backward passes of a multilayer perceptron.

`widths` lists the layers' widths from input to output. The flat arrays are laid out like this:

    parameters, gradients   | weight 0 (inputs, outputs) | bias 0 | weight 1 | bias 1 | ...
    hidden[0]               | layer 0's outputs (capacity, width) | layer 1's | ...
    hidden[1]               the same for the activation's slopes, where it keeps them
    workspace               | two blocks of gradients by a layer's inputs

A row's output does not depend on the rows that share its batch.
"""

from collections.abc import Sequence
from typing import Any

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.networks.activations import GELU, STEP, activate, through_activation
from trustclip.backends.cpu.networks.product import product, product_by_transpose
from trustclip.backends.cpu.vectors.memory import address, scratch
from trustclip.backends.tensors import Array, aligned_zeros

# This many rows pass through all the layers at a time, so that they stay in the cache.
# It is a multiple of STEP, and of the rows in a tile of the product.
BLOCK_ROWS = 96


def new_hidden(widths: Sequence[int], activation: int, capacity: int, dtype: Any) -> Array:
    """Room for what a pass over up to `capacity` rows keeps."""
    planes, width = 2 if activation == GELU else 1, sum(widths[1:-1])
    capacity += -capacity % STEP
    return aligned_zeros(planes * capacity * width, dtype).reshape(planes, capacity, width)


def hidden_outputs(widths: Sequence[int], hidden: Array) -> list[Array]:
    """A (capacity, width) view for each hidden layer."""
    capacity, rest, views = hidden.shape[1], hidden[0].ravel(), []
    for width in widths[1:-1]:
        views.append(rest[: capacity * width].reshape(capacity, width))
        rest = rest[capacity * width :]
    return views


def new_workspace(widths: Sequence[int], dtype: Any) -> Array:
    return aligned_zeros(2 * BLOCK_ROWS * max(widths[1:]), dtype)


@kernel
def mlp_forward(
    parameters: Array, widths: Array, activation: int, inputs: Array, hidden: Array, outputs: Array
) -> None:
    n_rows, last = len(inputs), len(widths) - 2
    capacity, to_slopes = hidden.shape[1], hidden.shape[1] * hidden.shape[2]
    for row in range(0, n_rows, BLOCK_ROWS):
        rows = min(BLOCK_ROWS, n_rows - row)
        x, weight, kept = address(inputs) + row * widths[0], address(parameters), address(hidden)
        for layer in range(last + 1):
            n_in, n_out = widths[layer], widths[layer + 1]
            y, bias = (
                (address(outputs) if layer == last else kept) + row * n_out,
                weight + n_in * n_out,
            )
            product((x, n_in, 1), (weight, n_out), (y, n_out), (bias, 0, True), (rows, n_in, n_out))
            if layer < last:
                activate(activation, y, y + to_slopes, rows * n_out)
            x, weight, kept = y, bias + n_out, kept + capacity * n_out


@kernel
def mlp_backward(
    parameters: Array,
    widths: Array,
    activation: int,
    inputs: Array,
    hidden: Array,
    grad_outputs: Array,
    gradients: Array,
    grad_inputs: Array,
    workspace: Array,
) -> None:
    """Overwrite `gradients`, and `grad_inputs` unless it is empty.

    With y = x W + b: dW = x' dy, db is the sum of dy's rows, and dx = dy W'.
    """
    n_rows, last = len(inputs), len(widths) - 2
    capacity, to_slopes = hidden.shape[1], hidden.shape[1] * hidden.shape[2]
    lowest = 0 if len(grad_inputs) else 1  # the lowest layer whose dx is wanted
    one = scratch(address(gradients), 1)
    one[0] = 1.0

    for row in range(0, n_rows, BLOCK_ROWS):
        rows, dy = min(BLOCK_ROWS, n_rows - row), address(grad_outputs) + row * widths[last + 1]
        # These three start at their arrays' ends, and step back a layer at a time.
        dw, weight = address(gradients) + len(gradients), address(parameters) + len(gradients)
        kept = address(hidden) + to_slopes
        for from_top in range(last + 1):
            layer = last - from_top
            n_in, n_out = widths[layer], widths[layer + 1]
            db, dw = dw + -n_out, dw + -(n_in + 1) * n_out
            kept = kept + -capacity * n_in if layer else address(inputs)
            x = kept + row * n_in
            product(
                (x, 1, n_in), (dy, n_out), (dw, n_out), (dw, n_out, row > 0), (n_in, rows, n_out)
            )
            product((one, 0, 0), (dy, n_out), (db, 0), (db, 0, row > 0), (1, rows, n_out))
            if layer < lowest:
                break

            weight = weight + -(n_in + 1) * n_out
            block = address(workspace) + layer % 2 * (len(workspace) // 2)
            dx = block if layer else address(grad_inputs) + row * n_in
            product_by_transpose((dy, n_out, 1), (weight, n_out), (dx, n_in), (rows, n_out, n_in))
            if layer:
                through_activation(activation, x, x + to_slopes, dx, rows * n_in)
            dy = dx
