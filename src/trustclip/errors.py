"""Errors whose message is all that a user needs."""

import importlib.util


class UsageError(ValueError):
    """A mistake in the user's input. The command line prints it as one line."""


class BadValueError(ValueError):
    """A loss was given a value that it cannot use, or it overflowed."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Stop with the install command if one of an extra's modules is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"{purpose} needs {module}. Install the '{extra}' extra: "
                f'in a trustclip checkout, pip install ".[{extra}]"'
            )
