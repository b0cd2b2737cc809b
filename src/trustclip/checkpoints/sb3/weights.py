"""Lays the weights of an SB3 agent out as a policy here holds them."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.checkpoints.sb3.files import Sb3File
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.policies.base import Policy

_CNN_LAYERS = {"cnn.0": 0, "cnn.2": 2, "cnn.4": 4, "linear.0": 7}
_FEATURES_OF_AN_IMAGE = 256
_OTHER_INPUTS = (
    "its network does not take this env's observations: give the env the wrappers that it "
    "trained with, and for a VecFrameStack set frame_stack"
)


class _Inputs(NamedTuple):
    """For each input of SB3's first dense layer, its place among ours and what it is scaled by."""

    places: Array
    scales: Array


def converted_weights(file: Sb3File, policy: Policy) -> dict[str, Array]:
    if f".{type(policy.codec.space).__name__}'" not in file.data["action_space"][":type:"]:
        raise file.refusal(f"it was trained for another kind of action than {policy.codec.space}")
    left = dict(file.weights)
    ours: dict[str, Array] = {}
    inputs = _inputs(file, policy)
    for index, (network, head, name) in enumerate(
        [("policy_net", "action_net", "actor"), ("value_net", "value_net", "critic")]
    ):
        layers = [*file.layers(network), head]
        for at, layer in enumerate(layers):
            weight, bias = left.pop(f"{layer}.weight"), left.pop(f"{layer}.bias")
            if at == 0 and inputs is not None:
                weight = _reordered(weight, inputs, file)
            if not file.has_cnn:
                target, weight = f"{name}.{at}", weight.T
            else:
                target = f"heads.{index}" if layer == head else f"hidden.{index}.{2 * at}"
            ours |= {f"{target}.weight": weight, f"{target}.bias": bias}

    for index, leaf in enumerate(policy.encoder.leaves if file.has_cnn else ()):
        theirs = f"features_extractor.extractors.{leaf.name}" if leaf.path else "features_extractor"
        body = f"body.entries.{index}" if leaf.path else "body"
        for layer, at in _CNN_LAYERS.items():
            for part in "weight", "bias":
                if (name := f"{theirs}.{layer}.{part}") in left:
                    ours[f"{body}.layers.{at}.{part}"] = left.pop(name)

    wanted = policy.weights()
    ours["log_std"] = wanted["log_std"]
    if "log_std" in left:
        log_std = left.pop("log_std")
        if log_std.ndim == 2 and not file.layers("policy_net") and inputs is not None:
            log_std = _reordered(log_std.T, inputs._replace(scales=np.ones(1)), file).T
            log_std = log_std + np.log(inputs.scales[np.argsort(inputs.places)])[:, None]
        # Without gSDE it is a vector, and with `full_std=False` one column for all actions.
        ours["log_std"] = np.broadcast_to(np.atleast_2d(log_std).T, wanted["log_std"].shape)

    # The actor's and the critic's feature extractors are other names for the shared one.
    if unknown := [name for name in left if not name.startswith(("pi_features", "vf_features"))]:
        raise file.refusal(f"it has a layer that trustclip's networks lack, {unknown[0]}")
    for name, model in wanted.items():
        if name not in ours or ours[name].shape != model.shape:
            found = ours[name].shape if name in ours else "missing"
            raise file.refusal(
                f"for this env, {name} must be {model.shape}, but is {found}. Check the env's "
                "spaces and wrappers, frame_stack, and that the CNN has SB3's default size"
            )
    return ours


def _reordered(weight: Array, inputs: _Inputs, file: Sb3File) -> Array:
    if weight.shape[1] != len(inputs.places):
        raise file.refusal(_OTHER_INPUTS)
    return (weight * inputs.scales).astype(np.float32)[:, np.argsort(inputs.places)]


def _inputs(file: Sb3File, policy: Policy) -> _Inputs | None:
    """None where a lone CNN gives the features, which are then in the same order."""
    encoder, n_frames = policy.encoder, policy.n_frames
    scaled = file.options.get("normalize_images", True)
    if file.has_cnn and any(encoder.is_image) and not scaled:
        raise file.refusal("normalize_images=False is not supported for images of bytes")
    if file.has_cnn and encoder.is_box:
        return None

    # Here, frames follow one another. Behind a CNN, though, each leaf's frames are together.
    widths = [
        _FEATURES_OF_AN_IMAGE if is_image else size * (n_frames if file.has_cnn else 1)
        for size, is_image in zip(encoder.sizes, encoder.is_image, strict=True)
    ]
    starts, places, scales = np.cumsum([0, *widths]), [], []
    for index in _leaves_in_saved_order(file, encoder):
        space, size = encoder.leaves[index].space, encoder.sizes[index]
        if encoder.is_image[index]:
            found, scale = np.arange(_FEATURES_OF_AN_IMAGE), 1.0
        else:
            stride = size if file.has_cnn else encoder.size
            found = _as_sb3_flattens([np.arange(size) + stride * n for n in range(n_frames)], space)
            scale = 1 / 255 if _is_sb3_image(space) and scaled else 1.0
        places.append(starts[index] + found)
        scales.append(np.full(len(found), scale))
    return _Inputs(np.concatenate(places), np.concatenate(scales))


def _leaves_in_saved_order(file: Sb3File, encoder: ObservationEncoder) -> list[int]:
    saved = file.data["observation_space"]
    if ("spaces" in saved) != isinstance(encoder.space, spaces.Dict):
        raise file.refusal(_OTHER_INPUTS)
    if "spaces" not in saved:
        return [0]
    # The text is a dict's, or in older files a list of pairs.
    text = str(saved["spaces"])
    found = [
        max(text.find(f"{leaf.name!r}: "), text.find(f"({leaf.name!r}, "))
        for leaf in encoder.leaves
    ]
    if min(found) < 0:
        raise file.refusal(_OTHER_INPUTS)
    return list(np.argsort(found).tolist())


def _is_sb3_image(space: Any) -> bool:
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _as_sb3_flattens(frames: list[Array], space: Any) -> Array:
    """Frames are joined along the last axis, or an image's channels, which are then put first."""
    if math.prod(space.shape) != len(frames[0]) or not space.shape:  # one-hot
        return np.concatenate(frames)
    shaped = [frame.reshape(space.shape) for frame in frames]
    is_image = _is_sb3_image(space)
    joined = np.concatenate(shaped, axis=0 if is_image and np.argmin(space.shape) == 0 else -1)
    return (joined.transpose(2, 0, 1) if is_image and np.argmin(joined.shape) else joined).ravel()
