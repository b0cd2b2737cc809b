"""A CNN's backward pass. With x a layer's patches, one to a row, and y = relu(x W + b):

    dz = dy where y > 0,    dW = x' dz,    db = the sum of dz's rows,    dx = dz W'

Patches overlap, so each one's dx is added to the image's. As in `forward.py`, each kernel does one
thread's part. Given at least one row, they overwrite their part of `gradients`.
"""

from typing import Any

from trustclip.backends.cpu.jit import inlined, kernel, outlined
from trustclip.backends.cpu.networks.convolution.forward import read_images
from trustclip.backends.cpu.networks.convolution.product import (
    ADD,
    OVERWRITE,
    PANEL,
    TILE_PANELS,
    gathered_product,
)
from trustclip.backends.cpu.softmax import to_columns
from trustclip.backends.cpu.vectors.memory import address, load_like, store, zeros
from trustclip.backends.cpu.vectors.simd import LANES, where
from trustclip.backends.tensors import Array

_DEPTH = 256 // TILE_PANELS  # this many pixels' dz fill half of the first-level cache


@inlined
def _clear(values: Any, size: int) -> None:
    for at in range(0, size, PANEL):
        store(values + at, zeros(values, PANEL), PANEL)


@outlined
def _through_relu(layer: Any, offsets: Any, y: Any, dy: Any, dz: Any, db: Any, n_rows: int) -> None:
    """Write dz, in panels, and add to db."""
    places = offsets + layer.places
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
    layer: Any, offsets: Any, x: Any, dz: Any, dw: Any, n_rows: int, entries: Any, adds: bool
) -> None:
    """`entries` is (first, stop) of a patch's, which are the rows of dW."""
    (first, stop), n_pixels = entries, n_rows * layer.n_pixels
    for pixel in range(0, n_pixels, _DEPTH):
        gathered_product(
            (x, offsets + (layer.patch + first), offsets + (layer.corners + pixel)),
            (dz + pixel * PANEL, layer.grad_stride),
            (dw, offsets + (layer.lines + first), layer.patch_size * PANEL),
            (stop - first, min(_DEPTH, n_pixels - pixel), layer.n_panels),
            ADD if adds or pixel else OVERWRITE,
            dw,
        )


@outlined
def _to_inputs(
    layer: Any, offsets: Any, w: Any, dz: Any, dx: Any, n_rows: int, entries: Any, transposed: Any
) -> None:
    """Add to dx, or with a single patch overwrite what that covers.

    W is transposed a tile's width at a time, so no copy of it leaves the cache.
    """
    patch, depth = offsets + layer.patch, layer.n_panels * PANEL
    for entry in range(entries[0], entries[1], TILE_PANELS * PANEL):
        width = min(TILE_PANELS * PANEL, entries[1] - entry)
        for panel in range(layer.n_panels):
            for at in range(0, width, LANES):
                source = w + (panel * layer.patch_size + entry + at) * PANEL
                target = transposed + ((at // PANEL * depth + panel * PANEL) * PANEL + at % PANEL)
                to_columns(source, PANEL, LANES, PANEL, target, PANEL)
        # A tile has two panels at most, and the second may be in the patch's next line.
        to_second = patch[entry + width - PANEL] - patch[entry]
        gathered_product(
            (dz, offsets + layer.lines, offsets + layer.grad_channels),
            (transposed, depth * PANEL),
            (dx + patch[entry], offsets + layer.corners, to_second),
            (n_rows * layer.n_pixels, depth, width // PANEL),
            ADD if layer.n_pixels > 1 else OVERWRITE,
            dx,
        )


@kernel
def dense_bias(
    cnn: Any, outputs: Array, grad_outputs: Array, grad_sums: Array, gradients: Array
) -> None:
    """Write the dense layer's db, and its dz to `grad_sums`."""
    layer, y, dy = cnn[1][-1], address(outputs), address(grad_outputs)
    db = address(gradients) + layer.bias
    _clear(db, layer.n_panels * PANEL)
    _through_relu(layer, address(cnn[2]), y, dy, address(grad_sums), db, len(outputs))


@kernel
def dense_backward(
    cnn: Any,
    kept: Array,
    grad_sums: Array,
    grad_kept: Array,
    gradients: Array,
    workspace: Array,
    entries: tuple[int, int],
) -> None:
    """Write dW and dx for some of the dense layer's inputs: (first, stop), in whole panels."""
    network, layers, offsets, parameters = cnn[0][0], cnn[1], address(cnn[2]), address(cnn[3])
    layer, below, dz = layers[-1], layers[-2].output, address(grad_sums)
    x, dx = address(kept) + below, address(grad_kept) + below
    w, dw = parameters + layer.weight, address(gradients) + layer.weight
    entries = entries[0], min(entries[1], layer.patch_size)
    transposed = address(workspace) + network.transposed
    _to_weights(layer, offsets, x, dz, dw, len(kept), entries, False)
    _to_inputs(layer, offsets, w, dz, dx, len(kept), entries, transposed)


@kernel
def convolutions_backward(
    cnn: Any,
    inputs: Array,
    rows: Array,
    kept: Array,
    grad_kept: Array,
    gradients: Array,
    workspace: Array,
) -> None:
    """From the last convolution's dy, in `grad_kept`. The inputs get no gradient."""
    network, layers, offsets, parameters = cnn[0][0], cnn[1], address(cnn[2]), address(cnn[3])
    images, grads, width = address(workspace), address(gradients), kept.shape[1]
    dz, transposed = images + network.grad_sums, images + network.transposed
    source, last = (address(inputs), inputs.shape[1]), len(layers) - 2
    for index in range(last + 1):
        _clear(grads + layers[index].bias, layers[index].n_panels * PANEL)
    for first in range(0, len(rows), network.block_rows):
        n, block = min(network.block_rows, len(rows) - first), address(kept) + first * width
        read_images(network, offsets, source, address(rows) + first, n, images)
        dy = address(grad_kept) + (first * width + layers[last].output)
        for index in range(last, -1, -1):
            layer, below = layers[index], layers[max(index - 1, 0)]
            x, entries = block + below.output if index else images, (0, layer.patch_size)
            _through_relu(layer, offsets, block + layer.output, dy, dz, grads + layer.bias, n)
            _to_weights(layer, offsets, x, dz, grads + layer.weight, n, entries, first > 0)
            if index:
                dy = images + (network.grad_kept + below.output)
                for row in range(n):
                    _clear(dy + row * width, below.output_size)
                w = parameters + layer.weight
                _to_inputs(layer, offsets, w, dz, dy, n, entries, transposed)
