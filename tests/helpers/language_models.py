"""Tiny language models with random weights, and the loss on their own logits."""

from typing import NamedTuple

import oracle
import torch
from torch import nn

VOCABULARY, WIDTH = 61, 16


class StandIn(nn.Module):
    """What the fused loss asks of a Hugging Face model, for tests that run without them."""

    def __init__(self, finish=lambda logits: logits, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.finish = nn.Embedding(VOCABULARY, WIDTH), finish
        self.layer = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if tied:
            self.head.weight = self.embedding.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask=None, use_cache=True):
        hidden = self.embedding(input_ids)
        hidden = hidden if attention_mask is None else hidden * attention_mask[..., None]
        return Output(self.finish(self.head(self.layer(hidden.cumsum(1)))))


class Output(NamedTuple):
    logits: torch.Tensor


def scaled_and_capped(logits):
    return 2.5 * (0.7 * logits / 2.5).tanh()


_SIZES = {
    "hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8,
    "num_attention_heads": 2, "num_key_value_heads": 1,
}  # fmt: skip
FAMILIES = {
    "gpt2": {"n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "llama": _SIZES | {"tie_word_embeddings": False},
    "gemma2": _SIZES | {"final_logit_softcapping": 2.0},
    "cohere": _SIZES | {"logit_scale": 0.3},
    "granite": _SIZES | {"logits_scaling": 3.0},
}
OTHER_FAMILIES = {
    "mixtral": _SIZES | {"num_local_experts": 3, "router_aux_loss_coef": 0.1},
    "phi": _SIZES,  # its head has a bias
}
_EXPERTS = {
    "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
    "first_k_dense_replace": 0, "moe_intermediate_size": 8,
}  # fmt: skip
# These give their routers' logits, and make no loss of them.
WITHOUT_A_ROUTER_LOSS = {
    "glm4_moe": _SIZES | _EXPERTS,
    "deepseek_v3": _SIZES | _EXPERTS | {
        "num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8,
        "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 8,
    },
}  # fmt: skip


def hugging_face(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = (FAMILIES | OTHER_FAMILIES | WITHOUT_A_ROUTER_LOSS)[family]
    config = AutoConfig.for_model(
        family, vocab_size=VOCABULARY, initializer_range=0.3,
        pad_token_id=0, eos_token_id=1, bos_token_id=1, **sizes,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config)


def tokenizer(first="0"):
    """Its words are the tokens' numbers, after `first`, which pads and is any other word."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = {first: 0} | {str(n): n for n in range(1, VOCABULARY)}
    words = Tokenizer(models.WordLevel(numbers, unk_token=first))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token=first, eos_token="1")


def batch_for(model):
    """Four padded sequences, with ratios on both sides of both bounds."""
    generator = torch.Generator().manual_seed(1)
    input_ids, columns = torch.randint(VOCABULARY, (4, 9), generator=generator), torch.arange(9)
    first, last = torch.tensor([[0, 2, 0, 1], [8, 8, 5, 6]])[..., None]
    batch = {
        "input_ids": input_ids,
        "attention_mask": ((first <= columns) & (columns <= last)).long(),
        "mask": (columns[1:] > 1).expand(4, 8),
        "advantages": torch.tensor([[1.0], [-0.5], [0.7], [-1.2]]),
    }
    with torch.no_grad():
        log_probs = own_rows(model, **batch)[0].float()
    return batch | {"old_log_probs": log_probs + 0.3 * torch.randn(4, 8, generator=generator)}


def own_rows(model, input_ids, attention_mask, mask, temperature=1.0, **_):
    """Log-probabilities, entropies and the tokens that count, from the model's own logits."""
    logits = model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1].double()
    kept = mask & (attention_mask[:, 1:] + attention_mask[:, :-1] == 2)
    log_probs, entropy = oracle.log_probs_and_entropy(logits, input_ids[:, 1:], temperature)
    return log_probs * kept, entropy * kept, kept


def own_loss(model, old_log_probs, advantages, **batch):
    log_probs, _, kept = own_rows(model, **batch)
    return oracle.clipped_terms(log_probs, old_log_probs, advantages)[kept].mean()


def gradients_of(model):
    """As one vector, which it takes away from the model. Shards are gathered."""
    found = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return torch.cat([getattr(each, "full_tensor", each.clone)().flatten() for each in found])
