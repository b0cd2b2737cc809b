"""Operands as the backends that work on torch tensors read them. Nothing here waits."""

from collections.abc import Callable, Sequence

import torch

from trustclip.backends.ops import OPERANDS, WHOLE_NUMBER_TOLERANCE, RowExtras, RowOp
from trustclip.backends.tensors import Tensor, device_of, is_torch

WITHOUT_FLOAT64 = {"mps"}


def widest_float(tensor: Tensor) -> torch.dtype:
    """The type of per-row arithmetic on this tensor's device."""
    return torch.float32 if tensor.device.type in WITHOUT_FLOAT64 else torch.float64


def checked_operands(
    op: RowOp,
    operands: Sequence[Tensor],
    extras: RowExtras,
    place: str,
    is_there: Callable[[Tensor], bool],
) -> tuple[Tensor, list[Tensor]]:
    """The first operand as floats, and the others flat. `place` says where the backend runs."""
    for name, operand in [*zip(OPERANDS[op], operands, strict=True), *extras.tensors().items()]:
        if not (is_torch(operand) and is_there(operand)):
            raise ValueError(
                f"mixed devices: {name} is on {device_of(operand)}, the backend on {place}"
            )
        if operand.is_complex():
            raise ValueError(f"{name} must hold real numbers, not {operand.dtype}")
    values = operands[0].detach()
    values = values if values.is_floating_point() else values.to(widest_float(values))
    return values, [flat(operand) for operand in operands[1:]]


def gradient_for(values: Tensor, may_overwrite: bool) -> Tensor:
    """`values` themselves, if they may be and are whole rows at even steps. Otherwise new."""
    are_rows = values.ndim == 2 and values.stride(1) == 1 and values.stride(0) >= values.shape[1]
    if may_overwrite and (are_rows or values.is_contiguous()):
        return values
    return values.new_empty(values.shape)


def flat(rows: Tensor) -> Tensor:
    return rows.detach().reshape(-1).contiguous()


def indices(actions: Tensor) -> Tensor:
    """Actions as int64. One that is not a whole number becomes -1, which the kernels report."""
    if actions.is_floating_point():
        whole = actions.to(widest_float(actions)).round().clamp(-1, 2.0**53)
        actions = torch.where((actions - whole).abs() <= WHOLE_NUMBER_TOLERANCE, whole, -1)
    return actions.long()
