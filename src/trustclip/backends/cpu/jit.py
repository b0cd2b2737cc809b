"""The compile flags of every CPU kernel, in one place."""

from collections.abc import Callable
from typing import Any

from numba.core import config, types
from numba.core.registry import CPUDispatcher

from trustclip.backends.compile_cache import keep_on_disk
from trustclip.backends.compile_pipeline import HelperCompiler, KernelCompiler, MethodCompiler
from trustclip.errors import UsageError

if config.DISABLE_JIT:
    raise UsageError(
        "trustclip's vector kernels cannot run under NUMBA_DISABLE_JIT: unset it, and set "
        "TRUSTCLIP_INTERPRET=1 to run the loops around them as plain Python"
    )

# No fastmath: it would delete the NaN checks. Kernels never allocate, so they count no references.
_FLAGS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and keep it on disk. Python and kernels can both call it."""
    return keep_on_disk(_Kernel(function, KernelCompiler, nogil=True))


def method_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that is called only through its address."""
    return keep_on_disk(_Kernel(function, MethodCompiler, no_cpython_wrapper=True))


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into the kernels that call it. Called from Python, it runs as Python."""
    return _Helper(function, HelperCompiler, no_cpython_wrapper=True, forceinline=True)


def outlined(function: Callable[..., Any]) -> Any:
    """Like `inlined`, for a helper that is too large to repeat at each call."""
    return _Helper(function, HelperCompiler, no_cpython_wrapper=True)


class _Kernel(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], compiler: type, **flags: bool) -> None:
        super().__init__(function, targetoptions=_FLAGS | flags, pipeline_class=compiler)

    def get_call_template(self, kinds: Any, named: Any) -> Any:
        """Numba would compile it again for each constant that it is called with."""
        return super().get_call_template(tuple(map(_plain, kinds)), named)


class _Helper(_Kernel):
    def add_overload(self, compiled: Any) -> None:
        """Kernels look a callee up by its entry point. A helper has none, so it gets a stand-in."""
        key = object()
        self.targetctx.insert_user_function(key, compiled.fndesc, [compiled.library])
        self.overloads[compiled.signature.args] = compiled._replace(entry_point=key)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.py_func(*arguments, **keywords)


def _plain(kind: Any) -> Any:
    if type(kind) in (types.Tuple, types.UniTuple):
        return types.Tuple([*map(_plain, kind)])
    return types.unliteral(kind)
