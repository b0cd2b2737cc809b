"""Forward and backward passes of a CNN, on one thread. `plan.py` says where everything lies.

With x a layer's patches, one to a row, and y = relu(x W + b):

    dz = dy where y > 0,    dW = x' dz,    db = the sum of dz's rows,    dx = dz W'

Patches overlap, so each one's dx is added to the image's. The CNN reads inputs[rows] where they
lie, as bytes or floats. A row's output does not depend on the rows that share its batch.
"""

from typing import Any

from trustclip.backends.cpu.convolution.plan import GROUP_ROWS
from trustclip.backends.cpu.convolution.product import (
    ADD,
    BIAS_AND_RELU,
    OVERWRITE,
    PANEL,
    TILE_PANELS,
    gathered_product,
)
from trustclip.backends.cpu.jit import inlined, kernel, outlined
from trustclip.backends.cpu.memory import address, load_like, store, zeros
from trustclip.backends.cpu.simd import LANES, like, where
from trustclip.backends.cpu.softmax import to_columns
from trustclip.backends.tensors import Array

_READ = 8  # values at a time, so that the short lines of small images are vectors too
_DEPTH = 256 // TILE_PANELS  # this many pixels' dz fill half of the first-level cache


@outlined
def _read_images(
    network: Any, offsets: Any, inputs: Any, rows: Any, n_rows: int, images: Any
) -> None:
    """`inputs` is (values, row stride)."""
    length, scale, floats = network.run_length, network.scale, zeros(images, _READ)
    for row in range(n_rows):
        for run in range(network.n_runs):
            source = inputs[0] + (rows[row] * inputs[1] + offsets[network.run_sources + run])
            target = images + (row * network.image_size + offsets[network.run_targets + run])
            if length < _READ:
                for at in range(length):
                    target[at] = source[at] * scale
                continue
            for start in range(0, length, _READ):
                at = min(start, length - _READ)  # the last vector overlaps the one before it
                values = like(floats, load_like(floats, source + at, _READ))
                store(target + at, values * scale, _READ)


@outlined
def _convolve(layer: Any, offsets: Any, parameters: Any, x: Any, y: Any, n_rows: int) -> None:
    gathered_product(
        (x, offsets + layer.corners, offsets + layer.patch),
        (parameters + layer.weight, layer.patch_size * PANEL),
        (y, offsets + layer.places, PANEL),
        (n_rows * layer.n_pixels, layer.patch_size, layer.n_panels),
        BIAS_AND_RELU,
        parameters + layer.bias,
    )


@kernel
def cnn_forward(
    networks: Array,
    layers: Array,
    tables: Array,
    parameters: Array,
    inputs: Array,
    rows: Array,
    kept: Array,
    outputs: Array,
    workspace: Array,
) -> None:
    """If no backward pass follows, `kept` needs no more than GROUP_ROWS rows."""
    network, offsets, last = networks[0], address(tables), len(layers) - 1
    weights, images, width = address(parameters), address(workspace), kept.shape[1]
    source = address(inputs), inputs.shape[1]
    for first in range(0, len(rows), GROUP_ROWS):
        n_rows = min(GROUP_ROWS, len(rows) - first)
        group = address(kept) + first % len(kept) * width
        for row in range(0, n_rows, network.block_rows):
            n, x = min(network.block_rows, n_rows - row), images
            _read_images(network, offsets, source, address(rows) + (first + row), n, images)
            for index in range(last):
                y = group + (row * width + layers[index].output)
                _convolve(layers[index], offsets, weights, x, y, n)
                x = y
        x, y = group + layers[last - 1].output, address(outputs) + first * outputs.shape[1]
        _convolve(layers[last], offsets, weights, x, y, n_rows)


@inlined
def _clear(values: Any, size: int) -> None:
    for at in range(0, size, PANEL):
        store(values + at, zeros(values, PANEL), PANEL)


@outlined
def _through_relu(layer: Any, places: Any, y: Any, dy: Any, dz: Any, db: Any, n_rows: int) -> None:
    """Write dz, in panels, and add to db."""
    for panel in range(layer.n_panels):
        total, target = zeros(dz, PANEL), dz + panel * layer.grad_stride
        for pixel in range(n_rows * layer.n_pixels):
            at = places[pixel] + panel * PANEL
            grad = where(load_like(total, y + at, PANEL) > 0.0, load_like(total, dy + at, PANEL), 0)
            store(target + pixel * PANEL, grad, PANEL)
            total += grad
        store(db + panel * PANEL, total + load_like(total, db + panel * PANEL, PANEL), PANEL)


@outlined
def _to_weights(
    layer: Any, offsets: Any, lines: Any, x: Any, dz: Any, dw: Any, n_rows: int, adds: bool
) -> None:
    n_pixels = n_rows * layer.n_pixels
    for pixel in range(0, n_pixels, _DEPTH):
        gathered_product(
            (x, offsets + layer.patch, offsets + (layer.corners + pixel)),
            (dz + pixel * PANEL, layer.grad_stride),
            (dw, lines, layer.patch_size * PANEL),
            (layer.patch_size, min(_DEPTH, n_pixels - pixel), layer.n_panels),
            ADD if adds or pixel else OVERWRITE,
            dw,
        )


@outlined
def _to_inputs(
    layer: Any, offsets: Any, lines: Any, w: Any, dz: Any, dx: Any, n_rows: int, transposed: Any
) -> None:
    """Add to dx. W is transposed a tile's width at a time, so no copy of it leaves the cache."""
    patch, depth = offsets + layer.patch, layer.n_panels * PANEL
    for entry in range(0, layer.patch_size, TILE_PANELS * PANEL):
        width = min(TILE_PANELS * PANEL, layer.patch_size - entry)
        for panel in range(layer.n_panels):
            for at in range(0, width, LANES):
                source = w + (panel * layer.patch_size + entry + at) * PANEL
                target = transposed + ((at // PANEL * depth + panel * PANEL) * PANEL + at % PANEL)
                to_columns(source, PANEL, LANES, PANEL, target, PANEL)
        # A tile has two panels at most, and the second may be in the patch's next line.
        to_second = patch[entry + width - PANEL] - patch[entry]
        gathered_product(
            (dz, lines, offsets + layer.grad_channels),
            (transposed, depth * PANEL),
            (dx + patch[entry], offsets + layer.corners, to_second),
            (n_rows * layer.n_pixels, depth, width // PANEL),
            ADD,
            dx,
        )


@kernel
def cnn_backward(
    networks: Array,
    layers: Array,
    tables: Array,
    parameters: Array,
    inputs: Array,
    rows: Array,
    kept: Array,
    outputs: Array,
    workspace: Array,
    grad_outputs: Array,
    gradients: Array,
) -> None:
    """Overwrite `gradients`. The inputs get none."""
    network, offsets, last = networks[0], address(tables), len(layers) - 1
    weights, grads, width = address(parameters), address(gradients), kept.shape[1]
    images, lines = address(workspace), offsets + network.lines
    dz, transposed = images + network.grad_sums, images + network.transposed
    grad_kept, source = images + network.grad_kept, (address(inputs), inputs.shape[1])
    if len(rows) == 0:
        _clear(grads, len(gradients))
    for index in range(last + 1):
        _clear(grads + layers[index].bias, layers[index].n_panels * PANEL)

    def through_layer(index: int, x: Any, y: Any, dx: Any, dy: Any, n: int, adds: bool) -> None:
        layer = layers[index]
        _through_relu(layer, offsets + layer.places, y, dy, dz, grads + layer.bias, n)
        _to_weights(layer, offsets, lines, x, dz, grads + layer.weight, n, adds)
        if index:
            for row in range(n):
                _clear(dx + row * width, layers[index - 1].output_size)
            _to_inputs(layer, offsets, lines, weights + layer.weight, dz, dx, n, transposed)

    for first in range(0, len(rows), GROUP_ROWS):
        n_rows, group = min(GROUP_ROWS, len(rows) - first), address(kept) + first * width
        below, at = layers[last - 1].output, first * outputs.shape[1]
        y, dy = address(outputs) + at, address(grad_outputs) + at
        through_layer(last, group + below, y, grad_kept + below, dy, n_rows, first > 0)
        for row in range(0, n_rows, network.block_rows):
            n, block = min(network.block_rows, n_rows - row), group + row * width
            _read_images(network, offsets, source, address(rows) + (first + row), n, images)
            y, dy = block + below, grad_kept + (row * width + below)
            for index in range(last - 1, -1, -1):
                # Every block's dx goes in the first rows, which are in the cache.
                start = layers[max(index - 1, 0)].output
                x, dx = block + start if index else images, grad_kept + start
                through_layer(index, x, y, dx, dy, n, first + row > 0)
                y, dy = x, dx
