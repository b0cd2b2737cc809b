"""PPO fine-tuning of distilgpt2, to use more words that start with "s". Needs `transformers`.

Prompts are padded, and replies stop at a full stop, so the loss needs its mask. The first step is
checked against plain torch. It takes a few minutes on a CPU.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trustclip.torch import log_probs_and_entropy, ppo_clipped_loss

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The weather today is", "I think that", "My friend and I went to the", "She"]
REPLIES, LENGTH, TEMPERATURE = 8, 10, 0.8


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
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # dropout would disturb the ratio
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
        print(f"iteration {iteration}: {rewards[-1]:.2f} liked words a reply")

        for epoch in range(2):
            inputs = {
                "attention_mask": attention,
                "position_ids": positions,
                "logits_to_keep": tokens.shape[1] + 1,
            }
            logits = model(sequences, **inputs).logits[:, :-1]
            if epoch == 0:
                old = log_probs_and_entropy(logits.detach(), tokens, TEMPERATURE)[0]
            loss = ppo_clipped_loss(
                logits, tokens, old, advantages, temperature=TEMPERATURE, mask=mask
            )
            if iteration == 0:
                compare(model, loss, plain_loss(logits, tokens, old, advantages, mask))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return sum(rewards[:3]) / 3, sum(rewards[-3:]) / 3


if __name__ == "__main__":
    print("the reward went from {:.2f} to {:.2f}".format(*main()))
