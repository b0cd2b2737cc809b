"""The ready network for image observations."""

import torch
from torch import nn

from trustclip.policies.torch_network import orthogonal

# (channels, kernel, stride, padding). The first is that of Mnih et al. 2015, and needs 36 pixels.
_LARGE = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
_SMALL = [(16, 3, 1, 1), (32, 3, 2, 1)]


class ImageFeatures(nn.Module):
    """Convolutions and one dense layer, shared by actor and critic.

    An image is (H, W), or has channels first or last: the shorter of those two axes. With a
    fourth axis, it is a stack of such frames.
    """

    def __init__(self, shape: tuple[int, ...], ortho_init: bool = True) -> None:
        super().__init__()
        self.channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        example = self._channels_first(torch.zeros(1, *shape))
        large = min(example.shape[2:]) >= 36
        self.layers, channels = nn.Sequential(), example.shape[1]
        for width, kernel, stride, padding in _LARGE if large else _SMALL:
            layer = nn.Conv2d(channels, width, kernel, stride, padding)
            self.layers.extend([orthogonal(layer) if ortho_init else layer, nn.ReLU()])
            channels = width
        dense = nn.Linear(self.layers(example).numel(), 512 if large else 128)
        self.layers.extend([nn.Flatten(), orthogonal(dense) if ortho_init else dense, nn.ReLU()])

    def _channels_first(self, images: torch.Tensor) -> torch.Tensor:
        if images.ndim == 3:
            return images[:, None]
        return (images.movedim(-1, -3) if self.channels_last else images).flatten(1, -3)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.layers(self._channels_first(images))
        return features
