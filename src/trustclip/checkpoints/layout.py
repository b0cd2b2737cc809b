"""What a checkpoint's tree must hold. Files of versions 1 and 2 have no checksum to tell damage."""

from typing import Any

import numpy as np

from trustclip import trees
from trustclip.backends.cpu.moments import EPSILON
from trustclip.envs.stepping.normalize import TRIAL

_NONE, _NUMBER = type(None), (int, float)
# Of each part, the keys that every version has, and the types of their values.
_STATE = {
    "env": (str, _NONE),
    "seed": int,
    "config": dict,
    "policy_kind": str,
    "observation_space": dict,
    "action_space": dict,
    "policy": dict,
    "normalizers": dict,
    "masked": bool,
    "progress": dict,
    "ranks": list,
    "predict_random": dict,
    "last_update": (dict, _NONE),
}
_PROGRESS = dict.fromkeys(["iteration", "steps", "episodes", "seconds", "planned_steps"], _NUMBER)
_RANK = {"envs": (dict, _NONE), "player": (dict, _NONE), "random": dict}
_LAST_UPDATE = {"log_ratios": np.ndarray, "advantages": np.ndarray, "clip_range": _NUMBER}


def check_layout(state: dict[str, Any]) -> None:
    """Raises ValueError. The networks check the weights, and the envs their own state."""
    _require(state, _STATE)
    _require(state["progress"], _PROGRESS)
    for rank in state["ranks"]:
        _require(rank, _RANK)
    if state["last_update"] is not None:
        _require(state["last_update"], _LAST_UPDATE)
    for name, moments in state["normalizers"].items():
        if name.endswith(TRIAL):  # its normaliser checks that
            continue
        count, mean, squares = moments
        is_finite = np.isfinite([count, mean, squares]).all()
        if not (is_finite and (count > 0).all() and (squares > -EPSILON * count).all()):
            raise ValueError(f"its statistics of {name} are impossible")
    # Version 1 kept Adam's state with the weights.
    adam = state.get("optimizer") or {
        key.removeprefix("adam_"): each for key, each in state["policy"].items() if "adam" in key
    }
    arrays = (leaf for _, leaf in trees.leaves(adam) if isinstance(leaf, np.ndarray))
    if adam.get("steps", 0) < 0 or any(np.isnan(each).any() for each in arrays):
        raise ValueError("its optimiser's state is impossible")


def _require(part: dict[str, Any], types: dict[str, Any]) -> None:
    for name, kind in types.items():
        if name not in part or not isinstance(part[name], kind):
            raise ValueError(f"it has no usable {name}")
