"""Device backends: the kernels under every loss."""

import importlib.util
from functools import cache

from trustclip.backends.base import DeviceBackend
from trustclip.backends.ops import RowExtras, RowOp, RowOptions, RowResult
from trustclip.backends.tensors import Tensor
from trustclip.errors import require_extra

__all__ = ["DeviceBackend", "RowExtras", "RowOp", "RowOptions", "RowResult", "get_backend"]


@cache
def get_backend(name: str) -> DeviceBackend:
    """The shared backend for "cpu" (Numba), "cuda" (Triton) or "plain" (torch, on any device)."""
    if name == "cpu":
        from trustclip.backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "cuda":
        require_extra("cuda", "The CUDA backend", "torch", "triton")
        from trustclip.backends.cuda.backend import CudaBackend

        return CudaBackend()
    if name == "plain":
        require_extra("torch", "The plain backend", "torch")
        from trustclip.backends.plain.backend import PlainBackend

        return PlainBackend()
    raise ValueError(f"no backend for device {name!r}: use 'cpu', 'cuda' or 'plain'")


def backend_for(tensor: Tensor) -> DeviceBackend:
    """The backend of the device that holds `tensor`."""
    if getattr(tensor, "is_cpu", True):
        return get_backend("cpu")
    return get_backend("cuda" if tensor.is_cuda and _has_triton() else "plain")


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
