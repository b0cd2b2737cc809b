"""A saved agent under other settings, or on another env."""

import json
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from trustclip.envs.sources.making import import_for
from trustclip.errors import UsageError
from trustclip.settings.config import LSTM_SETTINGS, PPOConfig

_SHAPES, _STARTS = "the weights were trained for it", "it only sets the first weights"


def _built_in(config: PPOConfig) -> dict[str, tuple[Any, str]]:
    """The settings that are part of the weights, each in one spelling and with the reason."""
    widths = config.net_arch
    both = widths if isinstance(widths, dict) else {"pi": widths, "vf": widths}
    return {
        "net_arch": (list(both["pi"]) if both["pi"] == both["vf"] else both, _SHAPES),
        "activation": (config.activation, _SHAPES),
        "use_sde": (config.use_sde, _SHAPES),
        "frame_stack": (config.frame_stack, _SHAPES),
        **{name: (getattr(config, name), _SHAPES) for name in LSTM_SETTINGS},
        "actor_keys": (list(config.actor_keys or ()), _SHAPES),
        "critic_keys": (list(config.critic_keys or ()), _SHAPES),
        "agent_index": (config.agent_index, _SHAPES),
        "critic_state": (config.critic_state, _SHAPES),
        "norm_obs (which follows normalize)": (config.normalizes_observations, _SHAPES),
        "norm_epsilon": (config.norm_epsilon, _SHAPES),
        "center_rewards": (config.center_rewards, _SHAPES),
        "rescale_actions": (config.rescale_actions, _SHAPES),
        "ortho_init": (config.ortho_init, _STARTS),
        "log_std_init": (config.log_std_init, _STARTS),
    }


def changed_config(state: Mapping[str, Any], settings: Mapping[str, Any]) -> PPOConfig:
    """A checkpoint's config, with `settings` on top."""
    saved = PPOConfig.from_stored(state["config"])
    config = saved.replace(**settings)
    if config.rescale_actions is None:
        config = config.replace(rescale_actions=saved.rescale_actions)
    refuse_misfits(saved, config, state["policy_kind"])
    # Both have several spellings, and the saved ones are those that built the networks.
    return config.replace(policy=saved.policy, net_arch=saved.net_arch)


def refuse_misfits(saved: PPOConfig, config: PPOConfig, policy_kind: str) -> None:
    if config.policy not in ("auto", saved.policy, policy_kind):
        raise UsageError(f"policy cannot change from {policy_kind}: {_SHAPES}")
    wanted = _built_in(config)
    for name, (value, reason) in _built_in(saved).items():
        if wanted[name][0] != value:
            raise UsageError(f"{name} cannot change from {value} to {wanted[name][0]}: {reason}")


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
