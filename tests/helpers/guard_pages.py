"""Arrays that end where readable memory ends, so that a kernel which overruns one crashes."""

import ctypes
import mmap

import numpy as np

_NO_ACCESS = 0


def guarded(array, before=False):
    """A contiguous copy of `array`, with an unreadable page right after it, or right `before`."""
    array = np.asarray(array)
    page = mmap.PAGESIZE
    usable = -(-array.nbytes // page) * page
    memory = mmap.mmap(-1, page + usable + page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    libc = ctypes.CDLL(None, use_errno=True)
    for guard in start, start + page + usable:
        if libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), _NO_ACCESS) != 0:
            raise OSError(ctypes.get_errno(), "mprotect failed")
    offset = page if before else page + usable - array.nbytes
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy
