"""The public functions on logits: shapes, options and the reduction around the operators."""

from typing import Any

from torch import Tensor

from trustclip.torch import one_pass, operators
from trustclip.torch.arguments import (
    KlEstimator,
    Options,
    Surrogate,
    check_floats,
    flat_rows,
    loss_options,
    pack,
    result_type,
)
from trustclip.torch.reduction import (
    Denominator,
    Reduction,
    WhichStats,
    check_reduction,
    reduce,
    with_stats,
)


def log_probs_and_entropy(
    logits: Tensor, actions: Tensor, temperature: float = 1.0, *, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """log p[action] and the entropy of p = softmax(logits / temperature). Both differentiable.

    Logits are (..., K); `actions`, `mask` and both results have the leading shape. Where `mask` is
    0 or False, both results and the gradient are 0, whatever the row holds.
    """
    check_floats("logits", logits, "(..., K)")
    rows = flat_rows("logits", logits, {"actions": actions}, mask=mask)
    log_probs, entropy, _ = operators.log_probs_and_entropy(
        logits, rows.actions, rows.mask, pack(Options(temperature=temperature))
    )
    if logits.ndim == 2:
        return log_probs, entropy
    return log_probs.view(logits.shape[:-1]), entropy.view(logits.shape[:-1])


def ppo_clipped_loss(
    logits: Tensor,
    actions: Tensor,
    old_log_probs: Tensor | None,
    advantages: Tensor,
    clip_epsilon: float = 0.2,
    *,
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
) -> Any:
    """PPO's clipped surrogate loss, differentiable by the (..., K) logits and nothing else.

    Args:
        old_log_probs: None says that these logits are the old policy's, so every ratio is 1.
        advantages: one for each row or, with shape (B, 1), for each sequence.
        clip_epsilon_high: makes the upper bound 1 + this, instead of 1 + clip_epsilon.
        dual_clip: where the advantage is negative, holds the ratio at this value (above 1).
        entropy_coef: subtracts this much entropy from each row's term.
        temperature: divides the logits.
        mask: 0 or False drops a row, whatever it holds.
        weights: multiplies each row's term or, with shape (B, 1), each sequence's.
        kl_coef: adds this much of exp(d) - d - 1 to each row's term, where d is `ref_log_probs`
            less the row's log-probability (Shao et al. 2024, arXiv:2402.03300).
        kl_estimator: "k3_ratio" multiplies that by the ratio, as TRL does, and "k3_clamped" holds
            it at 10, as verl does.
        surrogate: "cispo" makes the term -stop_gradient(clip(ratio)) * A * log p. "sapo" makes it
            -A * (4 / t) * sigmoid(t * (ratio - 1)).
        sapo_temperatures: t where the advantage is positive, and t elsewhere.
        denominator: what "mean" divides by, instead of the number of rows kept.
        return_stats: returns (loss, stats), with `approx_kl`, `clip_fraction`, `entropy` and
            `ref_kl` from the same pass. "all" adds `clip_fraction_low`, `clip_fraction_high`, and
            each row's `log_probs` and `entropies`.
    """
    check_floats("logits", logits, "(..., K)")
    check_reduction(reduction, denominator, return_stats)
    rows = flat_rows(
        "logits", logits, {"actions": actions, "advantages": advantages},
        old_log_probs=old_log_probs, mask=mask, weights=weights, ref_log_probs=ref_log_probs,
    )  # fmt: skip
    options = loss_options(
        clip_epsilon, clip_epsilon_high, dual_clip, entropy_coef, kl_coef, temperature,
        surrogate, sapo_temperatures, kl_estimator,
    )  # fmt: skip
    table = None
    if reduction != "none" and return_stats != "all" and one_pass.suits(logits):
        loss, sums = one_pass.reduced_loss(logits, rows, options, reduction, denominator)
    else:
        terms, table, sums = operators.ppo_terms(logits, *rows, pack(options))
        loss = reduce(terms.view(logits.shape[:-1]), sums, reduction, denominator)
        loss = loss.to(result_type(logits.dtype))
    return with_stats(loss, return_stats, sums, table, logits.shape[:-1])
