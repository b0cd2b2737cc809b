"""Lays the weights of an SB3 agent out as a policy here holds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.checkpoints.sb3.files import Sb3File
from trustclip.checkpoints.sb3.views import View
from trustclip.envs.spaces.tree import Leaf
from trustclip.policies.base import Policy

_CNN_LAYERS = {"cnn.0": 0, "cnn.2": 2, "cnn.4": 4, "linear.0": 7}
_FEATURES_OF_A_LONE_IMAGE, _FEATURES_OF_AN_ENTRY = 512, 256

Views = Mapping[tuple[Any, ...], View]


class _Inputs(NamedTuple):
    """For each input of SB3's first dense layer, its place among ours and what it is scaled by."""

    places: Array
    scales: Array

    def in_our_order(self, columns: Array) -> Array:
        return columns.astype(np.float32)[:, np.argsort(self.places)]


def converted_weights(file: Sb3File, policy: Policy, views: Views) -> dict[str, Array]:
    left, wanted = dict(file.weights), policy.weights()
    ours = _take_cnns(file, policy, views, left)
    inputs = _inputs(file, policy, views)
    ours |= _take_dense_layers(file, policy, inputs, left)
    ours["log_std"] = wanted["log_std"]
    if "log_std" in left:
        # Without gSDE it is a vector, and with `full_std=False` one row for all actions.
        log_std = np.atleast_2d(left.pop("log_std")).T
        if policy.config.use_sde and not file.layers("policy_net"):  # the noise reads the inputs
            log_std = inputs.in_our_order(log_std + np.log(inputs.scales))
        ours["log_std"] = np.broadcast_to(log_std, wanted["log_std"].shape)

    # The actor's and the critic's feature extractors are other names for the shared one.
    if unknown := [name for name in left if not name.startswith(("pi_features", "vf_features"))]:
        raise file.refusal(f"it has a layer that trustclip's networks lack, {unknown[0]}")
    for name, model in wanted.items():
        if name not in ours or ours[name].shape != model.shape:
            found = ours[name].shape if name in ours else "missing"
            raise file.refusal(f"for this env, {name} must be {model.shape}, but is {found}")
    return ours


def _take_dense_layers(
    file: Sb3File, policy: Policy, inputs: _Inputs, left: dict[str, Array]
) -> dict[str, Array]:
    ours: dict[str, Array] = {}
    has_bit_pairs = file.masked and isinstance(policy.codec.space, spaces.MultiBinary)
    for index, (network, head, name) in enumerate(
        [("policy_net", "action_net", "actor"), ("value_net", "value_net", "critic")]
    ):
        for at, layer in enumerate([*file.layers(network), head]):
            weight, bias = left.pop(f"{layer}.weight"), left.pop(f"{layer}.bias")
            if at == 0:
                weight = inputs.in_our_order(weight * inputs.scales)
            if layer == "action_net" and has_bit_pairs:  # MaskablePPO has a logit for 0 and for 1
                weight, bias = weight[1::2] - weight[::2], bias[1::2] - bias[::2]
            if not file.has_cnn:
                target, weight = f"{name}.{at}", weight.T
            else:
                target = f"heads.{index}" if layer == head else f"hidden.{index}.{2 * at}"
            ours |= {f"{target}.weight": weight, f"{target}.bias": bias}
    return ours


def _take_cnns(
    file: Sb3File, policy: Policy, views: Views, left: dict[str, Array]
) -> dict[str, Array]:
    ours, encoder = {}, policy.encoder
    for index, (leaf, is_image) in enumerate(zip(encoder.leaves, encoder.is_image, strict=True)):
        if not file.has_cnn_for(leaf.path):
            if is_image:
                raise file.refusal(
                    f"it has a CNN, but reads {leaf.name!r} flat, where trustclip would give "
                    "every array of bytes up to 255 a CNN"
                )
            continue
        _refuse_other_cnn(file, leaf, is_image, views[leaf.path], policy.n_frames)
        theirs, body = file.extractor(leaf.path), f"body.entries.{index}" if leaf.path else "body"
        for layer, at in _CNN_LAYERS.items():
            for part in "weight", "bias":
                ours[f"{body}.layers.{at}.{part}"] = left.pop(f"{theirs}.{layer}.{part}")
    return ours


def _refuse_other_cnn(file: Sb3File, leaf: Leaf, is_image: bool, view: View, n_frames: int) -> None:
    if is_image and not (view.is_image and file.scales_images):
        raise file.refusal("normalize_images=False is not supported for a CNN on images of bytes")
    if len(file.weights[f"{file.extractor(leaf.path)}.linear.0.bias"]) != _n_features(leaf):
        raise file.refusal("only SB3's default features_dim and cnn_output_dim are supported")
    # Our CNN takes the shorter of the outer axes for the channels, and frames for more of them.
    shape = leaf.space.shape
    frames = np.arange(n_frames * leaf.size).reshape(n_frames, *shape)
    frames = np.moveaxis(frames, -1, 1) if shape[-1] < shape[0] else frames
    if not np.array_equal(np.concatenate(frames), view.places):
        raise file.refusal(
            f"its CNN reads {shape} as {view.places.shape}, with channels or stacked frames "
            "along another axis than trustclip's CNN has them"
        )


def _n_features(leaf: Leaf) -> int:
    return _FEATURES_OF_AN_ENTRY if leaf.path else _FEATURES_OF_A_LONE_IMAGE


def _inputs(file: Sb3File, policy: Policy, views: Views) -> _Inputs:
    encoder, start = policy.encoder, 0
    places, scales = {}, {}
    for leaf, size in zip(encoder.leaves, encoder.sizes, strict=True):
        view, scale = views[leaf.path], 1.0
        if file.has_cnn_for(leaf.path):
            found, width = np.arange(_n_features(leaf)), _n_features(leaf)
        elif file.has_cnn:  # beside a CNN, each entry's frames are together
            found, width = view.places.ravel(), view.places.size
        else:  # otherwise whole observations follow one another
            frame, within = np.divmod(view.places.ravel(), size)
            found, width = frame * encoder.size + within, size
            scale = 1 / 255 if view.is_image and file.scales_images else 1.0
        places[leaf.path], scales[leaf.path] = start + found, np.full(len(found), scale)
        start += width
    return _Inputs(*(np.concatenate([each[path] for path in views]) for each in (places, scales)))
