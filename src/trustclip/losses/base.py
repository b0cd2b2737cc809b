"""What all losses share: one backend call in `forward`, and the gradient kept for `backward`."""

import math
import sys

import numpy as np

from trustclip.backends import DeviceBackend, RowOp, RowOptions, RowResult, backend_for
from trustclip.backends.diagnosis import raise_for_bad_rows
from trustclip.backends.ops import ELEMENTWISE_OPS, OPERANDS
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
    if op not in ELEMENTWISE_OPS and _rank(first) == 3:
        raise ValueError(f"{OPERANDS[op][0]} must have shape (N, K), not {tuple(np.shape(first))}")
    backend = backend or backend_for(first)
    if is_torch(first):
        # Tensors made in inference mode keep no version counter, and `backward` reads it.
        with sys.modules["torch"].inference_mode(False):
            result = backend.rl_rows(op, *operands, options=options)
    else:
        result = backend.rl_rows(op, *operands, options=options, spare=spare)
    means = result.means.tolist()
    if not math.isfinite(means[0]):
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
        self._version = 0
        self._unshared = object()

    def _forward(
        self, op: RowOp, *operands: Tensor, options: RowOptions = _DEFAULT_OPTIONS
    ) -> list[float]:
        self._ready = False
        result, means = run_checked(self.backend, op, operands, options, self._take_spare())
        self._gradient, self._ready = result.gradient, True
        self._version = getattr(result.gradient, "_version", 0)
        return means

    def _take_spare(self) -> Tensor:
        """Let go of the last gradient. Return it only if no array or view of the caller's sees it."""
        unshared = sys.getrefcount(self._gradient) == sys.getrefcount(self._unshared)
        spare, self._gradient = self._gradient, None
        if not (unshared and type(spare) is np.ndarray and spare.base is None):
            return None
        spare.flags.writeable = True
        return spare

    def backward(self) -> Tensor:
        """The gradient of the last `forward`: same shape, kind, device and type as its input."""
        gradient = self._gradient
        if not self._ready:
            raise RuntimeError("backward() needs a successful forward() before it")
        if type(gradient) is np.ndarray:
            if gradient.nbytes <= COPY_LIMIT_BYTES:
                return gradient.copy()
            gradient.flags.writeable = False
        elif gradient.nbytes <= COPY_LIMIT_BYTES:
            return gradient.clone()
        elif gradient._version != self._version:
            raise RuntimeError("the gradient was changed in place: call forward() again")
        return gradient
