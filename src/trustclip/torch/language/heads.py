"""The kinds of output layer that can be fused, each as hidden states, a weight and a bias."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn


class Projection(NamedTuple):
    """The head's output is `hidden @ weight.T + bias`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"this model's output layer cannot be fused: {cause}. "
        "Give the model's logits to ppo_clipped_loss instead"
    )


def unwrapped(model: Any) -> Any:
    """The model inside DistributedDataParallel, if it is in one."""
    while not hasattr(model, "get_output_embeddings") and hasattr(model, "module"):
        model = model.module
    return model


def heads_of(model: Any) -> list[nn.Module]:
    """The modules that may make the model's logits. One of them does, in each call."""
    model = unwrapped(model)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if head is None:
        refuse(f"a {type(model).__name__} has none that get_output_embeddings() gives")
    heads = [head]
    if _forward_of(head) == "peft.utils.other.AuxiliaryTrainingWrapper" and hasattr(
        head, "modules_to_save"
    ):
        heads = [head.original_module, *head.modules_to_save.values()]
    for each in heads:
        _check_kind(each)
    return heads


def _forward_of(module: nn.Module) -> str:
    """The class that defines its `forward`. FSDP2 changes a module's own class."""
    forward = type(module).forward
    return f"{forward.__module__}.{forward.__qualname__.rpartition('.')[0]}"


def _is_lora(head: nn.Module) -> bool:
    return _forward_of(head) == "peft.tuners.lora.layer.Linear"


def _check_kind(head: Any) -> None:
    """By kind and not by value: a new adapter changes nothing until it has been trained."""
    if _is_lora(head):
        if head.lora_variant:
            refuse("its LoRA is a variant, such as DoRA")
        head = head.base_layer
    if type(head).forward is not nn.Linear.forward:
        refuse(f"it is a {type(head).__module__}.{type(head).__name__}, not a torch.nn.Linear")


def projection_of(head: Any, hidden: Tensor) -> Projection:
    """Call this inside the head's own call, where FSDP2 has gathered its weights.

    LoRA's s * B(A(x)) is more columns: [x, s * A(x)] @ [W, B].T. Adding s * B @ A to W instead
    would round a small update away in bfloat16, and leave out the adapter's dropout.
    """
    if not _is_lora(head):
        return Projection(hidden, _whole(head.weight), head.bias)
    weight, bias = _whole(head.base_layer.weight), head.base_layer.bias
    features, weights = [hidden], [weight]
    for name in [] if head.disable_adapters or head.merged else head.active_adapters:
        if name in head.lora_A:
            down, up, scaling = head.lora_A[name], head.lora_B[name], head.scaling[name]
            narrow = down(head.lora_dropout[name](hidden.to(down.weight.dtype))) * scaling
            features.append(narrow.to(hidden.dtype))
            weights.append(_whole(up.weight).to(weight.dtype))
            if up.bias is not None:
                bias = up.bias * scaling + (0 if bias is None else bias)
    if len(weights) == 1:
        return Projection(hidden, weight, bias)
    return Projection(torch.cat(features, -1), torch.cat(weights, 1), bias)


def _whole(weight: Tensor) -> Tensor:
    if hasattr(weight, "device_mesh") or weight.is_meta:
        refuse("its weight is still split or offloaded during its call")
    return weight
