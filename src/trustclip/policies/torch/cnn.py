"""The ready CNNs as torch modules, for a GPU and for bfloat16."""

import math

import torch
from torch import Tensor, nn

from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.policies.layers.convolution import ReadyCnn
from trustclip.policies.torch.network import orthogonal

_PIXELS_IN_A_CHUNK = 2**21


class ImageFeatures(nn.Module):
    """Convolutions and one dense layer, shared by actor and critic.

    `n_frames` images in a row count as more channels.
    """

    takes_bytes = True

    def __init__(
        self, shape: tuple[int, ...], n_frames: int, ortho_init: bool, is_alone: bool = True
    ) -> None:
        super().__init__()
        self.gain = 1.0
        """Of the scaled pixels. It is 255 where they are codes."""
        self.frame, convolutions, n_features = ReadyCnn.for_image(shape, is_alone)
        example = self._channels_first(torch.zeros(1, n_frames, *shape))
        self.layers, channels = nn.Sequential(), example.shape[1]

        def add(layer: nn.Conv2d | nn.Linear) -> None:
            self.layers.extend([orthogonal(layer) if ortho_init else layer, nn.ReLU(inplace=True)])

        for width, kernel, stride, padding in convolutions:
            add(nn.Conv2d(channels, width, kernel, stride, padding))
            channels = width
        self.layers.append(nn.Flatten())
        add(nn.Linear(self.layers(example).numel(), n_features))

    def _channels_first(self, images: Tensor) -> Tensor:
        return images.reshape(images.shape[0], -1, *self.frame).movedim(-1, -3).flatten(1, -3)

    def forward(self, images: Tensor) -> Tensor:
        """`images` are bytes, or floats that are scaled already."""
        *_, dense, activation = self.layers
        if self.training and images.is_cpu:
            # Smaller tensors stay in the cache, and in memory that the allocator has already.
            chunks = images.chunk(math.ceil(images.numel() / _PIXELS_IN_A_CHUNK))
            found = torch.cat([self._convolve(chunk) for chunk in chunks])
        else:
            found = self._convolve(images)
        features: Tensor = activation(dense(found))
        return features

    def _convolve(self, images: Tensor) -> Tensor:
        # Convolutions are fastest with a pixel's channels side by side. Stacking the planes, while
        # they are still bytes, gets there in half the time that `contiguous` takes.
        values = torch.stack(self._channels_first(images).unbind(1), dim=-1).movedim(-1, 1)
        if values.dtype == torch.uint8:
            values = values.float().div_(255)
        if self.gain != 1:
            values = values * self.gain
        for layer in list(self.layers)[:-2]:
            values = layer(values)
        return values


class MixedFeatures(nn.Module):
    """For a Dict or Tuple: each image's features from a CNN of its own, and the rest as it is."""

    needs_hidden_layers = True

    def __init__(self, encoder: ObservationEncoder, n_frames: int, ortho_init: bool) -> None:
        super().__init__()
        self.sizes, self.is_image = encoder.sizes, encoder.is_image
        self.entries = nn.ModuleList(
            ImageFeatures(leaf.space.shape, n_frames, ortho_init, is_alone=False)
            if is_image
            else nn.Flatten()
            for leaf, is_image in zip(encoder.leaves, encoder.is_image, strict=True)
        )

    def forward(self, rows: Tensor) -> Tensor:
        """`rows` are flat encodings, or stacks of them, in which pixels run up to 255."""
        parts = zip(self.entries, rows.split(self.sizes, dim=-1), self.is_image, strict=True)
        return torch.cat(
            [entry(part / 255 if is_image else part) for entry, part, is_image in parts], dim=1
        )
