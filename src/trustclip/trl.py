"""TRL's GRPO trainer, with our kernels under it. Change the import, and nothing else.

TRL has no public hook, so this overrides two private methods, and its version is pinned. TRL's own
formula always runs, on our log-probabilities, and gives the loss's value and every metric. Where
our loss has the same formula, the gradient comes from ours, in three matrix products and not four.
"""

from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from trustclip.errors import UsageError, require_extra

require_extra("trl", "trustclip.trl", "torch", "trl")

import torch  # noqa: E402
import trl  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func  # noqa: E402

from trustclip.torch import linear_log_probs_and_entropy, linear_ppo_clipped_loss  # noqa: E402
from trustclip.torch.language.fused_head import FusedHead  # noqa: E402

__all__ = ["GRPOTrainer"]

_VERSIONS = ("1.20", "1.21")  # their formulas, and their calls of the model, are the same
if ".".join(trl.__version__.split(".")[:2]) not in _VERSIONS:
    raise UsageError(
        f"trustclip.trl works with TRL {' and '.join(_VERSIONS)}, and this is {trl.__version__}: "
        f'pip install "trl=={_VERSIONS[-1]}.*"'
    )

_CLIPPED_LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


class _WithLoss:
    """Stands in for the model in TRL's loss, and brings back the fused loss with its gradient."""

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.loss: Tensor


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """`trl.GRPOTrainer` on the fused loss, with the same arguments and metrics."""

    @cached_property
    def _fused_heads(self) -> tuple[FusedHead, FusedHead]:
        """The policy's, and the reference model's."""
        in_float32 = self.args.cast_lm_head_to_fp32
        return FusedHead(in_float32), FusedHead(in_float32)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        surrogate = self._surrogate() if self._weighs_tokens_alone(inputs) else None
        if surrogate is None:
            return super()._compute_loss(model, inputs)
        advantages = inputs["advantages"]
        options = surrogate | {
            "old_log_probs": inputs.get("old_per_token_logps"),
            "advantages": advantages[:, None] if advantages.ndim == 1 else advantages,
            "weights": self._token_weights(inputs),
        }
        if self.beta:
            estimator = "k3_ratio" if self.args.use_bias_correction_kl else "k3"
            reference = inputs["ref_per_token_logps"]
            options |= {"ref_log_probs": reference, "kl_coef": self.beta, "kl_estimator": estimator}
        fused = _WithLoss(model, options)
        # The log-probabilities are constants there, so its only gradient is a router's own loss.
        value = super()._compute_loss(fused, inputs)
        return value + (fused.loss - fused.loss.detach())

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int,
        *arguments: Any, **options: Any,
    ) -> Any:  # fmt: skip
        scorer = self._scorer(model, logits_to_keep)
        return super()._get_per_token_logps_and_entropies(
            scorer, input_ids, attention_mask, logits_to_keep, *arguments, **options
        )

    def _scorer(self, given: Any, n_tokens: int) -> Callable[..., Any]:
        """What TRL calls in the place of the model, once it has cut a batch's inputs."""
        fused = given if isinstance(given, _WithLoss) else None
        model = given if fused is None else fused.model
        head = self._fused_heads[model is self.ref_model]

        def score(labels: Tensor, fused_lm_head: bool, **inputs: Any) -> Any:
            if "support_ids" in inputs:  # a softmax over the sampler's few candidates
                return model(**inputs, labels=labels, fused_lm_head=fused_lm_head)
            tokens = labels[:, -n_tokens:]
            options = {"mask": tokens != -100, "temperature": self.temperature}
            if fused is None:
                (log_probs, entropy), output = head.run(
                    model, inputs, linear_log_probs_and_entropy, tokens, **options
                )
            else:
                (fused.loss, stats), output = head.run(
                    model, inputs, linear_ppo_clipped_loss, tokens,
                    reduction="sum", return_stats="all", **options, **fused.options,
                )  # fmt: skip
                log_probs, entropy = stats.log_probs, stats.entropies
            aux_loss = log_probs.new_zeros(())
            if inputs.get("output_router_logits") and output.router_logits:
                aux_loss = self._router_loss(output.router_logits, inputs["attention_mask"])
            return SimpleNamespace(log_probs=log_probs, entropy=entropy, aux_loss=aux_loss)

        return score

    def _router_loss(self, router_logits: tuple[Tensor, ...], attention_mask: Tensor) -> Any:
        """TRL gives every family Mixtral's load-balancing loss. Many have no `aux_loss` at all."""
        n_experts = router_logits[0].shape[-1]
        n_chosen = self.model.config.get_text_config().num_experts_per_tok
        return load_balancing_loss_func(router_logits, n_experts, n_chosen, attention_mask)

    def _weighs_tokens_alone(self, inputs: dict[str, Any]) -> bool:
        """Whether each token's term needs no other token's log-probability or entropy."""
        ours = GRPOTrainer._get_per_token_logps_and_entropies
        return (
            self.importance_sampling_level == "token"
            and self.top_entropy_quantile == 1
            and self.off_policy_mask_threshold is None
            and not self._entropy_bonus_enabled
            and not (self.use_vllm and self.vllm_importance_sampling_correction)
            and inputs.get("sampling_mask") is None
            and self.beta >= 0
            # A subclass may change the log-probabilities on their way into TRL's formula.
            and type(self)._get_per_token_logps_and_entropies is ours
        )

    def _surrogate(self) -> dict[str, Any] | None:
        """Our options for TRL's loss type, if it has any."""
        low, high, delta = self.epsilon_low, self.epsilon_high, self.args.delta
        if self.loss_type == "sapo":
            temperatures = self.args.sapo_temperature_pos, self.args.sapo_temperature_neg
            return {"surrogate": "sapo", "sapo_temperatures": temperatures}
        if self.loss_type == "cispo" and high > 1:  # there `epsilon_high` is the bound itself
            return {"surrogate": "cispo", "clip_epsilon": 1.0, "clip_epsilon_high": high - 1}
        are_bounds = 0 < low <= 1 and 0 < high < torch.inf and (delta is None or delta > 1 + high)
        if self.loss_type in _CLIPPED_LOSS_TYPES and are_bounds:
            return {"clip_epsilon": low, "clip_epsilon_high": high, "dual_clip": delta}
        return None

    def _token_weights(self, inputs: dict[str, Any]) -> Tensor:
        """Each token's share of the loss, which is all that tells most loss types apart."""
        mask = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).float()
        is_training = self.model.training
        n_batches = self.current_gradient_accumulation_steps if is_training else 1
        if self.loss_type in ("dapo", "cispo"):
            # This counts the tokens of every rank and every step of one generation.
            n_tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
            divisor = n_tokens / (self.args.steps_per_generation if is_training else 1)
        elif self.loss_type == "bnpo":
            divisor = mask.sum().clamp(min=1)
        elif self.loss_type == "dr_grpo":
            divisor = len(mask) * self.max_completion_length
        elif self.loss_type == "luspo":
            divisor = len(mask)
        else:
            divisor = len(mask) * mask.sum(1, keepdim=True).clamp(min=1)
        weights: Tensor = mask / (divisor * n_batches)
        return weights
