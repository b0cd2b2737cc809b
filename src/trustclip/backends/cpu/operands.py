"""Operands as the CPU kernels read them: NumPy arrays of a few types, copied only if need be."""

import sys
from collections.abc import Sequence

import numpy as np

from trustclip.backends.ops import WHOLE_NUMBER_TOLERANCE
from trustclip.backends.tensors import Array, Tensor, to_numpy

FLOAT32, FLOAT64, INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
# Half precision travels as 16-bit integers: see `halves`.
BFLOAT16, FLOAT16 = np.dtype(np.uint16), np.dtype(np.int16)
LARGEST = {
    FLOAT64: float(np.finfo(np.float64).max),
    FLOAT32: float(np.finfo(np.float32).max),
    BFLOAT16: 3.38e38,
    FLOAT16: 65504.0,
}


def to_torch(gradient: Array) -> Tensor:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(gradient)
    if gradient.itemsize > 2:
        return tensor
    return tensor.view(torch.bfloat16 if gradient.dtype == BFLOAT16 else torch.float16)


def _real(name: str, tensor: Tensor) -> Array:
    if type(tensor) is not np.ndarray:
        if not tensor.is_cpu:
            raise ValueError(f"mixed devices: {name} is on {tensor.device}, the backend on cpu")
        tensor = to_numpy(tensor)
    if tensor.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {tensor.dtype}")
    array: Array = tensor
    return array


def stored_floats(name: str, tensor: Tensor) -> Array:
    """The first operand as the kernels read it. Float types are not copied."""
    if tensor.dtype is FLOAT32 and tensor.flags.aligned:
        return tensor  # type: ignore[no-any-return]
    if type(tensor) is not np.ndarray and tensor.is_cpu and tensor.dtype.itemsize == 2:
        torch = sys.modules["torch"]
        if tensor.dtype == torch.bfloat16:
            return to_numpy(tensor.detach().view(torch.int16)).view(BFLOAT16)
    array = _real(name, tensor)
    if not array.flags.aligned:
        array = array.copy()
    if array.dtype == np.float16:
        return array.view(FLOAT16)
    return array.astype(FLOAT32 if array.dtype.char == "f" else FLOAT64, copy=False)


def indices(name: str, tensor: Tensor) -> Array:
    """Actions as int64. One that is not a whole number becomes -1, which the kernels report."""
    array: Array = (tensor if tensor.dtype is INT64 else _real(name, tensor)).ravel()
    if array.dtype is INT64:
        return array
    if array.dtype.kind == "f":
        whole = np.rint(array, dtype=FLOAT64).clip(-1, 2.0**53)
        array = np.where(np.abs(array - whole) <= WHOLE_NUMBER_TOLERANCE, whole, -1)
    return array.astype(INT64)


def row_floats(names: Sequence[str], tensors: Sequence[Tensor]) -> list[Array]:
    """Per-row values: flat, of one float type, and never rounded."""
    arrays = [_real(name, tensor).ravel() for name, tensor in zip(names, tensors, strict=True)]
    for array in arrays:
        if array.dtype is not FLOAT32:
            return [array.astype(FLOAT64, copy=False) for array in arrays]
    return arrays


def row_mask(tensor: Tensor) -> Array:
    """0 or 1 for each row, as int8."""
    array = _real("mask", tensor).ravel()
    kept = array.astype(bool, copy=False)
    if kept is not array and (other := array != kept).any():
        raise ValueError(f"mask, row {other.argmax()}: must be 0 or 1; use weights to scale rows")
    return kept.view(np.int8)
