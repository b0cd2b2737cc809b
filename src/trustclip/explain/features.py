"""The features that a ranking lists: each entry of the observation, but an image as a whole."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.tree import is_image
from trustclip.policies.base import Policy


class Feature(NamedTuple):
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
    starts = accumulate((leaf.size for leaf in encoder.leaves), initial=0)
    for leaf, start in zip(encoder.leaves, starts, strict=False):
        stop = start + leaf.size
        if is_image(leaf.space) or (encoder.is_box and policy.kind.startswith("cnn")):
            name, columns = leaf.name or "image", np.arange(bounds[start], bounds[stop])
            features.append(Feature(name, slice(start, stop), columns, leaf.space.shape))
        else:
            features += [
                Feature(names[at], slice(at, at + 1), np.arange(bounds[at], bounds[at + 1]))
                for at in range(start, stop)
            ]
    return features


def as_planes(values: Array, shape: tuple[int, ...]) -> Array:
    """A flat image as (frames, height, width, channels), with its axes read as the CNN does."""
    image = values.reshape(shape if len(shape) > 2 else (1, *shape))
    image = image if image.shape[-1] < image.shape[-3] else np.moveaxis(image, -3, -1)
    return image.reshape(-1, *image.shape[-3:])
