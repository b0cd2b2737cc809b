"""Checks the fused loss against the loss of TRL's GRPOTrainer, on a small language model.

python benchmarks/grpo_against_trl.py [--write]
"""

import argparse
import tempfile

import pyarrow
import torch
import trl
from datasets import Dataset
from reporting import publish, table
from transformers import AutoModelForCausalLM, AutoTokenizer

from trustclip.torch import linear_log_probs_and_entropy, linear_ppo_clipped_loss

MODEL = "distilbert/distilgpt2"
PROMPT, REPLY, LENGTHS = 3, 10, [10, 7, 2, 9]
LOW, HIGH, KL_COEF, TEMPERATURE = 0.2, 0.28, 0.04, 0.8


def make_trainer(folder):
    config = trl.GRPOConfig(
        folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[],
        epsilon=LOW, epsilon_high=HIGH, beta=KL_COEF, temperature=TEMPERATURE,
        use_bias_correction_kl=False,  # the estimator as Shao et al. give it
    )  # fmt: skip
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    return trl.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL).eval(),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=config,
        train_dataset=Dataset(pyarrow.table({"prompt": ["unused"]}), fingerprint="unused"),
        processing_class=tokenizer,
    )


def head_inputs(model, batch):
    sequences = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    hidden = model.base_model(sequences).last_hidden_state[:, PROMPT - 1 : -1]
    return hidden, model.get_output_embeddings().weight, batch["completion_ids"]


def make_batch(model):
    """Random tokens, far enough from the old and reference policies for the clip and KL to act."""
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (len(LENGTHS), PROMPT + REPLY))
    batch = {
        "prompt_ids": tokens[:, :PROMPT],
        "prompt_mask": torch.ones_like(tokens[:, :PROMPT]),
        "completion_ids": tokens[:, PROMPT:],
        "completion_mask": (torch.arange(REPLY) < torch.tensor(LENGTHS)[:, None]).long(),
        "advantages": torch.tensor([1.2, -0.7, 0.4, -0.9]),
    }
    with torch.no_grad():
        now, _ = linear_log_probs_and_entropy(*head_inputs(model, batch), temperature=TEMPERATURE)
    for name in "old_per_token_logps", "ref_per_token_logps":
        batch[name] = now + 0.3 * torch.randn_like(now)
    return batch


def token_level(model, batch, **normalisation):
    return linear_ppo_clipped_loss(
        *head_inputs(model, batch), batch["old_per_token_logps"], batch["advantages"][:, None], LOW,
        clip_epsilon_high=HIGH, temperature=TEMPERATURE, mask=batch["completion_mask"],
        ref_log_probs=batch["ref_per_token_logps"], kl_coef=KL_COEF, **normalisation,
    )  # fmt: skip


def sequence_level(model, batch):
    mask, advantages = batch["completion_mask"], batch["advantages"]
    log_probs, _ = linear_log_probs_and_entropy(
        *head_inputs(model, batch), temperature=TEMPERATURE, mask=mask
    )
    ratio = (((log_probs - batch["old_per_token_logps"]) * mask).sum(1) / mask.sum(1)).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - LOW, 1 + HIGH) * advantages).mean()


def gradient(model, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder)
    model, batch = trainer.model.eval(), make_batch(trainer.model)
    per_sequence = {"weights": 1 / torch.tensor(LENGTHS)[:, None], "denominator": len(LENGTHS)}
    constant = {"denominator": len(LENGTHS) * trainer.max_completion_length}
    cases = [
        ("grpo", "token", KL_COEF, token_level(model, batch, **per_sequence)),
        ("bnpo", "token", KL_COEF, token_level(model, batch)),
        ("dr_grpo", "token", KL_COEF, token_level(model, batch, **constant)),
        ("grpo", "sequence", 0.0, sequence_level(model, batch)),
    ]
    rows = []
    for loss_type, level, beta, ours in cases:
        trainer.loss_type, trainer.importance_sampling_level, trainer.beta = loss_type, level, beta
        theirs = trainer.compute_loss(model, batch)
        expected = gradient(model, theirs).double()
        error = (gradient(model, ours) - expected).norm() / expected.norm()
        rows.append([f"`{loss_type}`", level, f"{ours:.7f}", f"{theirs:.7f}", f"{error:.1e}"])
        assert abs(ours - theirs) < 1e-5, rows[-1]
        assert error < 1e-4, rows[-1]
    header = ["`loss_type`", "ratio", "our loss", f"TRL {trl.__version__}'s", "gradients differ by"]
    publish("grpo", table(header, rows), options.write)


if __name__ == "__main__":
    main()
