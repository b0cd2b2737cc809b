"""Tells a picture from an array of codes, such as MiniGrid's, by what it has held so far.

Both are declared as bytes up to 255. Divided by 255, small codes are all nearly 0, and a CNN learns
nothing from them. So they are read as they are, for as long as no larger value has been seen.
"""

from itertools import compress

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.observations import ObservationEncoder

BRIGHTEST = 255
_LARGEST_CODE = 31


def divisor(brightest: int) -> int:
    """Of an image's bytes. One that has been all 0 so far may yet be a picture."""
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
