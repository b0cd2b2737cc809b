"""Where each number of an observation was when SB3's wrappers had stacked and transposed it.

The file names no wrappers, but it has the shape that they gave. So every arrangement that they can
make is tried, and the one with that shape is taken.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.checkpoints.sb3.files import Sb3File
from trustclip.checkpoints.sb3.spaces import (
    Outline,
    is_sb3_image,
    outline,
    refuse_start,
    saved_observations,
)
from trustclip.checkpoints.sb3.wrappers import FrameStack
from trustclip.envs.spaces.tree import Leaf

_OTHER_INPUTS = (
    "its network does not take this env's observations: it was trained on {saved}, and {given}. "
    "Give the env the wrappers that it trained with; for a VecFrameStack set frame_stack, and for "
    "a VecNormalize pass vec_normalize="
)


class View(NamedTuple):
    """One entry of the observation, as SB3's network was given it."""

    places: Array
    """It has SB3's shape, and indexes the entry's encoded frames, laid end to end."""
    is_image: bool = False
    is_transposed_first: bool = False
    """Whether `VecTransposeImage` came before any stacking and normalising."""
    is_along_first_axis: bool = False


def find_views(
    file: Sb3File,
    leaves: list[Leaf],
    n_frames: int,
    normalised: Collection[tuple[Any, ...]],
    stack: FrameStack | None,
) -> dict[tuple[Any, ...], View]:
    """By the path of each leaf, in the order in which SB3's network joins them."""
    saved, by_path = saved_observations(file), {leaf.path: leaf for leaf in leaves}
    if saved.keys() != by_path.keys():
        given = f"the env gives {_entries(by_path)}"
        raise file.refusal(_OTHER_INPUTS.format(saved=_entries(saved), given=given))
    return {
        path: _find_view(file, by_path[path], wanted, n_frames, path in normalised, stack)
        for path, wanted in saved.items()
    }


def _entries(paths: Collection[tuple[Any, ...]]) -> str:
    names = [".".join(map(str, path)) for path in paths]
    return "one array" if () in paths else f"the entries {names!s:.200}"


def _find_view(
    file: Sb3File,
    leaf: Leaf,
    saved: Outline,
    n_frames: int,
    is_normalised: bool,
    stack: FrameStack | None,
) -> View:
    space, views = leaf.space, []
    refuse_start(file, space)
    if isinstance(space, spaces.Box):
        views = [
            view
            for view in _arrangements(space, n_frames, is_normalised)
            if Outline("Box", view.places.shape, view.is_image) == saved
            and (stack is None or _is_made_by(stack, view, leaf, is_normalised))
        ]
    elif outline(space) == saved and n_frames == 1:
        views = [View(np.arange(sum(n for _, n in leaf.choices) or leaf.size))]

    where = f" as {leaf.name!r}" if leaf.path else ""
    if not views:
        given = f"the env gives {outline(space)}, with frame_stack={n_frames}"
        given += " and VecNormalize" * is_normalised
        raise file.refusal(_OTHER_INPUTS.format(saved=f"{saved}{where}", given=given))
    # A stack has the dtype of the space, and VecNormalize changes that only for images.
    holds_floats = space.dtype in (np.float32, np.float64) or is_sb3_image(space)
    if is_normalised and n_frames > 1 and not holds_floats:
        raise file.refusal(
            f"its VecFrameStack rounded what VecNormalize gave{where} to {space.dtype}, "
            "which frame_stack does not"
        )
    if any(not np.array_equal(view.places, views[0].places) for view in views):
        raise file.refusal(
            f"it was trained on {saved}{where}, which SB3 can stack in several ways: give the "
            "stacked VecEnv as the env"
        )
    return views[0]


def _arrangements(space: Any, n_frames: int, is_normalised: bool) -> Iterator[View]:
    """SB3's default comes first. It stacks an image's channels, or else along the last axis."""
    frames = np.arange(n_frames * space.low.size).reshape(n_frames, *space.shape or (1,))
    is_image = is_sb3_image(space) and not is_normalised
    for is_transposed in (False, True) if _is_transposable(space) else (False,):
        each = frames.transpose(0, 3, 1, 2) if is_transposed else frames
        usual = is_image and _has_channels_first(each.shape[1:])
        for along_first in usual, not usual:
            stacked = np.concatenate(each, axis=0 if along_first else -1)
            if is_image and not is_transposed and not _has_channels_first(stacked.shape):
                yield View(stacked.transpose(2, 0, 1), is_image, is_transposed, along_first)
            yield View(stacked, is_image, is_transposed, along_first)


def _is_made_by(stack: FrameStack, view: View, leaf: Leaf, is_normalised: bool) -> bool:
    is_transposed = stack.follows_transpose and _is_transposable(leaf.space) and not is_normalised
    along_first = stack.is_along_first_axis(leaf.path)
    return (view.is_transposed_first, view.is_along_first_axis) == (is_transposed, along_first)


def _is_transposable(space: Any) -> bool:
    return is_sb3_image(space) and not _has_channels_first(space.shape)


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] == min(shape)
