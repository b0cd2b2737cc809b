"""Numba's disk cache, made unable to stop a run: whatever goes wrong with it, code is compiled."""

import contextlib
import os
import warnings
from typing import Any

from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys

_warned = False


def keep_on_disk(dispatcher: Any) -> Any:
    """Stands in for `cache=True`, on the result of a `numba.njit` that has compiled nothing yet."""
    if hasattr(dispatcher, "py_func"):  # NUMBA_DISABLE_JIT leaves a plain function
        try:
            dispatcher._cache = _ForgivingCache(dispatcher.py_func)
        except (RuntimeError, OSError):
            dispatcher._cache = _NoFolder()
    return dispatcher


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if not self._py_func.__module__.startswith("trustclip."):
                return super().load_overload(signature, context)
            # That first imports all that Numba can compile, which is a fifth of a warm start.
            # To run, our own functions need only its runtime.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            self._forget()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            # Numba writes the index first, so it may now name a file that holds other code.
            self._forget()
            _warn_once(f"{self.cache_path} cannot be written ({error})")

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._cache_file._index_path)


class _NoFolder(NullCache):  # type: ignore[misc]
    def save_overload(self, signature: Any, compiled: Any) -> None:
        _warn_once("no folder for it can be written")


def _warn_once(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"compiled code is not kept, since {reason}, so each start compiles it again: "
            "set NUMBA_CACHE_DIR to a folder that you can write to",
            stacklevel=1,
        )
