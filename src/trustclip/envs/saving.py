"""Saves and restores the state of an environment, where that is possible.

The protocol: an env or wrapper with `save_state() -> dict` and `load_state(state)` is asked for its
own state, as arrays and JSON values. Its `np_random` is saved for it. An env can be saved only if
every layer of it can.
"""

import copy
import inspect
from typing import Any

import gymnasium as gym
import numpy as np

_CLASSIC_CONTROL = "gymnasium.envs.classic_control."
_WRAPPERS = "gymnasium.wrappers."
# The attributes that hold the state of Gymnasium's own classes. Subclasses may hold more.
_KNOWN_STATE = {
    _CLASSIC_CONTROL + "CartPoleEnv": ("state", "steps_beyond_terminated"),
    _CLASSIC_CONTROL + "AcrobotEnv": ("state",),
    _CLASSIC_CONTROL + "MountainCarEnv": ("state",),
    _CLASSIC_CONTROL + "Continuous_MountainCarEnv": ("state",),
    _CLASSIC_CONTROL + "PendulumEnv": ("state",),
    _WRAPPERS + "TimeLimit": ("_elapsed_steps",),
    _WRAPPERS + "OrderEnforcing": (),
    _WRAPPERS + "PassiveEnvChecker": (),
    _WRAPPERS + "ClipAction": (),
    _WRAPPERS + "ClipReward": (),
    _WRAPPERS + "FlattenObservation": (),
    _WRAPPERS + "RescaleAction": (),
}


def layers_of(env: Any) -> list[Any]:
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [env, *layers_of(env.env)] if is_wrapper else [env]


def _known_state(layer: Any) -> tuple[str, ...] | None:
    package = type(layer).__module__.rpartition(".")[0]
    return _KNOWN_STATE.get(f"{package}.{type(layer).__name__}")


def has_protocol(layer: Any) -> bool:
    """Some envs have a method of the same name that does something else, such as write a file."""
    if not (hasattr(layer, "save_state") and hasattr(layer, "load_state")):
        return False
    return not inspect.signature(layer.save_state).parameters


def all_or_none(states: list[Any]) -> list[Any] | None:
    return None if None in states else states


def save_env(env: Any) -> dict[str, Any] | None:
    """The state of an env and its wrappers, or None if some layer cannot give it."""
    states = []
    for layer in layers_of(env):
        if has_protocol(layer):
            state = copy.deepcopy(layer.save_state())
        elif (names := _known_state(layer)) is not None:
            state = {name: getattr(layer, name) for name in names}
            state |= {"state": np.array(state["state"])} if "state" in state else {}
        else:
            return None
        states.append({"class": type(layer).__name__, "state": state})
    return {"layers": states, "random": env.unwrapped.np_random.bit_generator.state}


def load_env(env: Any, saved: dict[str, Any] | None) -> bool:
    """Restore an env that has been reset. Gives False if `saved` is not from one like it."""
    layers = layers_of(env)
    classes = [type(layer).__name__ for layer in layers]
    if saved is None or classes != [each["class"] for each in saved["layers"]]:
        return False
    for layer, each in zip(layers, saved["layers"], strict=True):
        if has_protocol(layer):
            layer.load_state(each["state"])
        elif (names := _known_state(layer)) is not None:
            vars(layer).update({name: each["state"][name] for name in names})
        else:
            return False
    env.unwrapped.np_random.bit_generator.state = saved["random"]
    return True
