"""PPO fine-tuning of distilgpt2, to use more words that start with "s". Needs `transformers`.

The loss takes the hidden states and the output weight, so the logits are never whole. Prompts are
padded, and replies stop at a full stop, so the loss needs its mask. The first step is checked
against plain torch on the model's own logits. It takes a few minutes on a CPU.
"""

import torch

from trustclip.torch import linear_log_probs_and_entropy, linear_ppo_clipped_loss

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The weather today is", "I think that", "My friend and I went to the", "She"]
REPLIES, LENGTH, TEMPERATURE = 8, 10, 0.8


def output_layer(model):
    """The head's weight and bias. The fused loss never calls the head, so it must do no more."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        raise TypeError(
            f"the output layer is a {type(head).__module__}.{type(head).__name__}, and an adapter "
            "on it would be skipped: merge it, or give the model's logits to ppo_clipped_loss"
        )
    return head.weight, head.bias


def plain_loss(logits, tokens, old, advantages, mask):
    log_probs = (
        (logits.double() / TEMPERATURE).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    )
    ratio = (log_probs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)[mask].mean()


def compare(model, loss, expected):
    ours, theirs = (
        torch.cat(
            [
                part.flatten()
                for part in torch.autograd.grad(each, model.parameters(), retain_graph=True)
            ]
        ).double()
        for each in (loss, expected)
    )
    error = (ours - theirs).norm() / theirs.norm()
    print(
        f"loss {loss:.7f}, plain torch {expected:.7f}; relative error of the gradients {error:.1e}"
    )
    assert abs(loss - expected) < 1e-5
    assert error < 1e-5


def main(iterations=12):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # dropout would disturb the ratio
    weight, bias = output_layer(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-5)
    prompts = tokenizer(
        [prompt for prompt in PROMPTS for _ in range(REPLIES)], padding=True, return_tensors="pt"
    )
    liked = torch.tensor(
        [piece.startswith("Ġs") for piece in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    )
    stops = torch.tensor([tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(".")])
    rewards = []

    for iteration in range(iterations):
        sequences = model.generate(
            **prompts, do_sample=True, top_k=0, temperature=TEMPERATURE, max_new_tokens=LENGTH,
            eos_token_id=stops.tolist(), pad_token_id=tokenizer.pad_token_id,
        )  # fmt: skip
        tokens = sequences[:, prompts.input_ids.shape[1] :]
        stopped = torch.isin(tokens, stops).long()
        mask = stopped.cumsum(1) == stopped
        attention = torch.cat([prompts.attention_mask, mask], dim=1)
        positions = (attention.cumsum(1) - 1).clamp(min=0)

        hits = (liked[tokens] & mask).float()
        to_go = hits.flip(1).cumsum(1).flip(1)
        advantages = (to_go - to_go.mean(0)) / (to_go.std() + 1e-6)
        rewards.append(hits.sum(1).mean().item())

        inputs = {"input_ids": sequences, "attention_mask": attention, "position_ids": positions}
        before_replies = slice(-tokens.shape[1] - 1, -1)  # each position predicts the next token
        options = {"bias": bias, "temperature": TEMPERATURE, "mask": mask}
        for epoch in range(2):
            hidden = model.base_model(**inputs).last_hidden_state[:, before_replies]
            if epoch == 0:
                with torch.no_grad():
                    old, _ = linear_log_probs_and_entropy(hidden, weight, tokens, **options)
            loss, stats = linear_ppo_clipped_loss(
                hidden, weight, tokens, old, advantages, return_stats=True, **options
            )
            if iteration == 0:
                logits = model(**inputs).logits[:, before_replies]
                compare(model, loss, plain_loss(logits, tokens, old, advantages, mask))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(
            f"iteration {iteration}: {rewards[-1]:.2f} liked words a reply, "
            f"entropy {stats.entropy:.2f}, {stats.clip_fraction:.0%} clipped"
        )
    return sum(rewards[:3]) / 3, sum(rewards[-3:]) / 3


if __name__ == "__main__":
    print("the reward went from {:.2f} to {:.2f}".format(*main()))
