"""The compile flags of every CPU kernel, in one place."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core import config, types
from numba.core.registry import CPUDispatcher

from trustclip.backends.compile_cache import keep_on_disk
from trustclip.errors import UsageError

if config.DISABLE_JIT:
    raise UsageError(
        "trustclip's vector kernels cannot run under NUMBA_DISABLE_JIT: unset it, and set "
        "TRUSTCLIP_INTERPRET=1 to run the loops around them as plain Python"
    )

# No fastmath: it would delete the NaN checks. Kernels never allocate, so they count no references.
_FLAGS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_HELPER_FLAGS = {**_FLAGS, "nopython": True, "no_cpython_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and keep it on disk. Python and kernels can both call it."""
    return keep_on_disk(numba.njit(nogil=True, **_FLAGS)(function))


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into the kernels that call it. Called from Python, it runs as Python."""
    return _Helper(function, targetoptions={**_HELPER_FLAGS, "forceinline": True})


def outlined(function: Callable[..., Any]) -> Any:
    """Like `inlined`, for a helper that is too large to repeat at each call."""
    return _Helper(function, targetoptions={**_HELPER_FLAGS})


class _Helper(CPUDispatcher):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.py_func(*arguments, **keywords)

    def get_call_template(self, kinds: Any, named: Any) -> Any:
        """Numba would compile the helper again for each constant that it is called with."""
        return super().get_call_template(tuple(map(_plain, kinds)), named)


def _plain(kind: Any) -> Any:
    if type(kind) in (types.Tuple, types.UniTuple):
        return types.Tuple([*map(_plain, kind)])
    return types.unliteral(kind)
