"""The fused loss of a whole Hugging Face language model, as a module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from trustclip.torch.arguments import check_tensor
from trustclip.torch.language.fused_head import FusedHead
from trustclip.torch.language.heads import heads_of
from trustclip.torch.language.linear import linear_log_probs_and_entropy, linear_ppo_clipped_loss


class CausalLMLoss(nn.Module):
    """`linear_ppo_clipped_loss` on a causal language model, which never makes all its logits.

    The model's scale, soft cap, tied weights and LoRA are followed. The first call checks them
    against its own logits, and raises ValueError for a model that they do not describe.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        heads_of(model)
        self.model, self._head = model, FusedHead()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Call `forward`, and undo the casts that hooks make of the loss's arguments and results.

        FSDP2's mixed precision casts every float that enters or leaves a module. In bfloat16 a
        log-probability of -10 is off by up to 0.03, and so its ratio by 3%.
        """
        of_the_loss = {name: each for name, each in options.items() if name != "model_inputs"}
        results = []

        def before(_: nn.Module, cast_arguments: Any, cast_options: dict[str, Any]) -> Any:
            restored = {
                name: _uncast(each, cast_options[name]) for name, each in of_the_loss.items()
            }
            return _uncast(arguments, cast_arguments), cast_options | restored

        # These are the innermost hooks, so they run between FSDP2's and `forward`.
        with (
            self.register_forward_pre_hook(before, with_kwargs=True),
            self.register_forward_hook(lambda _, __, found: results.append(found), prepend=True),
        ):
            cast_results = super().__call__(*arguments, **options)
        return _uncast(results[0], cast_results)

    def forward(
        self,
        input_ids: Tensor,
        old_log_probs: Tensor | None = None,
        advantages: Tensor | None = None,
        attention_mask: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        model_inputs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """The loss or, without `advantages`, each token's log-probability and entropy.

        `input_ids` and `attention_mask` are (B, T). The per-token arguments and results are
        (B, T - 1), since column t is about token t + 1. Padding is dropped, as is a token that
        follows it, and any where `mask` is 0.

        Args:
            model_inputs: the model's other inputs, such as `position_ids`.
            options: those of `linear_ppo_clipped_loss` or `linear_log_probs_and_entropy`.
        """
        check_tensor("input_ids", input_ids)
        if input_ids.ndim != 2 or not len(input_ids) or input_ids.shape[1] < 2:
            raise ValueError(
                "input_ids must have shape (B, T), with a sequence of two tokens or more, "
                f"not {tuple(input_ids.shape)}"
            )
        tokens, inputs = input_ids[:, 1:], {**(model_inputs or {}), "input_ids": input_ids}
        for name, rows in ("old_log_probs", old_log_probs), ("mask", mask):
            _check_shape(name, rows, tokens.shape, "one column fewer than input_ids")
        _refuse_rounded("old_log_probs", old_log_probs)
        _refuse_rounded("ref_log_probs", options.get("ref_log_probs"))
        if attention_mask is not None:
            _check_shape("attention_mask", attention_mask, input_ids.shape, "as input_ids has")
            inputs["attention_mask"] = attention_mask
            is_real = attention_mask[:, :-1].bool() & attention_mask[:, 1:].bool()
            mask = is_real if mask is None else mask * is_real

        function: Any = linear_log_probs_and_entropy
        if advantages is not None:
            function = linear_ppo_clipped_loss
            options |= {"old_log_probs": old_log_probs, "advantages": advantages}
        elif old_log_probs is not None:
            raise ValueError("old_log_probs needs advantages: give both for a loss, or neither")
        return self._head.run(self.model, inputs, function, tokens, mask=mask, **options)[0]


def _uncast(given: Any, seen: Any) -> Any:
    """`seen`, with each tensor whose type has changed taken from `given`, on its new device."""

    def choose(one: Any, other: Any) -> Any:
        was_cast = isinstance(one, Tensor) and one.dtype != other.dtype
        return one.to(other.device) if was_cast else other

    return tree_map(choose, given, seen)


def _refuse_rounded(name: str, log_probs: Any) -> None:
    """A wrapper further out, such as FSDP1, casts before this module can see the exact values."""
    is_half = isinstance(log_probs, Tensor) and log_probs.dtype in (torch.bfloat16, torch.float16)
    if is_half and torch.distributed.is_initialized():
        raise ValueError(
            f"{name} arrived as {log_probs.dtype}, which is too coarse for a ratio: pass float32. "
            "If a wrapper's mixed precision cast it, wrap the model alone: CausalLMLoss(wrapped)"
        )


def _check_shape(name: str, tensor: Tensor | None, shape: torch.Size, why: str) -> None:
    if tensor is not None:
        check_tensor(name, tensor)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {tuple(shape)}, {why}, not {tuple(tensor.shape)}"
            )
