"""Takes a `VecNormalize` off an env, since an imported agent normalises for itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from trustclip.envs.adapters.sb3 import is_vec_env, vec_env_layers
from trustclip.envs.sources.making import is_env
from trustclip.errors import UsageError

_CHANGE_NOTHING = ("VecMonitor", "VecCheckNan")


class FrameStack(NamedTuple):
    """A `VecFrameStack` around the `VecNormalize`. The agent takes over its job too."""

    stacked: Any
    """SB3's `StackedObservations`."""
    follows_transpose: bool

    @property
    def n_frames(self) -> int:
        return int(self.stacked.n_stack)

    def is_along_first_axis(self, path: tuple[Any, ...]) -> bool:
        stacked = self.stacked.sub_stacked_observations[path[0]] if path else self.stacked
        return bool(stacked.channels_first)


class Unwrapped(NamedTuple):
    """An env, and the wrappers that were taken off it."""

    env: Any
    vec_normalize: Any = None
    frame_stack: FrameStack | None = None


def layers_of(env: Any) -> list[Any]:
    return vec_env_layers(env) if is_vec_env(env) else []


def unwrap(env: Any) -> Unwrapped:
    """An env with no `VecNormalize` keeps all its wrappers."""
    layers = layers_of(env)
    kinds = [type(layer).__name__ for layer in layers]
    if "VecNormalize" not in kinds:
        return Unwrapped(env)
    at, frame_stack, is_transposed = kinds.index("VecNormalize"), None, False
    for layer in reversed(layers[:at]):
        kind = type(layer).__name__
        if kind == "VecFrameStack" and frame_stack is None:
            frame_stack = FrameStack(layer.stacked_obs, is_transposed)
        elif kind == "VecTransposeImage":
            is_transposed |= not layer.skip
        elif kind not in _CHANGE_NOTHING:
            raise UsageError(
                f"{kind} wraps the VecNormalize: give the env without it, and pass it as "
                "vec_normalize="
            )
    return Unwrapped(layers[at].venv, layers[at], frame_stack)


def without_vec_normalize(env: Any) -> Any:
    """For an id, a ready env, or a function that makes one."""
    return partial(_make_unwrapped, env) if callable(env) and not is_env(env) else unwrap(env).env


def _make_unwrapped(make: Callable[..., Any], /, **kwargs: Any) -> Any:
    return unwrap(make(**kwargs)).env
