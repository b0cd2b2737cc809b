"""Reads what older releases stored. `docs/checkpoints.md` lists the differences."""

from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy

_VERSION_1_ALIGNMENT = 16
_TORCH_ORDER = ("log_std", "body", "hidden", "heads")


def upgrade(state: dict[str, Any], version: int) -> dict[str, Any]:
    """All but the names of the weights, which come from the policy: see `name_tensors`."""
    if version == 1:
        space = state["observation_space"]
        is_bytes = space["kind"] == "Box" and space["low"].dtype == np.uint8
        if state["policy_kind"] != "mlp" and is_bytes and 2 <= space["low"].ndim <= 4:
            # Every such space counted as an image, whatever its bounds.
            space["high"] = np.full_like(space["high"], 255)
        for rank in state["ranks"]:
            rank["player"] = None
    if version < 4:
        state["env_may_normalise"] = True  # such wrappers were allowed, and are not recorded
        state["eval_seed"] = state["seed"]  # its best score so far is from those episodes
        for rank in state["ranks"]:
            _deal_recent_episodes(rank)
        if callbacks := state.get("callbacks"):
            callbacks["changes"] = {
                name: [[1, None, first, state["config"][name]]]
                for name, first in callbacks["changed_from"].items()
                if first != state["config"][name]
            }
    return state


def _deal_recent_episodes(rank: dict[str, Any]) -> None:
    """Before version 4, the envs shared one list of the last 100. They get its entries in turn."""
    if (envs := rank["envs"]) is None:
        return

    def dealt(values: Any) -> Array:
        return np.column_stack([np.arange(len(values)) % len(envs["running"]), values])

    ring = envs.pop("recent")
    envs["steps"], n_episodes = envs.pop("counts").tolist()
    oldest_first = np.roll(ring[:n_episodes], -n_episodes, axis=0)
    info = [(key, dealt(values)) for key, values in rank.pop("info", ())]
    rank["recent"] = {"results": dealt(oldest_first), "info": info}


def name_tensors(state: dict[str, Any], policy: Policy) -> dict[str, Any]:
    """Version 1 kept the weights and Adam's state together, and knew them by position."""
    if "optimizer" in state:
        return state
    convert = _from_flat_buffers if policy.design.is_mlp else _from_torch_positions
    weights, optimizer = convert(state["policy"], policy)
    return state | {"policy": weights, "optimizer": optimizer}


def _from_flat_buffers(old: dict[str, Any], policy: Any) -> tuple[Any, Any]:
    def named(flat: Array) -> dict[str, Array]:
        tensors, start = {}, 0
        for part in "actor", "critic", "log_std":
            for name, model in policy.weights().items():
                if name.startswith(part):
                    tensors[name] = flat[start : (start := start + model.size)].reshape(model.shape)
            start += -start % _VERSION_1_ALIGNMENT
        if start != len(flat):
            raise ValueError(f"it holds {len(flat)} parameters, not {start}")
        return tensors

    moments = {"mean": named(old["adam_mean"]), "square": named(old["adam_square"])}
    return named(old["parameters"]), {"steps": old["adam_steps"], **moments}


def _from_torch_positions(old: dict[str, Any], policy: Any) -> tuple[Any, Any]:
    if policy.design.is_cnn:  # in either engine, in the order of torch's parameters
        trained = sorted(policy.weights(), key=lambda name: _TORCH_ORDER.index(name.split(".")[0]))
    else:
        trained = [name for name, each in policy.network.named_parameters() if each.requires_grad]
    names = ["log_std", *(name for name in trained if name != "log_std")]
    optimizer = {"steps": old["updates"]}
    for new, key in ("mean", "exp_avg"), ("square", "exp_avg_sq"), ("steps_of", "step"):
        tensors = optimizer[new] = {names[int(at)]: each[key] for at, each in old["adam"].items()}
        if "log_std" in tensors and key != "step":
            tensors["log_std"] = tensors["log_std"][:, None]
    return old["network"] | {"log_std": old["head"][:, None]}, optimizer
