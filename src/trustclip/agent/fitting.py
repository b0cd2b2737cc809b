"""Completes a new agent's settings from what its env says."""

import math
from collections.abc import Mapping
from typing import Any

from trustclip.envs.adapters.base import Description
from trustclip.envs.checks import MASK, shown
from trustclip.envs.spaces.actions import needs_rescaling
from trustclip.envs.spaces.tree import Space
from trustclip.errors import UsageError
from trustclip.policies.choose import policy_kind
from trustclip.policies.design import Design
from trustclip.settings.config import DEFAULT_WIDTHS, PPOConfig
from trustclip.settings.traits import Trait

_FEWEST_ROWS, _USUAL_ROWS = 16, 64  # of a minibatch


def fitted(config: PPOConfig, env: Description, module: Any, is_imported: bool) -> PPOConfig:
    """The settings of one policy. If it `is_imported`, its entries are as `config` says."""
    if module is not None and config.policy != "auto":
        raise UsageError(f"give a policy module or the setting policy={config.policy!r}, not both")
    if env.fixed_size is None:
        config = with_enough_envs(config)
    elif env.fixed_size != config.n_envs:
        if "n_envs" in config.model_fields_set:
            raise UsageError(
                f"n_envs is {config.n_envs}, but the env that was given has {env.fixed_size}"
            )
        config = config.model_copy(update={"n_envs": env.fixed_size})
    if not is_imported:
        config = with_usual_skipping(with_usual_views(config, env), env)
    if env.roster.agents:
        config.refuse(("actor_keys", "critic_keys"), "an env of one agent: see critic_state")
    config = with_action_units(config, env.action_space)
    kind = policy_kind(env.policy_space, config, module)
    return with_normalised_sets(with_named_widths(config, kind), kind)


def with_groups(given: PPOConfig, own: Mapping[str, PPOConfig]) -> PPOConfig:
    """Settings from which `of_group` gives each of these. What they share stands only once."""
    first = next(iter(own.values()))
    if not given.groups:
        return first
    before = {group: given.of_group(group) for group in own}
    shared, overrides = {}, {group: given.overrides(group) for group in given.members}
    for name in PPOConfig.model_fields:
        chosen = {
            group: getattr(config, name)
            for group, config in own.items()
            if name in config.model_fields_set - before[group].model_fields_set
            or getattr(config, name) != getattr(before[group], name)
        }
        values = [*chosen.values()]
        is_alike = len(values) == len(own) and values.count(values[0]) == len(values)
        is_open = not any(name in each for each in overrides.values())
        if values and (Trait.WHOLE_GAME in given.traits_of(name) or (is_alike and is_open)):
            shared[name] = values[0]
        else:
            for group in chosen:
                overrides[group][name] = own[group].stored()[name]
    groups = {name: {"agents": agents, **overrides[name]} for name, agents in given.members.items()}
    return given.replace(**shared, groups=groups)


def with_usual_views(config: PPOConfig, env: Description) -> PPOConfig:
    """Otherwise the actor would read the critic's entries too, and could not be deployed."""
    if config.actor_keys and config.critic_keys == ():  # rsl_rl 3's rule
        has_own = "critic" in getattr(env.observation_space, "spaces", ())
        config = config.replace(critic_keys=("critic",) if has_own else config.actor_keys)
    usual = {name: keys for name, keys in env.views.items() if getattr(config, name) is None}
    if not usual:
        return config
    if env.roster.agents:
        raise UsageError(
            f"the actor would read the critic's entry {shown(env.views['critic_keys'][0])}: have "
            "the game give that from state() instead, and set critic_state"
        )
    config = config.replace(**usual)
    if "actor_keys" in usual and config.critic_keys:
        placed = *usual["actor_keys"], *config.critic_keys, *env.views.get("critic_keys", ()), MASK
        for key in env.observation_space.keys():  # type: ignore[attr-defined]  # noqa: SIM118
            if key not in placed:
                raise UsageError(
                    f"no network would read the entry {shown(key)}: set actor_keys to the entries "
                    f"that the actor sees, such as {list(usual['actor_keys'])}"
                )
    return config


def with_usual_skipping(config: PPOConfig, env: Description) -> PPOConfig:
    """One simulation that blows up, among millions of steps, should not end a run."""
    is_open = env.can_blow_up and "on_bad_step" not in config.model_fields_set
    return config.replace(on_bad_step="skip") if is_open else config


def with_enough_envs(config: PPOConfig) -> PPOConfig:
    """A share of the rollout is meant for many envs. With only one, it may be a handful of rows."""
    if isinstance(config.batch_size, int) or "n_envs" in config.model_fields_set:
        return config
    rows = config.minibatch_size(n_envs=1)
    return config if rows >= _FEWEST_ROWS else config.replace(n_envs=math.ceil(_USUAL_ROWS / rows))


def with_action_units(config: PPOConfig, action_space: Space) -> PPOConfig:
    """This is decided once, for a new agent. In a stored config, none means false."""
    if config.rescale_actions is None and needs_rescaling(action_space, config.log_std_init):
        return config.replace(rescale_actions=True)
    return config


def with_normalised_sets(config: PPOConfig, kind: str) -> PPOConfig:
    """Attention multiplies its inputs together, so it cannot do with large units as an MLP can."""
    is_open = config.norm_obs is None and "normalize" not in config.model_fields_set
    return config.replace(norm_obs=True) if is_open and Design.of(kind).reads_sets else config


def with_named_widths(config: PPOConfig, kind: str) -> PPOConfig:
    """The default `net_arch` puts no layers on a CNN's or a module's features. A named one does."""
    is_named = "net_arch" in config.model_fields_set
    if Design.of(kind).is_mlp or not is_named or config.net_arch != DEFAULT_WIDTHS:
        return config
    return config.replace(net_arch={"pi": DEFAULT_WIDTHS, "vf": DEFAULT_WIDTHS})
