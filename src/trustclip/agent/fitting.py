"""Completes a new agent's settings from what its env says."""

import warnings

from trustclip.envs.adapters.base import Description
from trustclip.envs.checks import shown
from trustclip.settings.config import PPOConfig

_FEWEST_ROWS = 16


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


def warn_of_small_minibatches(config: PPOConfig) -> None:
    """A share of the rollout is meant for many envs, and an id gives one unless asked for more."""
    rows = config.minibatch_size(config.n_envs)
    if isinstance(config.batch_size, str) and rows < _FEWEST_ROWS:
        message = f"batch_size {config.batch_size} is only {rows} rows: raise n_envs"
        warnings.warn(message, stacklevel=4)
