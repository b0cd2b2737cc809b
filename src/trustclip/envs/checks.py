"""The boundary: what an env returns, held against Gymnasium's interface and its own spaces.

Drivers recognise the usual types by themselves, and bring everything else here. A value that
would have to be guessed at is refused. One that is wrong but plain in meaning gets a warning.
"""

import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import to_numpy
from trustclip.envs.spaces.tree import Space, leaves
from trustclip.errors import UsageError, users_code

MASK = "action_mask"
MASK_COMES_AND_GOES = f'info["{MASK}"] must come with every reset and step, or with none'
STEPS_BETWEEN_BOUNDS_CHECKS = 1000
PLAIN_NUMBERS = frozenset({float, np.float64, np.float32, int, np.int64})
_BOOLS = (bool, np.bool_)
_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


class InterfaceError(UsageError):
    """A value breaks the interface. Whoever knows the env and the method adds them."""

    def of(self, env: int | None, method: str) -> UsageError:
        return UsageError(f"{'the env' if env is None else f'env {env}'}, in {method}: {self}")


def shown(value: Any) -> str:
    """A value on one short line."""
    with np.printoptions(threshold=8, edgeitems=2):
        text = " ".join(repr(value).split())
    return text if len(text) <= 80 else text[:77] + "..."


def _cure(method: str) -> str:
    return f"return ({', '.join(_RESULTS[method])}), or wrap an old Gym env with Shimmy"


def results_of(method: str, result: Any) -> Any:
    """What `reset` or `step` gave, if that is the right number of values."""
    if not isinstance(result, tuple | list):
        raise InterfaceError(f"it gave {shown(result)}: {_cure(method)}")
    if len(result) != len(_RESULTS[method]):
        raise InterfaceError(f"it gave {len(result)} values: {_cure(method)}")
    return result


@contextmanager
def calling(method: str, env: int | None = None) -> Iterator[None]:
    """Name the env and its method in an error about the interface. Any other is the env's own."""
    try:
        yield
    except InterfaceError as error:
        raise error.of(env, method) from None
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        # An old Gym env fails in the call itself or in a wrapper, before we can see its results.
        if "reset() got an unexpected keyword" in str(error):
            cure = "declare reset(self, *, seed=None, options=None)"
            raise InterfaceError(f"{error}: {cure}").of(env, method) from error
        if method == "step" and "to unpack (expected 5, got 4)" in str(error):
            raise InterfaceError(f"{error}: {_cure(method)}").of(env, method) from error
        with users_code():
            raise


def _lone_number(value: Any) -> Any:
    """The Python number in a number, or in an array, tensor or list of one. Otherwise None."""
    if isinstance(value, numbers.Real):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    is_number = isinstance(value, numbers.Number) and not isinstance(value, complex)
    return value if is_number else None


def as_reward(value: Any) -> float:
    if (number := value if type(value) in PLAIN_NUMBERS else _lone_number(value)) is None:
        raise InterfaceError(f"the reward is {shown(value)}: return one number")
    return float(number)


def as_flags(terminated: Any, truncated: Any) -> tuple[bool, bool]:
    if type(terminated) in _BOOLS and type(truncated) in _BOOLS:
        return bool(terminated), bool(truncated)
    return _as_flag("terminated", terminated), _as_flag("truncated", truncated)


def _as_flag(name: str, value: Any) -> bool:
    number = _lone_number(value)
    if number in (0, 1):
        return bool(number)
    problem = f"{name} is {shown(value)}: return True or False"
    is_empty = value is None or (isinstance(value, dict | list | tuple | str) and not value)
    # A count of reasons to stop is plain. A fraction or NaN is more likely a misplaced reward.
    if not (is_empty or (number is not None and number % 1 == 0)):
        raise InterfaceError(problem)
    warnings.warn(f"the env, in step: {problem}. It was read as {bool(number)}", stacklevel=1)
    return bool(number)


def as_info(method: str, value: Any) -> Mapping[str, Any]:
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if not isinstance(value, Sized) or len(value):  # it might hold a mask
        raise InterfaceError(f"info is {shown(value)}: return a dict as the last value, even {{}}")
    return {}


def warn_if_out_of_bounds(method: str, observation: Any, space: Space) -> bool:
    """Gives True if it warned. Such values are used as they are, so a spot check is enough."""
    for leaf in leaves(space, "observation"):
        if leaf.choices:
            continue  # the encoder checks each of these
        own = leaf.space.feature_space if leaf.is_sequence else leaf.space
        low, high = (own.low, own.high) if isinstance(own, spaces.Box) else (0, 1)
        values = to_numpy(leaf.pick(observation))
        if not (leaf.is_sequence or values.size == leaf.size):
            continue  # a set that leaves out its padding
        values = values.reshape(-1, *own.shape)
        with np.errstate(all="ignore"):
            declared = values.astype(own.dtype)
        outside = (declared < low) | (declared > high)
        if own.dtype.kind != "f":
            outside |= declared != values
        if (strays := values[outside & np.isfinite(values)]).size:
            warnings.warn(
                f"the env, in {method}: the observation holds {strays[0]}, which is not in "
                f"{shown(leaf.space)}. It is used as it is: correct observation_space or the value",
                stacklevel=1,
            )
            return True
    return False


def declared_spaces(env: Any, prefix: str = "") -> tuple[Space, Space]:
    names = f"{prefix}observation_space", f"{prefix}action_space"
    for name in names:
        if not isinstance(space := getattr(env, name, None), spaces.Space):
            raise UsageError(f"the env's {name} is {shown(space)}: set it to a Gymnasium space")
    return getattr(env, names[0]), getattr(env, names[1])


def base_of(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def refuse_repeats(envs: Sequence[Any]) -> None:
    bases = [*map(base_of, envs)]
    if len({*map(id, bases)}) < len(bases):
        kind = type(bases[0]).__name__
        raise UsageError(
            f"the env function gave the same {kind} twice: it must make a new env each time it is "
            "called. If only one can exist, set n_envs=1"
        )
