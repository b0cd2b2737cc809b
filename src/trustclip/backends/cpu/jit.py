"""The decorators that make CPU kernels and their helpers."""

from collections.abc import Callable
from typing import Any

from numba.core import config

from trustclip.backends.compiling.cache import keep_on_disk
from trustclip.backends.compiling.dispatchers import Helper, Kernel
from trustclip.backends.compiling.pipeline import HelperCompiler, KernelCompiler, MethodCompiler
from trustclip.errors import UsageError

if config.DISABLE_JIT:
    raise UsageError(
        "trustclip's vector kernels cannot run under NUMBA_DISABLE_JIT: unset it, and set "
        "TRUSTCLIP_INTERPRET=1 to run the loops around them as plain Python"
    )


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and keep it on disk. Python and kernels can both call it."""
    return keep_on_disk(Kernel(function, KernelCompiler, nogil=True))


def method_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that is called only through its address."""
    return keep_on_disk(Kernel(function, MethodCompiler, no_cpython_wrapper=True))


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into the kernels that call it. Called from Python, it runs as Python."""
    return Helper(function, HelperCompiler, no_cpython_wrapper=True, forceinline=True)


def outlined(function: Callable[..., Any]) -> Any:
    """Like `inlined`, for a helper that is too large to repeat at each call."""
    return Helper(function, HelperCompiler, no_cpython_wrapper=True)
