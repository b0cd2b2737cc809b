"""Saves and restores the state of an environment, where that is possible.

The protocol: an env or wrapper with `save_state() -> dict` and `load_state(state)` is asked for its
own state, as arrays, bytes and plain values. Its `np_random` is saved for it. An env can be saved
only if every layer of it can.
"""

import inspect
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip import trees
from trustclip.envs.checks import base_of, shown
from trustclip.envs.spaces.integers import DiscreteAction
from trustclip.errors import users_code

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
_TAG = "$type"
_TAGGED = {kind.__name__: kind for kind in (bytes, tuple, set, dict, DiscreteAction)}
_EXACT = {type(None), bool, int, float, str, list, np.ndarray, *_TAGGED.values()}
_STORED_DTYPES = {np.dtype(code).name for code in "?efd" + np.typecodes["AllInteger"]}


def layers_of(env: Any) -> list[Any]:
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [env, *layers_of(env.env)] if is_wrapper else [env]


def _known_state(layer: Any) -> tuple[str, ...] | None:
    package = type(layer).__module__.rpartition(".")[0]
    return _KNOWN_STATE.get(f"{package}.{type(layer).__name__}")


def is_known(env: Any) -> bool:
    """Whether this is a classic-control env of Gymnasium's, in wrappers that run no user's code."""
    return all(_known_state(layer) is not None for layer in layers_of(env))


def save_np_random(env: Any) -> Any:
    """The state of an env's own generator, or None if it has none of NumPy's."""
    generator = getattr(base_of(env), "np_random", None)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None


def load_np_random(env: Any, state: Any) -> None:
    generator = getattr(base_of(env), "np_random", None) if state else None
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state


def has_protocol(layer: Any) -> bool:
    """A method's name is not enough: it may write a file, or be forwarded by a wrapper."""
    if not all(inspect.getattr_static(layer, name, None) for name in ("save_state", "load_state")):
        return False
    try:
        inspect.signature(layer.load_state).bind(None)
        return not inspect.signature(layer.save_state).parameters
    except (TypeError, ValueError):
        return False


def own_state(layer: Any) -> dict[str, Any] | None:
    """{"state": a copy of what `save_state` gives}, or None if no checkpoint could hold that."""
    with users_code():
        state = layer.save_state()
    try:
        return {"state": packed(state)}
    except UnstorableError as error:
        warnings.warn(
            f"{type(layer).__name__}.save_state gave {error}, which cannot be saved, so a resumed "
            "run will restart its episodes: give arrays, bytes and plain values",
            stacklevel=1,
        )
        return None


def load_own_state(layer: Any, stored: Any) -> None:
    state = unpacked(stored)
    with users_code():
        layer.load_state(state)


class UnstorableError(Exception):
    """No checkpoint can hold a value. The message names it."""


def packed(state: Any, exact: bool = False) -> Any:
    """A copy made of arrays and JSON values. Types that JSON would lose or change are tagged.

    With `exact`, a type that would come back as another, as a Counter would, is refused.
    """
    return trees.encode(state, lambda value, _: _stand_in(value, exact))


def unpacked(stored: Any) -> Any:
    """What `packed` was given."""
    return trees.decode(stored, _original)


def _stand_in(value: Any, exact: bool) -> Any:
    if exact and not (type(value) in _EXACT or isinstance(value, np.generic)):
        raise UnstorableError(f"a {type(value).__name__}")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _STORED_DTYPES:
        if isinstance(value, np.ndarray):
            return value.copy()
        return {_TAG: "scalar", "dtype": value.dtype.name, "value": value.item()}
    if type(value) is DiscreteAction:
        return {_TAG: "DiscreteAction", "value": int(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        return {_TAG: "bytes", "value": np.frombuffer(value, np.uint8)}
    if type(value) in (tuple, set):
        return {_TAG: type(value).__name__, "value": list(value)}
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, dict):
        raise UnstorableError(shown(value))
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        return value
    return {_TAG: "dict", "value": [*map(list, value.items())]}


def _original(stored: dict[str, Any]) -> Any:
    if _TAG not in stored:
        return stored
    if stored[_TAG] == "scalar":
        return np.dtype(stored["dtype"]).type(stored["value"])
    return _TAGGED[stored[_TAG]](stored["value"])


def all_or_none(states: list[Any]) -> list[Any] | None:
    return None if None in states else states


def save_env(env: Any) -> dict[str, Any] | None:
    """The state of an env and its wrappers, or None if some layer cannot give it."""
    states = []
    for layer in layers_of(env):
        if has_protocol(layer):
            if (saved := own_state(layer)) is None:
                return None
            state = saved["state"]
        elif (names := _known_state(layer)) is not None:
            state = {name: getattr(layer, name) for name in names}
            state |= {"state": np.array(state["state"])} if "state" in state else {}
        else:
            return None
        states.append({"class": type(layer).__name__, "state": state})
    return {"layers": states, "random": save_np_random(env)}


def load_env(env: Any, saved: dict[str, Any] | None) -> bool:
    """Restore an env that has been reset. Gives False if `saved` is not from one like it."""
    layers = layers_of(env)
    classes = [type(layer).__name__ for layer in layers]
    if saved is None or classes != [each["class"] for each in saved["layers"]]:
        return False
    for layer, each in zip(layers, saved["layers"], strict=True):
        if has_protocol(layer):
            load_own_state(layer, each["state"])
        elif (names := _known_state(layer)) is not None:
            vars(layer).update({name: each["state"][name] for name in names})
        else:
            return False
    load_np_random(env, saved["random"])
    return True


def save_batch(env: Any) -> dict[str, Any] | None:
    """The state of a vector env. Its outermost layer answers for any that has no protocol."""
    if not has_protocol(env):
        return None
    saved = all_or_none([own_state(layer) for layer in layers_of(env) if has_protocol(layer)])
    if saved is None:
        return None
    outermost, *inner = (each["state"] for each in saved)
    return {"vector": outermost, "inner": inner, "random": save_np_random(env)}


def load_batch(env: Any, saved: Any) -> bool:
    if not (has_protocol(env) and isinstance(saved, dict) and "vector" in saved):
        return False
    layers = filter(has_protocol, layers_of(env))
    states = [saved["vector"], *saved.get("inner", ())]
    for layer, state in zip(layers, states, strict=False):  # older files hold only the outermost
        load_own_state(layer, state)
    load_np_random(env, saved.get("random"))
    return True
