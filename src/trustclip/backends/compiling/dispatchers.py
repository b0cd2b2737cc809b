"""Numba's dispatchers, with our flags and our compilers."""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.core.registry import CPUDispatcher

# No fastmath: it would delete the NaN checks. Kernels never allocate, so they count no references.
_FLAGS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class Kernel(CPUDispatcher):
    """A function that is compiled once for each set of argument types."""

    def __init__(self, function: Callable[..., Any], compiler: type, **flags: bool) -> None:
        super().__init__(function, targetoptions=_FLAGS | flags, pipeline_class=compiler)

    def get_call_template(self, kinds: Any, named: Any) -> Any:
        """Numba would compile it again for each constant that it is called with."""
        return super().get_call_template(tuple(map(_plain, kinds)), named)


class Helper(Kernel):
    """A function that is compiled only into the kernels that call it."""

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
