"""A saved agent under other settings, or on another env."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from trustclip.envs.sources.making import import_for
from trustclip.errors import UsageError
from trustclip.settings.config import PPOConfig
from trustclip.settings.traits import Trait

_WHY_FIXED = {
    Trait.SHAPES_WEIGHTS: "the weights were trained for it",
    Trait.FIRST_WEIGHTS: "it only sets the first weights",
}


def changed_config(state: Mapping[str, Any], settings: Mapping[str, Any]) -> PPOConfig:
    """A checkpoint's config, with `settings` on top."""
    saved = PPOConfig.from_stored(state["config"])
    config = saved.replace(**settings)
    if config.rescale_actions is None:
        config = config.replace(rescale_actions=saved.rescale_actions)
    if (saved.groups or config.groups) and config.members != saved.members:
        raise UsageError("the agents of groups cannot change: the weights were trained for them")
    for name, own in group_states(state).items():
        before, after = saved.of_group(name), config.of_group(name)
        if "log_std_init" not in {**settings, **config.overrides(name)}:  # a new run sets it later
            after = after.replace(log_std_init=before.log_std_init)
        refuse_misfits(before, after, own["policy_kind"])
    # Both have several spellings, and the saved ones are those that built the networks.
    return config.replace(policy=saved.policy, net_arch=saved.net_arch)


def for_all_groups(earlier: PPOConfig, changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes`, with the `groups` that make them hold over the groups' own earlier settings.

    A group keeps the rest of those, even if `changes` names it again: many were chosen for it.
    """
    later = changes.get("groups", earlier.members)
    if not (earlier.groups and isinstance(later, Mapping)):
        return dict(changes)
    groups = {}
    for name, own in later.items():
        kept = {key: x for key, x in earlier.overrides(name).items() if key not in changes}
        groups[name] = kept | (dict(own) if isinstance(own, Mapping) else {"agents": own})
    return {**changes, "groups": groups}


def group_states(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each policy's part of a checkpoint, by its group. The first one's is at the top."""
    return {state.get("group", ""): state, **state.get("groups", {})}


def with_only(state: dict[str, Any], groups: Sequence[str]) -> dict[str, Any]:
    """A checkpoint of only these groups, in this order. Any change restarts its games."""
    saved = group_states(state)
    if missing := [name for name in groups if name not in saved]:
        raise UsageError(f"the group {missing[0]!r} has no policy, so it must stay in fixed")
    if [*saved] == [*groups]:
        return state
    first, *others = groups
    rest = {"group": first, "groups": {name: saved[name] for name in others}}
    return {**state, **saved[first], **rest, "ranks": [], "snapshots": None}


def refuse_misfits(saved: PPOConfig, config: PPOConfig, policy_kind: str) -> None:
    """Stop if `config` does not suit the weights that were trained with `saved`."""
    before, after = _in_one_spelling(saved), _in_one_spelling(config)
    before["policy"] = policy_kind
    if config.policy in ("auto", saved.policy):
        after["policy"] = policy_kind
    for trait, reason in _WHY_FIXED.items():
        for name in PPOConfig.names_with(trait):
            if before[name] != after[name]:
                shown = "norm_obs (which follows normalize)" if name == "norm_obs" else name
                raise UsageError(
                    f"{shown} cannot change from {before[name]!s:.200} to {after[name]!s:.200}: "
                    f"{reason}"
                )


def _in_one_spelling(config: PPOConfig) -> dict[str, Any]:
    widths = config.net_arch
    both = widths if isinstance(widths, dict) else {"pi": widths, "vf": widths}
    return dict(config) | {
        "net_arch": list(both["pi"]) if both["pi"] == both["vf"] else both,
        "actor_keys": list(config.actor_keys or ()),
        "critic_keys": list(config.critic_keys or ()),
        "rescale_actions": bool(config.rescale_actions),
        "norm_obs": config.normalizes_observations,
    }


def differences(saved: Mapping[str, Any], config: PPOConfig) -> list[str]:
    """The names in `saved`, which is in stored form, for which `config` has another value."""
    wanted = config.stored()
    return [
        name
        for name, value in saved.items()
        if json.dumps(value, sort_keys=True) != json.dumps(wanted[name], sort_keys=True)
    ]


def kwargs_for(env: Any, own_id: str | None, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An agent's `env_kwargs` for another id, less those that tell that id from its own.

    They would override what it is registered with, and so make the agent's own env again.
    """
    if not (kwargs and isinstance(env, str)) or env == own_id:
        return dict(kwargs)
    import_for(env)
    own, other = _registered_with(own_id), _registered_with(env)
    return {
        name: value
        for name, value in kwargs.items()
        if name not in other or (name in own and repr(own[name]) == repr(other[name]))
    }


def _registered_with(env_id: str | None) -> dict[str, Any]:
    if (spec := gym.registry.get((env_id or "").rpartition(":")[2])) is None:
        return {}
    limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
    return spec.kwargs | limit
