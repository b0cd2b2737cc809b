"""Where a CNN's values lie, as the tables of offsets that its kernels follow.

An image is (planes, height, width, channels), inside a border of zeros if the layer that reads it
has padding. Only the first can have several planes: they are its frames, and its channels if those
come first. The dense layer at the end is a convolution whose kernel covers its whole image.

    parameters, gradients   | weight 0 (panels, patch, PANEL) | bias 0 | weight 1 | bias 1 | ...
    a row of `kept`         | convolution 0's output | convolution 1's | ...
    workspace               | a block's images | dz | some weights, transposed | dy, as in `kept` |
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from trustclip.backends.cpu.convolution.product import PANEL, TILE_PANELS
from trustclip.backends.tensors import Array, aligned_zeros

GROUP_ROWS = 128
"""The dense layer takes this many rows at a time, since its weights do not stay in the cache."""
# The convolutions take a block of rows at a time, whose images do. This is in values.
_BLOCK_SIZE = 2**17


def _whole_numbers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


LAYER = np.dtype(
    _whole_numbers("n_pixels", "patch_size", "n_panels")  # of one row's output
    + _whole_numbers("weight", "bias")  # where they start in the parameters
    + _whole_numbers("output", "output_size")  # its place in a row of `kept`
    # Where its tables start. For each pixel of a block: its patch's corner in the inputs, and its
    # place in the outputs. For each entry of a patch: its distance from the corner.
    + _whole_numbers("corners", "places", "patch")
    # The gradient by its sums is (panels, pixels of a block, PANEL). The table finds its channels.
    + _whole_numbers("grad_stride", "grad_channels")
)
NETWORK = np.dtype(
    _whole_numbers("block_rows", "image_size")
    # An image is read in runs of values, by two tables: from its row, to inside its border.
    + _whole_numbers("n_runs", "run_length", "run_sources", "run_targets")
    + _whole_numbers("lines")  # a table of the multiples of PANEL
    + _whole_numbers("grad_sums", "transposed", "grad_kept")  # their places in the workspace
    + [("scale", np.float32)],
    align=True,
)


class Image(NamedTuple):
    """An image in a row of inputs. Its values are multiplied by `scale` as they are read."""

    plane_starts: Sequence[int]
    height: int
    width: int
    channels: int
    scale: float


class Features(NamedTuple):
    """The dense layer's outputs, in rows of `row_size`. `size` is a multiple of PANEL."""

    size: int
    first_column: int
    row_size: int


class Filters(NamedTuple):
    """A convolution. `n_channels` is a multiple of PANEL."""

    n_channels: int
    kernel: tuple[int, int]
    stride: int = 1
    padding: int = 0


class Plan:
    """Convolutions and then a dense layer, each with a ReLU."""

    def __init__(self, image: Image, convolutions: Sequence[Filters], features: Features) -> None:
        self.image, self.features = image, features
        self.shapes = [(len(image.plane_starts), image.height, image.width, image.channels)]
        """Of each layer's input, without its border, and then of the features."""
        for each in convolutions:
            sides = zip(self.shapes[-1][1:3], each.kernel, strict=True)
            height, width = ((n + 2 * each.padding - k) // each.stride + 1 for n, k in sides)
            self.shapes.append((1, height, width, each.n_channels))
        self.filters = [*convolutions, Filters(features.size, self.shapes[-1][1:3])]
        self.shapes.append((1, 1, 1, features.size))
        if any(each.n_channels % PANEL for each in self.filters) or min(map(min, self.shapes)) < 1:
            raise ValueError(f"these layers do not fit the kernels: {self.filters}, {self.shapes}")

        self.weight_shapes = [
            (each.n_channels, planes * channels, *each.kernel)
            for each, (planes, _, _, channels) in zip(self.filters, self.shapes, strict=False)
        ]
        """As torch's convolutions have them."""
        sizes = (math.prod(shape) + shape[0] for shape in self.weight_shapes)
        *self._weight_starts, self.n_parameters = accumulate(sizes, initial=0)

        self._borders = [*(each.padding for each in self.filters), 0]
        self._padded = [
            (planes, height + 2 * border, width + 2 * border, channels)
            for (planes, height, width, channels), border in zip(
                self.shapes, self._borders, strict=True
            )
        ]
        self.sizes = [math.prod(shape) for shape in self._padded]
        """Of each layer's input with its border, and then of the features."""
        self.kept_starts = list(accumulate(self.sizes[1:-1], initial=0))
        # With an odd number of cache lines, the rows do not compete for the same few.
        self.kept_size = self.kept_starts[-1] | PANEL

        block_rows = min(max(_BLOCK_SIZE // max(self.sizes), 1), GROUP_ROWS)
        self._block_rows = [*(block_rows for _ in convolutions), GROUP_ROWS]
        self._grad_strides = [
            (n_rows * height * width | 1) * PANEL
            for n_rows, (_, height, width, _) in zip(self._block_rows, self.shapes[1:], strict=True)
        ]
        images, panels = block_rows * self.sizes[0], [n // PANEL for *_, n in self.shapes[1:]]
        grad_sums = max(map(math.prod, zip(panels, self._grad_strides, strict=True)))
        transposed = TILE_PANELS * PANEL * max(panels) * PANEL
        self._workspace_starts = list(accumulate([images + -images % PANEL, grad_sums, transposed]))

    def _offsets(self, index: int) -> Array:
        return np.arange(self.sizes[index]).reshape(self._padded[index])

    def inside(self, index: int) -> Array:
        """The offsets of the values in the input of layer `index` that are not its border."""
        (_, height, width, _), border = self.shapes[index], self._borders[index]
        return self._offsets(index)[:, border : border + height, border : border + width]

    def patches(self, index: int) -> tuple[Array, Array]:
        """The offset of each patch's corner in that input, and from there to each of its values."""
        offsets, (_, kernel, stride, _) = self._offsets(index), self.filters[index]
        _, height, width, _ = self.shapes[index + 1]
        corners = offsets[0, ::stride, ::stride, 0][:height, :width]
        return corners.ravel(), offsets[:, : kernel[0], : kernel[1]].ravel()

    @cached_property
    def tables(self) -> tuple[Array, Array, Array]:
        """What the kernels take: one NETWORK, a LAYER for each layer, and all their tables."""
        tables: list[Array] = []

        def add(table: Array) -> int:
            tables.append(table.ravel())
            return sum(map(len, tables[:-1]))

        layers = np.array([self._layer(index, add) for index in range(len(self.filters))])
        image, network = self.image, np.zeros(1, NETWORK)
        n_lines = image.height if self._borders[0] else 1  # without a border, a plane is one run
        length = image.height * image.width * image.channels // n_lines
        sources = np.add.outer(image.plane_starts, np.arange(n_lines) * length)
        network["block_rows"], network["image_size"] = self._block_rows[0], self.sizes[0]
        network["n_runs"], network["run_length"] = sources.size, length
        network["run_sources"], network["scale"] = add(sources), image.scale
        network["run_targets"] = add(self.inside(0)[:, :n_lines, 0, 0])
        longest = max(*self._grad_strides, *layers["patch_size"] * PANEL)
        network["lines"] = add(np.arange(0, longest, PANEL))
        network["grad_sums"], network["transposed"], network["grad_kept"] = self._workspace_starts
        return network, layers, np.concatenate(tables)

    def _layer(self, index: int, add: Callable[[Array], int]) -> Array:
        layer, n_channels = np.zeros((), LAYER), self.filters[index].n_channels
        (corners, patch), rows = self.patches(index), np.arange(self._block_rows[index])[:, None]
        layer["n_pixels"], layer["patch_size"] = len(corners), len(patch)
        layer["n_panels"], layer["weight"] = n_channels // PANEL, self._weight_starts[index]
        layer["bias"] = layer["weight"] + len(patch) * n_channels
        layer["output"], layer["output_size"] = self.kept_starts[index], self.sizes[index + 1]
        layer["corners"] = add(rows * (self.kept_size if index else self.sizes[0]) + corners)
        if index == len(self.filters) - 1:
            layer["places"] = add(rows * self.features.row_size + self.features.first_column)
        else:
            layer["places"] = add(rows * self.kept_size + self.inside(index + 1)[..., 0].ravel())
        layer["patch"], layer["grad_stride"] = add(patch), self._grad_strides[index]
        panel, lane = np.divmod(np.arange(n_channels), PANEL)
        layer["grad_channels"] = add(panel * layer["grad_stride"] + lane)
        return layer

    def new_kept(self, n_rows: int) -> Array:
        return aligned_zeros(n_rows * self.kept_size, np.float32).reshape(n_rows, self.kept_size)

    def new_workspace(self, n_rows: int) -> Array:
        """For backward passes over up to `n_rows` rows, and for any forward pass."""
        size = self._workspace_starts[-1] + min(n_rows, GROUP_ROWS) * self.kept_size
        return aligned_zeros(size, np.float32)

    def layers(self, flat: Array) -> list[tuple[Array, Array]]:
        """Views of each weight and bias.

        A weight is (panels, PANEL, planes, channels, height, width), so a reshape gives torch's.
        """
        views = []
        for each, (planes, _, _, channels) in zip(self.filters, self.shapes, strict=False):
            stored = each.n_channels // PANEL, planes, *each.kernel, channels, PANEL
            weight, bias, flat = np.split(flat, np.cumsum([math.prod(stored), each.n_channels]))
            views.append((weight.reshape(stored).transpose(0, 5, 1, 4, 2, 3), bias))
        return views
