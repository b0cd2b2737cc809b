"""A reduced loss whose forward also computes the gradient, so that backward only scales it.

On the CPU this halves the work on narrow rows and the Python around small ones. On a GPU the
scaling could not be skipped without waiting for the device, and costs what a second pass does.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trustclip.backends import RowOp
from trustclip.backends.ops import LOSS
from trustclip.backends.tensors import Array, to_numpy
from trustclip.torch import kernels
from trustclip.torch.arguments import Options, Rows, checked
from trustclip.torch.reduction import Denominator, Reduction, reduce
from trustclip.torch.registration import is_plain, refuse_second_derivative


def suits(logits: Tensor) -> bool:
    """A float16 gradient has to wait for backward: it would underflow before loss scaling."""
    return (
        is_plain(logits)
        and logits.requires_grad
        and logits.numel() > 0
        and torch.is_grad_enabled()
        and logits.dtype != torch.float16
        and kernels.backend_name(logits) == "cpu"
    )


def reduced_loss(
    logits: Tensor, rows: Rows, options: Options, reduction: Reduction, denominator: Denominator
) -> tuple[Tensor, Array]:
    """The loss, and sums for its statistics. The kernel divides, unless a tensor says by what."""
    options = checked(Options._make(map(float, options)))
    if reduction == "sum" or isinstance(denominator, Tensor):
        total, _, sums = _one_pass(logits, rows, options, 1.0)
        return reduce(total, torch.from_numpy(sums), reduction, denominator).to(total.dtype), sums
    if denominator is None:
        n_kept = len(rows.actions) if rows.mask is None else np.count_nonzero(to_numpy(rows.mask))
        denominator = max(1, int(n_kept))
    loss, _, sums = _one_pass(logits, rows, options, float(denominator))
    return loss, sums


class _OnePass(torch.autograd.Function):
    """The gradient is an output only so that differentiating it again arrives here."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Rows, options: Options, divisor: float
    ) -> tuple[Tensor, Tensor, Array]:
        gradient, _, sums = kernels.score(RowOp.PpoGrad, logits, rows, options, divisor)
        gradient = gradient if gradient.ndim == logits.ndim else gradient.view(logits.shape)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gradient)
        loss = np.array(sums[LOSS], np.float64 if logits.dtype == torch.float64 else np.float32)
        return torch.from_numpy(loss), gradient, sums

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor | None, by_gradient: Tensor | None, _: None) -> Any:
        if by_gradient is not None:
            refuse_second_derivative()
        (gradient,) = ctx.saved_tensors
        return scaled(gradient, by_loss, gradient.dtype), None, None, None


_one_pass: Any = _OnePass.apply


def scaled(gradient: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A saved gradient times the loss's own. It is used up, unless backward may run again."""
    if factor is None:
        return None
    if gradient.itemsize == 2 and not factor.is_cpu:
        factor = factor.float().view(1)  # with no axis, it would be rounded to the gradient's type
    if (
        torch.is_grad_enabled()
        or not is_plain(factor)
        or torch._C._autograd._get_current_graph_task_keep_graph()
    ):
        return (gradient * factor).to(dtype)
    gradient = gradient.detach()
    if dtype != gradient.dtype:
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))
    return gradient if factor.is_cpu and factor.item() == 1 else gradient.mul_(factor)
