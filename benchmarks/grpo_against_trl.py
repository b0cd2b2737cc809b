"""Our GRPOTrainer against TRL's: the steps that they take, and the cost of one update.

python benchmarks/grpo_against_trl.py weights [--write]
python benchmarks/grpo_against_trl.py update [--write]
"""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's best set-up; it reads this only once
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import torch
import trl
from measuring import hardware, median_seconds, peak_bytes
from reporting import ROOT, publish, table

import trustclip.trl

sys.path.append(str(ROOT / "tests" / "helpers"))

import grpo
from language_models import FAMILIES

MODEL = "distilbert/distilgpt2"
SEQUENCES, PROMPT, REPLY = 8, 16, 240
TRAINERS = {"trustclip": trustclip.trl.GRPOTrainer, "TRL": trl.GRPOTrainer}
SETTINGS = {
    "float32": {"bf16": False, "activation_checkpointing": False},
    "TRL's defaults": {"bf16": True, "activation_checkpointing": True},
}


def weights(folder, _):
    errors = []
    for loss_type, family, beta in itertools.product(grpo.LOSS_TYPES, FAMILIES, (0, 0.1)):
        error, *_ = grpo.compare(family, folder, loss_type=loss_type, beta=beta)
        print(loss_type, family, beta, f"{error:.0e}", file=sys.stderr)
        assert error < 1e-3
        errors.append(error)
    return f"With TRL {trl.__version__}, the largest relative error is {max(errors):.0e}."


def batch_of_tokens(vocabulary, device):
    """On policy, with no padding, so that no row is left out of our products."""
    torch.manual_seed(0)
    tokens = torch.randint(vocabulary, (SEQUENCES, PROMPT + REPLY)).to(device)
    prompts, replies = tokens.split([PROMPT, REPLY], dim=1)
    return {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": replies,
        "completion_mask": torch.ones_like(replies),
        "advantages": torch.randn(SEQUENCES).to(device),
        "num_items_in_batch": torch.tensor(replies.numel(), device=device),
    }


def updater(kind, folder, settings):
    """The loss, its backward and the optimiser's step. Generation is the same for both."""
    config = trl.GRPOConfig(
        str(folder), use_cpu=True, report_to="none", disable_dropout=True,
        per_device_train_batch_size=SEQUENCES, **settings,
    )  # fmt: skip
    trainer = kind(MODEL, grpo.reward, config, grpo.PROMPTS)
    model, batch = trainer.model.train(), batch_of_tokens(trainer.model.config.vocab_size, "cpu")
    if config.activation_checkpointing:
        model.activation_checkpointing_enable()
    trainer.current_gradient_accumulation_steps = 1
    trainer.create_optimizer()

    def run():
        trainer.compute_loss(model, batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        trainer.optimizer.step()
        model.zero_grad()
        return [norm]

    return run


def update(folder, options):
    rows = []
    for name in options.settings:
        sides = {side: updater(kind, folder, SETTINGS[name]) for side, kind in TRAINERS.items()}
        (ours,), (theirs,) = (run() for run in sides.values())  # this also makes Adam's state
        assert abs(ours / theirs - 1) < (0.05 if SETTINGS[name]["bf16"] else 1e-3), (ours, theirs)
        peaks = {}
        for side, run in sides.items():
            sides[side] = lambda s=side, run=run, p=peaks: p.update({s: peak_bytes(run, "cpu")[0]})
        seconds = median_seconds(sides, "cpu", options.rounds)
        rows.append([name, *(f"{each:.1f}" for each in seconds.values())])
        rows[-1] += [f"{seconds['TRL'] / seconds['trustclip']:.2f}x"]
        rows[-1] += [f"{each / 2**20:,.0f}" for each in peaks.values()]
        rows[-1] += [f"{peaks['trustclip'] / peaks['TRL']:.2f}"]
    header = ["", "s, trustclip", "s, TRL", "TRL / trustclip"]
    header += ["MiB, trustclip", "MiB, TRL", "trustclip / TRL"]
    return f"On {hardware('cpu')}, TRL {trl.__version__}.\n\n{table(header, rows)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["weights", "update"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = {"weights": weights, "update": update}[options.part](Path(folder), options)
    publish(f"grpo-{options.part}", text, options.write)


if __name__ == "__main__":
    main()
