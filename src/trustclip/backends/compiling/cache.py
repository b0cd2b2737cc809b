"""Numba's disk cache, made to notice edits of imported files, and made unable to stop a run.

Whatever goes wrong with the cache, the code is compiled.
"""

import os
import re
import warnings
import zlib
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.runtime import rtsys

_PACKAGE = str(Path(__file__).parents[2])
_IMPORT = re.compile(r"\nfrom trustclip([\w.]*) import (\([^)]*\)|.*)")
_warned = False

KEPT: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()
"""Each dispatcher by its module and name, which is how another process can ask for it."""


def keep_on_disk(dispatcher: Any) -> Any:
    """Stands in for `cache=True`, on the result of a `numba.njit` that has compiled nothing yet."""
    function = dispatcher.py_func
    # Numba's cache watches only the function's own file, but is named after the function.
    function.__qualname__ += f"_{_digest(function.__code__.co_filename):08x}"
    KEPT[function.__module__, function.__qualname__] = dispatcher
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


def would_be_stored(dispatcher: Any, kinds: Any) -> bool:
    """Whether compiling it for these types would add a file to the cache."""
    store = dispatcher._cache
    if kinds in dispatcher.overloads or not isinstance(store, _ForgivingCache):
        return False
    key = store._index_key(kinds, dispatcher.targetctx.codegen())
    return not os.path.exists(store._cache_file.path_of(key))


class _Files(IndexDataCacheFile):
    """Each entry is one file, which is named after its key and replaced in one step.

    Numba numbers a function's files in an index. Two processes that compile it at once, for
    different types, can take the same number, and the index then names the wrong code.
    """

    def path_of(self, key: Any) -> Any:
        name = zlib.crc32(repr(self._label(key)).encode())
        return os.path.abspath(self._data_path(self._data_name(name)))

    def _label(self, key: Any) -> Any:
        return self._version, self._source_stamp, key

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self.path_of(key), (self._label(key), data))

    def load(self, key: Any) -> Any:
        label, data = self._load_data(self.path_of(key))
        return data if label == self._label(key) else None


class _ForgivingCache(FunctionCache):
    """A function's disk cache, in which a failure to read or write is only a miss."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if not self._py_func.__module__.startswith("trustclip."):
                return super().load_overload(signature, context)
            # That first imports all that Numba can compile, which is a fifth of a warm start.
            # To run, our own functions need only its runtime.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # there is no file, or a damaged one, whose pickle can raise anything
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            _warn_once(f"{self.cache_path} cannot be written ({error})")


class _NoFolder(NullCache):
    """Stands in for the cache where no folder can be written."""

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
