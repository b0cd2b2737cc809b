"""A saved agent under other settings, or on another env."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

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


def warn_of_kwargs(config: PPOConfig, own_id: str | None, env: Any) -> None:
    """Kwargs that were meant for one env override those that another is registered with."""
    if config.env_kwargs and isinstance(env, str) and env != own_id:
        warnings.warn(
            f"{env} is made with the agent's own env_kwargs, {config.env_kwargs!r:.200}: to do "
            "without, set env_kwargs to {} (on the command line, a bare --env-kwargs)",
            stacklevel=4,
        )
