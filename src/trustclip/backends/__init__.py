"""Device backends: the kernels under every loss."""

from functools import cache

from trustclip.backends.base import DeviceBackend
from trustclip.backends.ops import RowExtras, RowOp, RowOptions, RowResult
from trustclip.backends.tensors import Tensor
from trustclip.errors import require_extra

__all__ = ["DeviceBackend", "RowExtras", "RowOp", "RowOptions", "RowResult", "get_backend"]


@cache
def get_backend(name: str) -> DeviceBackend:
    """The shared backend for "cpu" (Numba) or "cuda" (Triton)."""
    if name == "cpu":
        from trustclip.backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "cuda":
        require_extra("cuda", "The CUDA backend", "torch", "triton")
        from trustclip.backends.cuda.backend import CudaBackend

        return CudaBackend()
    raise ValueError(f"no backend for device {name!r}: use 'cpu' or 'cuda'")


def backend_for(tensor: Tensor) -> DeviceBackend:
    """The backend of the device that holds `tensor`."""
    return get_backend("cpu" if getattr(tensor, "is_cpu", True) else tensor.device.type)
