"""The features that a ranking lists: each entry of the observation, but an image as a whole."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.tree import end_to_end, is_image
from trustclip.policies.base import Policy


class Feature(NamedTuple):
    """An entry of the observation, or a whole image."""

    name: str
    entries: slice
    """Its part of an explanation's `relevance`."""
    columns: Array
    """Its part of an encoded observation."""
    shape: tuple[int, ...] = ()
    """An image's shape. Any other feature has none."""


def features_of(policy: Policy, names: Sequence[str]) -> list[Feature]:
    """`names` has one for each entry."""
    encoder, features = policy.encoder, list[Feature]()
    entry_of_column = encoder.features(None)[1]
    bounds = np.searchsorted(entry_of_column, np.arange(len(names) + 1))
    entries = end_to_end(leaf.size for leaf in encoder.leaves)
    for leaf, own, columns in zip(encoder.leaves, entries, encoder.columns, strict=True):
        if is_image(leaf.space) or (encoder.is_box and policy.design.is_cnn):
            pixels = np.arange(columns.start, columns.stop)
            features.append(Feature(leaf.name or "image", own, pixels, leaf.space.shape))
        else:
            features += [
                Feature(names[at], slice(at, at + 1), np.arange(bounds[at], bounds[at + 1]))
                for at in range(own.start, own.stop)
            ]
    return features


def as_planes(values: Array, shape: tuple[int, ...]) -> Array:
    """A flat image as (frames, height, width, channels), with its axes read as the CNN does."""
    image = values.reshape(shape if len(shape) > 2 else (1, *shape))
    image = image if image.shape[-1] < image.shape[-3] else np.moveaxis(image, -3, -1)
    return image.reshape(-1, *image.shape[-3:])
