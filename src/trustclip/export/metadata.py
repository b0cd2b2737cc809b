"""What an ONNX file says of itself, for whoever wires it to a robot. Each value is JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from trustclip.envs.spaces.actions import UNBOUNDED, holds_reals
from trustclip.envs.spaces.tree import Leaf, end_to_end, is_image
from trustclip.policies.base import Policy


def add_metadata(
    model: onnx.ModelProto, policy: Policy, origin: Path | None, source: Mapping[str, Any]
) -> None:
    """`origin` is the run or the file that the agent comes from, and `source` says more of it."""
    leaves = policy.encoder.leaves
    names, _ = policy.encoder.features(policy.config.feature_names)
    entries = zip(
        leaves, end_to_end(x.row_size if x.n_rows else x.size for x in leaves), strict=True
    )
    values = {
        "input_names": {
            policy.name_of(x): names[own] for x, own in entries if not is_image(x.space)
        },
        "action_bounds": {policy.name_of(leaf): _bounds(leaf) for leaf in policy.codec.leaves},
        # A model is handed on, so it does not hold the whole path, with the user's name in it.
        "source": {"run": origin and f"{origin.parent.name}/{origin.name}", **source},
    }
    onnx.helper.set_model_props(model, {name: json.dumps(each) for name, each in values.items()})


def _bounds(leaf: Leaf) -> dict[str, list[Any]]:
    """Each entry's lowest and highest value, or None where it has none."""
    if holds_reals(leaf):
        low, high = (
            [bound if abs(bound) < UNBOUNDED else None for bound in each.ravel().tolist()]
            for each in (leaf.space.low, leaf.space.high)
        )
        return {"low": low, "high": high}
    choices = leaf.choices or [(0, 2)] * leaf.size
    return {"low": [first for first, _ in choices], "high": [first + n - 1 for first, n in choices]}
