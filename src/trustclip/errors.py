"""Errors whose message is all that a user needs."""

import contextlib
import importlib.util
from collections.abc import Iterator

_MARK = "_trustclip_from_users_code"


class UsageError(ValueError):
    """A mistake in the user's input. The command line prints it as one line."""


class BadValueError(ValueError):
    """A loss was given a value that it cannot use, or it overflowed."""


def diverged(cause: object) -> FloatingPointError:
    return FloatingPointError(f"training diverged; lower learning_rate or set normalize ({cause})")


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Mark what is raised in here as the user's own. It keeps its traceback, and blames no file."""
    try:
        yield
    except (Exception, SystemExit) as error:
        vars(error)[_MARK] = True  # which also comes back from a worker
        raise


def is_from_users_code(error: BaseException) -> bool:
    return _MARK in vars(error)


def needs_traceback(error: BaseException) -> bool:
    """Whether the message is not enough, as for anything that an env raised."""
    if isinstance(error, UsageError | ChildProcessError):
        return False
    if is_from_users_code(error):
        return True
    return not isinstance(error, OSError | FloatingPointError | MemoryError)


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
