"""The public functions that include the output layer, and so never hold all its logits."""

from typing import Any

import torch
from torch import Tensor

from trustclip.torch import linear_operators
from trustclip.torch.arguments import (
    Options,
    check_floats,
    flat_rows,
    loss_options,
    or_infinity,
    pack,
    result_type,
)
from trustclip.torch.reduction import Denominator, Reduction, check_reduction, reduce, stats_from
from trustclip.torch.registration import under_torch_func


def linear_log_probs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    actions: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`log_probs_and_entropy` of the logits `hidden @ weight.T + bias`.

    `hidden` is (..., H), `weight` is (K, H) and `bias` is (K,), as in `torch.nn.Linear`. Both
    results are differentiable by all three. `softcap` turns each logit x into
    `softcap * tanh(x / softcap)`, before the temperature divides it.
    """
    precision = _check_layer(hidden, weight, bias)
    rows = flat_rows("hidden", hidden, {"actions": actions}, mask=mask)
    options = pack(Options(temperature=temperature, softcap=or_infinity(softcap)))
    log_probs, entropy, _ = linear_operators.linear_log_probs_and_entropy(
        _flat(hidden), weight, bias, precision, options, rows.actions, rows.mask
    )
    return log_probs.view(hidden.shape[:-1]), entropy.view(hidden.shape[:-1])


def linear_ppo_clipped_loss(
    hidden: Tensor,
    weight: Tensor,
    actions: Tensor,
    old_log_probs: Tensor | None,
    advantages: Tensor,
    clip_epsilon: float = 0.2,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    clip_epsilon_high: float | None = None,
    dual_clip: float | None = None,
    entropy_coef: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    weights: Tensor | None = None,
    ref_log_probs: Tensor | None = None,
    kl_coef: float = 0.0,
    reduction: Reduction = "mean",
    denominator: Denominator = None,
    return_stats: bool = False,
) -> Any:
    """`ppo_clipped_loss` of the logits that `linear_log_probs_and_entropy` describes.

    It is differentiable by `hidden`, `weight` and `bias`. A reduced loss computes the gradients
    of those that require one during this call, so use `torch.no_grad()` for the value alone.
    """
    precision = _check_layer(hidden, weight, bias)
    check_reduction(reduction, denominator)
    rows = flat_rows(
        "hidden", hidden, {"actions": actions, "advantages": advantages},
        old_log_probs=old_log_probs, mask=mask, weights=weights, ref_log_probs=ref_log_probs,
    )  # fmt: skip
    options = loss_options(
        clip_epsilon, clip_epsilon_high, dual_clip, entropy_coef, kl_coef, temperature, softcap
    )
    inputs = (_flat(hidden), weight, bias, precision, pack(options), *rows)
    wanted = [each is not None and each.requires_grad for each in (hidden, weight, bias)]
    if reduction != "none" and any(wanted) and _differentiates_in_forward(precision):
        total, sums, *_ = linear_operators.linear_ppo_sum(*inputs, *wanted)
        loss = reduce(total, sums, reduction, denominator)
    else:
        terms, _, sums = linear_operators.linear_ppo_terms(*inputs)
        loss = reduce(terms.view(hidden.shape[:-1]), sums, reduction, denominator)
    loss = loss.to(result_type(precision))
    return (loss, stats_from(sums, loss)) if return_stats else loss


def _differentiates_in_forward(precision: torch.dtype) -> bool:
    # A float16 gradient would underflow before loss scaling.
    # Under `vmap`, `requires_grad` does not say which gradients backward will ask for.
    return torch.is_grad_enabled() and precision != torch.float16 and not under_torch_func()


def _flat(hidden: Tensor) -> Tensor:
    return hidden.reshape(-1, hidden.shape[-1])


def _check_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Gives the type of the products: autocast's, or else the wider of the two factors'."""
    check_floats("hidden", hidden, "(..., H)")
    check_floats("weight", weight, "(K, H)")
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"weight must have shape (K, {hidden.shape[-1]}), as in torch.nn.Linear, "
            f"not {tuple(weight.shape)}"
        )
    if bias is not None:
        check_floats("bias", bias, "(K,)")
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape ({len(weight)},), not {tuple(bias.shape)}")
    for name, tensor in ("hidden", hidden), ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.numel() == 0:
            raise ValueError(f"{name} is empty: its shape is {tuple(tensor.shape)}")
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(
                f"mixed devices: {name} is on {tensor.device}, hidden on {hidden.device}"
            )
    precision = torch.promote_types(hidden.dtype, weight.dtype)
    device = "cuda" if hidden.is_cuda else "cpu"
    if precision != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return precision
