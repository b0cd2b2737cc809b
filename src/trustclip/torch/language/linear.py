"""The public functions that include the output layer, and so never hold all its logits."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from trustclip.torch.arguments import (
    KlEstimator,
    Options,
    Surrogate,
    check_floats,
    flat_rows,
    loss_options,
    or_infinity,
    pack,
    result_type,
)
from trustclip.torch.language import linear_operators
from trustclip.torch.reduction import (
    Denominator,
    Reduction,
    WhichStats,
    check_reduction,
    reduce,
    with_stats,
)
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
    vocabulary_group: ProcessGroup | None = None,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`log_probs_and_entropy` of the logits `hidden @ weight.T + bias`.

    `hidden` is (..., H), `weight` is (K, H) and `bias` is (K,), as in `torch.nn.Linear`. Both
    results are differentiable by all three. `softcap` turns each logit x into
    `softcap * tanh(x / softcap)`, before the temperature divides it.

    With `vocabulary_group`, each of its ranks passes the same rows and its own slice of `weight`
    and `bias`, in rank order. `chunk_rows` is how many rows' logits are held at once.
    """
    precision = _check_layer(hidden, weight, bias)
    layout = _layout(chunk_rows, vocabulary_group)
    rows = flat_rows("hidden", hidden, {"actions": actions}, mask=mask)
    options = pack(Options(temperature=temperature, softcap=or_infinity(softcap)))
    log_probs, entropy, _ = linear_operators.linear_log_probs_and_entropy(
        _flat(hidden), weight, bias, precision, *layout, options, rows.actions, rows.mask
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
    kl_estimator: KlEstimator = "k3",
    surrogate: Surrogate = "clip",
    sapo_temperatures: tuple[float, float] = (1.0, 1.05),
    reduction: Reduction = "mean",
    denominator: Denominator = None,
    return_stats: WhichStats = False,
    vocabulary_group: ProcessGroup | None = None,
    chunk_rows: int | None = None,
) -> Any:
    """`ppo_clipped_loss` of the logits that `linear_log_probs_and_entropy` describes.

    It is differentiable by `hidden`, `weight` and `bias`. A reduced loss computes the gradients
    of those that require one during this call, so use `torch.no_grad()` for the value alone.
    """
    precision = _check_layer(hidden, weight, bias)
    check_reduction(reduction, denominator, return_stats)
    rows = flat_rows(
        "hidden", hidden, {"actions": actions, "advantages": advantages},
        old_log_probs=old_log_probs, mask=mask, weights=weights, ref_log_probs=ref_log_probs,
    )  # fmt: skip
    options = loss_options(
        clip_epsilon, clip_epsilon_high, dual_clip, entropy_coef, kl_coef, temperature,
        surrogate, sapo_temperatures, kl_estimator, softcap,
    )  # fmt: skip
    layout = _layout(chunk_rows, vocabulary_group)
    inputs = (_flat(hidden), weight, bias, precision, *layout, pack(options), *rows)
    wanted = [each is not None and each.requires_grad for each in (hidden, weight, bias)]
    if reduction != "none" and any(wanted) and _differentiates_in_forward(precision):
        total, table, sums, *_ = linear_operators.linear_ppo_sum(*inputs, *wanted)
        loss = reduce(total, sums, reduction, denominator)
    else:
        terms, table, sums = linear_operators.linear_ppo_terms(*inputs)
        loss = reduce(terms.view(hidden.shape[:-1]), sums, reduction, denominator)
    loss = loss.to(result_type(precision))
    return with_stats(loss, return_stats, sums, table, hidden.shape[:-1])


def _differentiates_in_forward(precision: torch.dtype) -> bool:
    # A float16 gradient would underflow before loss scaling.
    # Under `vmap`, `requires_grad` does not say which gradients backward will ask for.
    return torch.is_grad_enabled() and precision != torch.float16 and not under_torch_func()


def _layout(chunk_rows: int | None, group: ProcessGroup | None) -> tuple[int | None, str | None]:
    """An operator cannot take a group, so it takes the group's name."""
    if chunk_rows is not None and not (isinstance(chunk_rows, int) and chunk_rows > 0):
        raise ValueError(f"chunk_rows must be a positive integer or None, not {chunk_rows!r}")
    if group is not None and not isinstance(group, ProcessGroup):
        raise ValueError(
            "vocabulary_group must be a ProcessGroup that has this rank, such as a mesh's "
            f"get_group(), not {group!r}"
        )
    return chunk_rows, None if group is None else group.group_name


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
    if weight.numel() == 0:
        raise ValueError(f"weight is empty: its shape is {tuple(weight.shape)}")
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(
                f"mixed devices: {name} is on {tensor.device}, hidden on {hidden.device}"
            )
    precision = torch.promote_types(hidden.dtype, weight.dtype)
    device = "cpu" if hidden.is_meta else hidden.device.type
    if precision != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return precision
