"""NumPy arrays and torch tensors behind a few functions, without importing torch."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Any
"""A torch tensor, a NumPy array, or anything that `np.asarray` takes."""


def is_torch(tensor: Tensor) -> bool:
    if type(tensor) is np.ndarray:
        return False
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def device_of(tensor: Tensor) -> str:
    return str(tensor.device) if is_torch(tensor) else "cpu"


def to_numpy(tensor: Tensor) -> Array:
    """The values on the host, as a view where NumPy has the type."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    if tensor.dtype == sys.modules["torch"].bfloat16:
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array


def aligned_zeros(size: int, dtype: Any) -> Array:
    """A flat array that starts on a cache line, so that no vector load straddles two."""
    n_bytes = size * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    array: Array = raw[start : start + n_bytes].view(dtype)
    return array
