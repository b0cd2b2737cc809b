"""A CNN's shapes, and where its weights and activations lie.

An image is (planes, height, width, channels), inside a border of zeros if the layer that reads it
has padding. Only the first can have several planes: they are its frames, and its channels if those
come first. The dense layer at the end is a convolution whose kernel covers its whole image.

    parameters, gradients   | weight 0 (panels, patch, PANEL) | bias 0 | weight 1 | bias 1 | ...
    a row of `kept`         | convolution 0's output | convolution 1's | ...
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from trustclip.backends.cpu.networks.convolution.product import PANEL
from trustclip.backends.tensors import Array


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
        self.tables: WeakSet[Any] = WeakSet()
        """The `Tables` that were made from it. Each holds the scale for its kernels."""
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
        *self.weight_starts, self.n_parameters = accumulate(sizes, initial=0)
        outputs = zip(self.weight_shapes, self.shapes[1:], strict=True)
        self.work = [math.prod(shape) * height * width for shape, (_, height, width, _) in outputs]
        """Each layer's multiply-adds for a row."""

        self.borders = [*(each.padding for each in self.filters), 0]
        self._padded = [
            (planes, height + 2 * border, width + 2 * border, channels)
            for (planes, height, width, channels), border in zip(
                self.shapes, self.borders, strict=True
            )
        ]
        self.sizes = [math.prod(shape) for shape in self._padded]
        """Of each layer's input with its border, and then of the features."""
        self.kept_starts = list(accumulate(self.sizes[1:-1], initial=0))
        # With an odd number of cache lines, the rows do not compete for the same few.
        self.kept_size = self.kept_starts[-1] | PANEL

    def _offsets(self, index: int) -> Array:
        return np.arange(self.sizes[index]).reshape(self._padded[index])

    def inside(self, index: int) -> Array:
        """The offsets of the values in the input of layer `index` that are not its border."""
        (_, height, width, _), border = self.shapes[index], self.borders[index]
        return self._offsets(index)[:, border : border + height, border : border + width]

    def patches(self, index: int) -> tuple[Array, Array]:
        """The offset of each patch's corner in that input, and from there to each of its values."""
        offsets, (_, kernel, stride, _) = self._offsets(index), self.filters[index]
        _, height, width, _ = self.shapes[index + 1]
        corners = offsets[0, ::stride, ::stride, 0][:height, :width]
        return corners.ravel(), offsets[:, : kernel[0], : kernel[1]].ravel()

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

    def set_scale(self, scale: float) -> None:
        self.image = self.image._replace(scale=scale)
        for tables in self.tables:
            tables.network["scale"] = scale
