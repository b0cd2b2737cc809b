"""Completes a new agent's settings from what its env says."""

import math
import warnings

from trustclip.envs.adapters.base import Description
from trustclip.envs.checks import shown
from trustclip.envs.spaces.actions import needs_rescaling
from trustclip.envs.spaces.tree import Space
from trustclip.policies.choose import MLP_KINDS
from trustclip.settings.config import DEFAULT_WIDTHS, PPOConfig

_FEWEST_ROWS, _USUAL_ROWS = 16, 64  # of a minibatch


def with_usual_views(config: PPOConfig, env: Description) -> PPOConfig:
    """Otherwise the actor would read the critic's entries too, and could not be deployed."""
    usual = {name: keys for name, keys in env.views.items() if getattr(config, name) is None}
    if not usual:
        return config
    config = config.replace(**usual)
    if config.actor_keys and config.critic_keys:
        for key in env.observation_space.keys():  # type: ignore[attr-defined]  # noqa: SIM118
            if key not in config.actor_keys + config.critic_keys:
                warnings.warn(
                    f"no network reads the entry {shown(key)}: set actor_keys and critic_keys",
                    stacklevel=4,
                )
    return config


def with_enough_envs(config: PPOConfig) -> PPOConfig:
    """A share of the rollout is meant for many envs. With only one, it may be a handful of rows."""
    if isinstance(config.batch_size, int) or "n_envs" in config.model_fields_set:
        return config
    rows = config.minibatch_size(n_envs=1)
    return config if rows >= _FEWEST_ROWS else config.replace(n_envs=math.ceil(_USUAL_ROWS / rows))


def with_action_units(config: PPOConfig, action_space: Space) -> PPOConfig:
    """This is decided once. From here on the config, and so every file, holds true or false."""
    if config.rescale_actions is not None:
        return config
    return config.replace(rescale_actions=needs_rescaling(action_space, config.log_std_init))


def with_named_widths(config: PPOConfig, policy_kind: str) -> PPOConfig:
    """The default `net_arch` puts no layers on a CNN's or a module's features. A named one does."""
    is_named = "net_arch" in config.model_fields_set
    if policy_kind in MLP_KINDS or not is_named or config.net_arch != DEFAULT_WIDTHS:
        return config
    return config.replace(net_arch={"pi": DEFAULT_WIDTHS, "vf": DEFAULT_WIDTHS})
