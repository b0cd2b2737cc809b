"""Numba's disk cache, made to notice edits of imported files, and made unable to stop a run.

Whatever goes wrong with the cache, the code is compiled.
"""

import contextlib
import os
import re
import warnings
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys

_PACKAGE = str(Path(__file__).parents[1])
_IMPORT = re.compile(r"\nfrom trustclip([\w.]*) import (\([^)]*\)|.*)")
_warned = False


def keep_on_disk(dispatcher: Any) -> Any:
    """Stands in for `cache=True`, on the result of a `numba.njit` that has compiled nothing yet."""
    function = dispatcher.py_func
    # Numba's cache watches only the function's own file, but is named after the function.
    function.__qualname__ += f"_{_digest(function.__code__.co_filename):08x}"
    try:
        dispatcher._cache = _ForgivingCache(function)
    except (RuntimeError, OSError):
        dispatcher._cache = _NoFolder()
    return dispatcher


@cache
def _digest(file: str) -> int:
    """A checksum of `file` and of every trustclip module that it imports, directly or not."""
    checksums, unread = {}, [file]
    while unread:
        if (each := unread.pop()) not in checksums:
            checksums[each], imported = _read(each)
            unread += imported
    return zlib.crc32(repr(list(checksums.values())).encode())


@cache
def _read(file: str) -> tuple[int, list[str]]:
    """A file's checksum, and the files that its top-level `from trustclip...` lines may mean."""
    if not os.path.isfile(file):
        return 0, []
    source, imported = Path(file).read_bytes(), []
    for module, names in _IMPORT.findall("\n" + source.decode(errors="replace")):
        path = _PACKAGE + module.replace(".", os.sep)
        if os.path.isdir(path):  # a package, so the names may be modules too
            stems = ["__init__", *re.findall(r"\w+", names)]
            imported += [os.path.join(path, f"{stem}.py") for stem in stems]
        else:
            imported.append(f"{path}.py")
    return zlib.crc32(source), imported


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
