"""Errors whose message is all that a user needs."""

import importlib.util
import traceback


class UsageError(ValueError):
    """A mistake in the user's input. The command line prints it as one line."""


class BadValueError(ValueError):
    """A loss was given a value that it cannot use, or it overflowed."""


def diverged(cause: object) -> FloatingPointError:
    return FloatingPointError(f"training diverged; lower learning_rate or set normalize ({cause})")


def needs_traceback(error: BaseException) -> bool:
    """Whether the message is not enough, as for anything that an env raised."""
    if isinstance(error, UsageError | ChildProcessError):
        return False
    return is_from_env(error) or not isinstance(error, OSError | FloatingPointError | MemoryError)


def is_from_env(error: BaseException) -> bool:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    return any(name.startswith("trustclip.envs.") for name in modules)


def printable(text: object) -> str:
    """`text` with escapes for control characters, and for the bytes of a name that is not UTF-8."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Stop with the install command if one of an extra's modules is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"{purpose} needs {module}. Install the '{extra}' extra: "
                f'in a trustclip checkout, pip install ".[{extra}]"'
            )
