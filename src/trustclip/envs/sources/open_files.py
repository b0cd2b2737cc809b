"""The regular files that this process has open."""

import contextlib
import os
import stat
import sys
from typing import NamedTuple

import psutil


class OpenFile(NamedTuple):
    """One descriptor of a file."""

    descriptor: int
    path: str
    mode: str | None = None
    """As in `open`. Only Linux tells."""


if sys.platform == "win32":
    import ctypes
    import msvcrt

    _DESCRIPTORS = range(8192)  # all that the C library has
    _LONGEST_PATH = 32_768

    def open_files() -> set[OpenFile]:
        """psutil knows no descriptors here, and kills threads to list files, which can deadlock."""
        found = set()
        for descriptor in _DESCRIPTORS:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    found.add(OpenFile(descriptor, _path_of(descriptor)))
        return found

    def _path_of(descriptor: int) -> str:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        path = ctypes.create_unicode_buffer(_LONGEST_PATH)
        if not ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, path, _LONGEST_PATH, 0):
            raise ctypes.WinError()
        # Without the prefix of long paths, as `os.path.realpath` spells them.
        return path.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")

else:

    def open_files() -> set[OpenFile]:
        files = psutil.Process().open_files()
        return {OpenFile(file.fd, file.path, getattr(file, "mode", None)) for file in files}
