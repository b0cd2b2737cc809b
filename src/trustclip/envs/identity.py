"""Tells an env from another of the same spaces, so that it never gets the other's state."""

import inspect
from typing import Any

from trustclip.envs.checks import base_of
from trustclip.envs.saving import layers_of
from trustclip.settings.stored import to_plain

_IGNORED = {"env", "render_mode", "num_envs", "vectorization_mode"}
_LONGEST_VALUE = 200


def identity_of(env: Any) -> dict[str, str]:
    """The env's id and class, and the arguments that its layers keep. Ask before any step."""
    base = base_of(env)
    spec = getattr(base, "spec", None)
    spec = spec if hasattr(spec, "kwargs") else None  # EnvPool's is not Gymnasium's
    arguments = dict(spec.kwargs) if spec else {}
    for layer in reversed(layers_of(env)):
        kept = vars(layer)
        for name in inspect.signature(type(layer).__init__).parameters:
            if name in kept or f"_{name}" in kept:
                arguments[name] = kept.get(name, kept.get(f"_{name}"))
    return {"its id": spec.id if spec else "", "its class": type(base).__name__} | {
        name: str(to_plain(value))[:_LONGEST_VALUE]
        for name, value in arguments.items()
        if name not in _IGNORED
    }


def first_difference(one: dict[str, str], other: dict[str, str]) -> str | None:
    return next((name for name in one | other if one.get(name) != other.get(name)), None)
