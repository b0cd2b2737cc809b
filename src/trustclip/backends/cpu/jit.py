"""The compile flags of every CPU kernel, in one place."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from trustclip.backends.compile_cache import keep_on_disk

_FOLDER = Path(__file__).parent
_SOURCES = [_FOLDER.parent / "ops.py", *sorted(_FOLDER.glob("*.py"))]
_DIGEST = zlib.crc32(b"".join(source.read_bytes() for source in _SOURCES))

# No fastmath: it would delete the NaN checks. Kernels never allocate, so they count no references.
_FLAGS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point on first use, without the GIL, and keep it on disk."""
    # Numba's cache watches only the function's own file, but is named after the function.
    function.__qualname__ += f"_{_DIGEST:08x}"
    return keep_on_disk(numba.njit(nogil=True, **_FLAGS)(function))


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper that only kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_FLAGS)(function)


def outlined(function: Callable[..., Any]) -> Any:
    """Compile a helper that is too large to repeat at each call."""
    return numba.njit(no_cpython_wrapper=True, **_FLAGS)(function)
