"""The ready CNN for one image: convolutions and a dense layer, each with a ReLU."""

import math
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np

from trustclip.backends.cpu.networks.convolution.plan import Features, Filters, Image, Plan
from trustclip.backends.tensors import Array
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.nn.initial import orthogonal
from trustclip.nn.relevance import Rule
from trustclip.policies.layers.base import Layer, TorchBatch

# The first is that of Mnih et al. 2015, and needs 36 pixels.
_LARGE = [Filters(32, (8, 8), 4), Filters(64, (4, 4), 2), Filters(64, (3, 3))]
_SMALL = [Filters(16, (3, 3), 1, 1), Filters(32, (3, 3), 2, 1)]
_PIXELS_IN_A_CHUNK = 2**21
BRIGHTEST = 255
_LARGEST_CODE = 31


class ReadyCnn(NamedTuple):
    """How an image is read, and the layers that it gets."""

    frame: tuple[int, int, int, int]
    """(planes, height, width, channels). Channels that come first count as planes."""
    convolutions: list[Filters]
    n_features: int

    @classmethod
    def for_image(cls, shape: tuple[int, ...], is_alone: bool) -> Self:
        """An image is (H, W), or has channels first or last: the shorter of those two axes.

        With a fourth axis, it is a stack of such frames.
        """
        channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        *planes, height, width, channels = shape if channels_last else (*shape, 1)
        frame = math.prod(planes), height, width, channels
        if min(height, width) < 36:
            return cls(frame, _SMALL, 128)
        return cls(frame, _LARGE, 512 if is_alone else 256)


class Cnn(Layer):
    """One image's features. It is a part of a `Trunk`, which binds its compiled passes."""

    def __init__(
        self, name: str, image: Image, ready: ReadyCnn, features: Features, ortho_init: bool
    ) -> None:
        self.name = name
        self.plan = Plan(image, ready.convolutions, features)
        self.size = self.plan.n_parameters
        self.bytes_per_row = 8 * self.plan.kept_size
        self._ortho_init = ortho_init
        self._plane_size = image.height * image.width * image.channels

    def _layers(self, flat: Array) -> list[tuple[Array, Array]]:
        """Each weight, in torch's shape, and its bias. The weights are copies."""
        *shapes, (n_features, *_) = self.plan.weight_shapes
        pairs = zip(self.plan.layers(flat), [*shapes, (n_features, -1)], strict=True)
        return [(weight.reshape(shape), bias) for (weight, bias), shape in pairs]

    def tensors(self, flat: Array) -> dict[str, Array]:
        """By their places in torch's `Sequential`, which also holds ReLUs and a `Flatten`."""
        arrays: dict[str, Array] = {}
        for index, (weight, bias) in enumerate(self._layers(flat)):
            place = 2 * index + (weight.ndim == 2)
            arrays |= {f"{place}.weight": weight, f"{place}.bias": bias}
        return arrays

    def initialise(self, rng: np.random.Generator) -> None:
        for weight, bias in self.plan.layers(self.parameters):
            n_in = weight.size // bias.size
            if self._ortho_init:
                weight[...] = math.sqrt(2) * orthogonal(n_in, bias.size, rng).T.reshape(
                    weight.shape
                )
                continue
            for array in weight, bias:
                array[...] = rng.uniform(-(n_in**-0.5), n_in**-0.5, array.shape)

    def torch_module(self, nn: Any) -> Any:
        module = nn.Sequential()

        def add(layer: Any) -> None:
            if self._ortho_init:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)
            module.extend([layer, nn.ReLU(inplace=True)])

        *shapes, (n_features, *patch) = self.plan.weight_shapes
        for shape, filters in zip(shapes, self.plan.filters, strict=False):
            add(nn.Conv2d(shape[1], *filters))
        module.append(nn.Flatten())
        add(nn.Linear(math.prod(patch), n_features))
        return module

    def torch_forward(self, batch: TorchBatch, inputs: Any) -> Any:
        """`inputs` hold this image's frames alone, not yet scaled."""
        import torch

        *convolutions, dense, activation = module = batch.modules[self.name]

        def convolved(images: Any) -> Any:
            planes = images.reshape(images.shape[0], *self.plan.shapes[0]).movedim(-1, 2)
            # Convolutions are fastest with a pixel's channels side by side. Stacking the planes,
            # while they are still bytes, gets there in half the time that `contiguous` takes.
            values = torch.stack(planes.flatten(1, 2).unbind(1), dim=-1).movedim(-1, 1)
            values = values if values.is_floating_point() else values.float()
            values = values.div_(round(1 / self.plan.image.scale))
            for layer in convolutions:
                values = layer(values)
            return values

        if module.training and inputs.is_cpu:
            # Smaller tensors stay in the cache, and in memory that the allocator has already.
            chunks = inputs.chunk(math.ceil(inputs.numel() / _PIXELS_IN_A_CHUNK))
            return activation(dense(torch.cat([*map(convolved, chunks)])))
        return activation(dense(convolved(inputs)))

    def relevance(self, forward: Any, relevance: Array, rule: Rule) -> Array:
        """Of as many rows as `relevance` has."""
        by_input = np.zeros((len(relevance), forward.inputs.shape[1]))
        for row, of_features in enumerate(relevance):
            inputs = forward.inputs[forward.rows[row]]
            by_input[row] = self._relevance_of_row(inputs, forward.kept[row], of_features, rule)
        return by_input

    def _relevance_of_row(self, row: Array, kept: Array, relevance: Array, rule: Rule) -> Array:
        """A convolution is a linear layer on each patch. A pixel gets the sum of its shares."""
        plan, (n_features, first, _) = self.plan, self.plan.features
        columns = np.add.outer(plan.image.plane_starts, np.arange(self._plane_size)).ravel()
        image = np.zeros(plan.sizes[0])
        image[plan.inside(0).ravel()] = row[columns] * plan.image.scale
        inputs = [image, *np.split(kept, plan.kept_starts[1:])]
        relevance = relevance[first : first + n_features]
        for index, (weight, bias) in reversed(list(enumerate(plan.layers(self.parameters)))):
            patches = np.add.outer(*plan.patches(index))
            matrix = weight.transpose(2, 4, 5, 3, 0, 1).reshape(-1, bias.size)
            shares = rule(inputs[index][patches], matrix, bias, relevance.reshape(-1, bias.size))
            with_border = np.bincount(patches.ravel(), shares.ravel(), plan.sizes[index])
            relevance = with_border[plan.inside(index).ravel()]
        return np.bincount(columns, relevance, len(row))

    def export(self, graph: Any, inputs: str, memory: str) -> list[str]:
        image, (n_planes, height, width, channels) = self.plan.image, self.plan.shapes[0]
        planes = [graph.span(inputs, start, self._plane_size) for start in image.plane_starts]
        value = graph.op("Mul", graph.join(planes), np.float32(image.scale))
        value = graph.reshape(value, [n_planes, height, width, channels])
        value = graph.op("Transpose", value, perm=[0, 1, 4, 2, 3])
        value = graph.reshape(value, [n_planes * channels, height, width])
        *convolutions, dense = self._layers(self.parameters)
        for layer, (_, _, stride, padding) in zip(convolutions, self.plan.filters, strict=False):
            value = graph.op("Conv", value, *layer, strides=[stride] * 2, pads=[padding] * 4)
            value = graph.op("Relu", value)
        return [graph.op("Relu", graph.op("Gemm", graph.op("Flatten", value), *dense, transB=1))]


def divisor(brightest: int) -> int:
    """What an image's bytes are divided by, given the largest value that it has held so far.

    Pictures and arrays of codes, such as MiniGrid's, are both declared as bytes up to 255. Divided
    by 255, small codes are all nearly 0, and a CNN learns nothing from them. So they are read as
    they are. An image that has been all 0 so far may yet be a picture.
    """
    return 1 if 0 < brightest <= _LARGEST_CODE else BRIGHTEST


def brightest_so_far(encoder: ObservationEncoder, before: list[int], inputs: Array) -> list[int]:
    """For each image, the largest value in `before` and in these encoded observations."""
    entries = np.split(inputs.reshape(-1, encoder.size), np.cumsum(encoder.sizes)[:-1], axis=1)
    images = compress(entries, encoder.is_image)
    return [
        # A picture is known for good, and is not searched again.
        old if old > _LARGEST_CODE else int(image.max(initial=old))
        for old, image in zip(before, images, strict=True)
    ]
