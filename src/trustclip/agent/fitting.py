"""Completes a new agent's settings from what its env says."""

import math

from trustclip.envs.adapters.base import Description
from trustclip.envs.checks import MASK, shown
from trustclip.envs.spaces.actions import needs_rescaling
from trustclip.envs.spaces.tree import Space
from trustclip.errors import UsageError
from trustclip.policies.design import Design
from trustclip.settings.config import DEFAULT_WIDTHS, PPOConfig

_FEWEST_ROWS, _USUAL_ROWS = 16, 64  # of a minibatch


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


def with_normalised_sets(config: PPOConfig, policy_kind: str) -> PPOConfig:
    """Attention multiplies its inputs together, so it cannot do with large units as an MLP can."""
    is_open = config.norm_obs is None and "normalize" not in config.model_fields_set
    return (
        config.replace(norm_obs=True) if is_open and Design.of(policy_kind).reads_sets else config
    )


def with_named_widths(config: PPOConfig, policy_kind: str) -> PPOConfig:
    """The default `net_arch` puts no layers on a CNN's or a module's features. A named one does."""
    is_named = "net_arch" in config.model_fields_set
    if Design.of(policy_kind).is_mlp or not is_named or config.net_arch != DEFAULT_WIDTHS:
        return config
    return config.replace(net_arch={"pi": DEFAULT_WIDTHS, "vf": DEFAULT_WIDTHS})
