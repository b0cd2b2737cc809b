"""The compile flags of every CPU kernel, in one place."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import types

from trustclip.backends.compile_cache import keep_on_disk

# No fastmath: it would delete the NaN checks. Kernels never allocate, so they count no references.
_FLAGS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point on first use, without the GIL, and keep it on disk."""
    return keep_on_disk(numba.njit(nogil=True, **_FLAGS)(function))


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper that only kernels call."""
    return _helper(function, forceinline=True)


def outlined(function: Callable[..., Any]) -> Any:
    """Compile a helper that is too large to repeat at each call."""
    return _helper(function)


def _helper(function: Callable[..., Any], **options: bool) -> Any:
    helper = numba.njit(no_cpython_wrapper=True, **options, **_FLAGS)(function)
    resolve = helper.get_call_template
    # Numba would compile it again for each constant that it is called with.
    helper.get_call_template = lambda kinds, named: resolve(tuple(map(_plain, kinds)), named)
    return helper


def _plain(kind: Any) -> Any:
    if type(kind) in (types.Tuple, types.UniTuple):
        return types.Tuple([*map(_plain, kind)])
    return types.unliteral(kind)
