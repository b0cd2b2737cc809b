"""TRL's GRPO script, with our import: distilgpt2 learns to reply in about 20 characters.

Needs the `trl` extra. It takes about a minute on a CPU.
"""

import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig

from trustclip.trl import GRPOTrainer  # was: from trl import GRPOTrainer

PROMPTS = ["The weather today is", "I think that", "My friend and I went to the", "She"]


def near_20_characters(completions, **_):
    return [-abs(20.0 - len(each)) for each in completions]


def main(steps=12):
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=steps,
            learning_rate=1e-4,
            per_device_train_batch_size=16,
            max_completion_length=10,
            disable_dropout=True,
            activation_checkpointing=False,
            bf16=False,
            use_cpu=not torch.accelerator.is_available(),
            logging_steps=3,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            model="distilbert/distilgpt2",
            reward_funcs=near_20_characters,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        )
        trainer.train()
    rewards = [row["reward"] for row in trainer.state.log_history if "reward" in row]
    return rewards[0], rewards[-1]


if __name__ == "__main__":
    print("the reward went from {:.2f} to {:.2f}".format(*main()))
