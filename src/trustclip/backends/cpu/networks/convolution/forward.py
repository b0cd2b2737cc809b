"""A CNN's forward pass: y = relu(x W + b) for each layer, where x has a row for each patch.

Each kernel does one thread's part. `cnn` is (network, layers, offsets, parameters), of which
`tables.py` makes the first three. A row's output does not depend on the rows that share its batch,
or on how the work is cut.
"""

from typing import Any

from trustclip.backends.cpu.jit import kernel, outlined
from trustclip.backends.cpu.networks.convolution.product import (
    BIAS_AND_RELU,
    PANEL,
    gathered_product,
)
from trustclip.backends.cpu.vectors.memory import address, load_like, store, zeros
from trustclip.backends.cpu.vectors.simd import like
from trustclip.backends.tensors import Array

_READ = 8  # values at a time, so that the short lines of small images are vectors too


@outlined
def read_images(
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
def _convolve(
    layer: Any, offsets: Any, parameters: Any, x: Any, y: Any, n_rows: int, panels: Any
) -> None:
    """`panels` is (first, stop) of those to compute."""
    first, stride = panels[0], layer.patch_size * PANEL
    gathered_product(
        (x, offsets + layer.corners, offsets + layer.patch),
        (parameters + (layer.weight + first * stride), stride),
        (y + first * PANEL, offsets + layer.places, PANEL),
        (n_rows * layer.n_pixels, layer.patch_size, min(panels[1], layer.n_panels) - first),
        BIAS_AND_RELU,
        parameters + (layer.bias + first * PANEL),
    )


@kernel
def convolutions_forward(
    cnn: Any, inputs: Array, rows: Array, kept: Array, workspace: Array
) -> None:
    """From inputs[rows], as bytes or floats, to the first rows of `kept`. It takes one block."""
    network, layers, offsets, parameters = cnn[0][0], cnn[1], address(cnn[2]), address(cnn[3])
    x = address(workspace)
    read_images(network, offsets, (address(inputs), inputs.shape[1]), address(rows), len(rows), x)
    for index in range(len(layers) - 1):
        layer, y = layers[index], address(kept) + layers[index].output
        _convolve(layer, offsets, parameters, x, y, len(rows), (0, layer.n_panels))
        x = y


@kernel
def dense_forward(cnn: Any, kept: Array, outputs: Array, panels: tuple[int, int]) -> None:
    layers, offsets, parameters = cnn[1], address(cnn[2]), address(cnn[3])
    x = address(kept) + layers[-2].output
    _convolve(layers[-1], offsets, parameters, x, address(outputs), len(kept), panels)
