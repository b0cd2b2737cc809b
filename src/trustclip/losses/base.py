"""What all losses share: one backend call in `forward`, and the gradient kept for `backward`."""

import math
import sys

import numpy as np

from trustclip.backends import DeviceBackend, RowOp, RowOptions, RowResult, backend_for, get_backend
from trustclip.backends.diagnosis import raise_for_bad_rows
from trustclip.backends.ops import ELEMENTWISE_OPS, LOSS, OPERANDS
from trustclip.backends.tensors import Tensor, is_torch

COPY_LIMIT_BYTES = 8 * 2**20
"""`backward` copies gradients up to this size. For larger ones a copy would double the cost."""

_DEFAULT_OPTIONS = RowOptions()


def run_checked(
    backend: DeviceBackend | None,
    op: RowOp,
    operands: tuple[Tensor, ...],
    options: RowOptions,
    spare: Tensor = None,
) -> tuple[RowResult, list[float]]:
    """Run a row operation on (N, K) input and read its means. Bad input raises ValueError."""
    first = operands[0]
    is_array = type(first) is np.ndarray
    if op not in ELEMENTWISE_OPS and (first.ndim if is_array else _rank(first)) == 3:
        raise ValueError(f"{OPERANDS[op][0]} must have shape (N, K), not {tuple(np.shape(first))}")
    if is_array or not is_torch(first):
        result = (backend or get_backend("cpu")).rl_rows(
            op, *operands, options=options, spare=spare
        )
    else:
        # Tensors made in inference mode keep no version counter, and `backward` reads it.
        with sys.modules["torch"].inference_mode(False):
            result = (backend or backend_for(first)).rl_rows(op, *operands, options=options)
    means = result.means.tolist()
    if not math.isfinite(means[LOSS]):
        raise_for_bad_rows(op, operands)
    return result, means


def _rank(tensor: Tensor) -> int:
    return int(tensor.ndim) if hasattr(tensor, "ndim") else np.asarray(tensor, object).ndim


class Loss:
    """A scalar loss and its gradient by the first argument of `forward`."""

    def __init__(self, backend: DeviceBackend | None = None) -> None:
        """`backend=None` picks the backend from the inputs' device, at each call."""
        if not isinstance(backend, DeviceBackend | None):
            raise TypeError(f"backend must be None or come from get_backend(), not {backend!r}")
        self.backend = backend
        self._gradient: Tensor = None
        self._ready = False
        self._unshared = object()

    def _forward(
        self, op: RowOp, *operands: Tensor, options: RowOptions = _DEFAULT_OPTIONS
    ) -> list[float]:
        self._ready = False
        # The last gradient's memory is used again, unless an array or view of the caller's sees it.
        unshared = sys.getrefcount(self._gradient) == sys.getrefcount(self._unshared)
        spare, self._gradient = self._gradient if unshared else None, None
        spare = spare if type(spare) is np.ndarray and spare.base is None else None
        result, means = run_checked(self.backend, op, operands, options, spare)
        self._gradient, self._ready = result.gradient, True
        return means

    def backward(self) -> Tensor:
        """The gradient of the last `forward`: same shape, kind, device and type as its input."""
        gradient = self._gradient
        if not self._ready:
            raise RuntimeError("backward() needs a successful forward() before it")
        if type(gradient) is np.ndarray:
            if gradient.nbytes <= COPY_LIMIT_BYTES:
                return gradient.copy()
            gradient.setflags(write=False)
        elif gradient.nbytes <= COPY_LIMIT_BYTES:
            return gradient.clone()
        elif gradient._version > 0:
            raise RuntimeError("the gradient was changed in place: call forward() again")
        return gradient
