"""Fits a policy that reads sets to an env, or to observations, with another number of rows.

Any other policy stays as it is. So does one that cannot fit, which is then refused as usual.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gymnasium import spaces

from trustclip.envs.adapters.base import Description
from trustclip.envs.checks import MASK
from trustclip.envs.spaces.sets import sets_in
from trustclip.envs.spaces.tree import Leaf, leaves
from trustclip.errors import UsageError
from trustclip.policies.base import Policy


def for_env(policy: Policy, env: Description) -> Policy:
    if not policy.design.reads_sets:
        return policy
    room = {x.path: x.space.shape[0] for x in sets_in(env.policy_space) if not x.is_sequence}
    if (pointer := policy.codec.pointer) and pointer.rows.is_sequence:
        for leaf in leaves(env.action_space, "action"):
            if leaf.path == pointer.action.path and isinstance(leaf.space, spaces.Discrete):
                room[pointer.rows.path] = int(leaf.space.n)
    return policy.with_room(room)


def for_observations(policy: Policy, observations: Any, masks: Any) -> Policy:
    """`observations` is a list or a vector env's batch. `masks` has one for each, or is None."""
    if not policy.design.reads_sets:
        return policy
    pointer, room = policy.codec.pointer, {}
    for leaf, _ in policy.training_encoder.sets:
        if not (lengths := _lengths(policy, leaf, observations)):
            continue
        if not leaf.is_sequence:
            room[leaf.path] = max(*lengths, 1)
        elif pointer and leaf.path == pointer.rows.path:
            room[leaf.path] = _choices(policy, lengths, observations, masks) or leaf.n_rows
    return policy.with_room(room)


def _choices(policy: Policy, lengths: list[int], observations: Any, masks: Any) -> int:
    """A `Sequence` does not say how large the env's action space is, but a mask may."""
    codec, sizes = policy.codec, list[int]()
    assert codec.pointer
    n_others = codec.mask_size - codec.pointer.rows.n_rows
    if codec.mask_columns:
        entry = next(leaf for leaf in policy.encoder.leaves if leaf.path[:1] == (MASK,))
        if entry.path == (MASK,):
            return max(_lengths(policy, entry, observations), default=n_others) - n_others
    with suppress(TypeError):
        sizes = [codec.mask_entries(each).size - n_others for each in masks if each is not None]
    for size, length in zip(sizes, lengths, strict=False):
        if size < length:
            raise UsageError(f"the action mask has entries for {size} rows, but there are {length}")
    if n_others and sizes:
        return sizes[0]
    return max(*lengths, *sizes, codec.pointer.rows.n_rows)


def _lengths(policy: Policy, leaf: Leaf, observations: Any) -> list[int]:
    """Empty for what is no batch of such entries: the encoder will say what is wrong."""
    is_tuple = isinstance(observations, tuple) and isinstance(policy.encoder.space, spaces.Tuple)
    is_nested = is_tuple or isinstance(observations, Mapping)
    try:
        return [*map(len, leaf.pick(observations) if is_nested else map(leaf.pick, observations))]
    except (LookupError, TypeError):
        return []
