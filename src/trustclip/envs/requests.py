"""Calls a method of an env, or reads or sets an attribute, through whatever wraps it."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from trustclip.errors import UsageError, users_code

# Where the wrappers of Gymnasium, PettingZoo and SB3 keep what they wrap.
_INNER = ("env", "aec_env", "venv", "_vec_env")
_ABSENT = object()


class Request(NamedTuple):
    """What a callback asks of the envs, as plain data that a worker can be sent."""

    verb: Literal["call", "get_attr", "set_attr"]
    name: str
    arguments: Sequence[Any]
    """For `set_attr`, the value."""
    keywords: Mapping[str, Any]

    def put_to(self, env: Any) -> Any:
        """The answer of the outermost layer that has the name."""
        if (owner := _owner_of(self.name, env)) is None:
            kind = type(_layers(env)[-1]).__name__
            raise UsageError(f"neither {kind} nor any wrapper of it has {self.name!r}")
        if self.verb == "set_attr":
            # Each env gets its own copy, as it would in a worker.
            return setattr(owner, self.name, copy.deepcopy(self.arguments[0]))
        found = getattr(owner, self.name)
        if self.verb == "get_attr":
            return found
        if not callable(found):
            raise UsageError(f"the env's {self.name!r} is not a method: use get_attr or set_attr")
        with users_code():
            return found(*self.arguments, **self.keywords)

    def put_to_batch(self, batch: Any) -> list[Any]:
        """A vector env's answers: each env's if those have the name, and else its own."""
        base = batch.unwrapped
        if hasattr(base, "call") and all(base.call("has_wrapper_attr", self.name)):
            if self.verb == "call":
                return list(base.call(self.name, *self.arguments, **self.keywords))
            # Its own `set_attr` would spread a list over the envs, or stop at a wrapper.
            method = self.verb.replace("_attr", "_wrapper_attr")
            return list(base.call(method, self.name, *copy.deepcopy(self.arguments)))
        return [self.put_to(batch)]


def _owner_of(name: str, env: Any) -> Any:
    """Some wrappers forward what is read, but not what is set. So having a name is not enough."""
    layers = _layers(env)
    for layer in layers:
        if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT:
            return layer
    return next((layer for layer in reversed(layers) if hasattr(layer, name)), None)


def _layers(env: Any) -> list[Any]:
    layers = [env]
    while True:
        found = (getattr(layers[-1], "__dict__", {}).get(name) for name in _INNER)
        inner = next((each for each in found if hasattr(each, "step")), None)
        if inner is None or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)
