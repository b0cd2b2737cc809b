"""Finds out whether an env's class or function is to be told how many envs to hold."""

import inspect
from functools import partial
from typing import Any

import gymnasium as gym

from trustclip.settings.config import PPOConfig

_NAMES = ("num_envs", "n_envs")  # Gymnasium's and Stable-Baselines3's


def size_argument(maker: Any, config: PPOConfig) -> str | None:
    """The argument that gets `n_envs`. A size that the user gave in another way stands."""
    if not callable(maker) or (isinstance(maker, type) and issubclass(maker, gym.Env)):
        return None
    given = {*config.env_kwargs, *(maker.keywords if isinstance(maker, partial) else ())}
    for name, parameter in inspect.signature(maker).parameters.items():
        is_wanted = parameter.default is parameter.empty or "n_envs" in config.model_fields_set
        if name in _NAMES and name not in given and is_wanted:
            return name
    return None
