"""Two steps of TRL's trainer, or of ours, on a tiny model. They share tokens, seeds and rewards."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import trl
from datasets import Dataset
from language_models import hugging_face, tokenizer
from oracle import relative_error
from transformers import AutoModelForCausalLM, PrinterCallback

import trustclip.trl

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo")
PROMPTS = Dataset.from_dict({"prompt": ["2 3 4", "5", "6 7", "8 9 10 11"] * 2})


def reward(completion_ids, **_):
    return [float(sum(tokens) % 7) for tokens in completion_ids]


def trainer_for(kind, family, folder, peft_config=None, **settings):
    """The second step trains on the first's samples, by then far enough off for the clip to act."""
    path = folder / family
    if not path.exists():
        hugging_face(family).save_pretrained(path)
    model = AutoModelForCausalLM.from_pretrained(path)
    defaults = {
        "use_cpu": not torch.cuda.is_available(), "bf16": False,
        "report_to": "none", "save_strategy": "no",
        "disable_tqdm": True, "logging_steps": 1, "max_steps": 2, "num_iterations": 2,
        "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4,
        "max_completion_length": 6, "temperature": 0.8,
        "generation_kwargs": {"eos_token_id": [*range(1, 9)]},  # so that lengths differ
        "optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant", "max_grad_norm": 0,
        "epsilon_high": 1.25 if settings.get("loss_type") == "cispo" else 0.25,
    }  # fmt: skip
    if settings.get("loss_type") == "luspo":  # it adds up a sequence's tokens
        defaults["learning_rate"] /= 4
    torch.manual_seed(0)
    trainer = kind(
        model, reward, trl.GRPOConfig(str(folder / "out"), **defaults | settings), PROMPTS,
        eval_dataset=PROMPTS.select([0, 1]), processing_class=tokenizer(), peft_config=peft_config,
    )  # fmt: skip
    trainer.remove_callback(PrinterCallback)
    return trainer


def weights_of(model):
    return torch.cat([each.detach().flatten().double() for each in model.parameters()])


def trained(trainer):
    """The change in its weights, and its logs less their times."""
    before = weights_of(trainer.model)
    trainer.train()
    timed = ("time", "second")
    logs = [
        {name: value for name, value in row.items() if not any(each in name for each in timed)}
        for row in trainer.state.log_history
    ]
    return weights_of(trainer.model) - before, logs


def compare(family, folder, **settings):
    """The relative error of the weights' change, our logs, and TRL's."""
    (found, our_logs), (expected, logs) = (
        trained(trainer_for(kind, family, folder, **settings))
        for kind in (trustclip.trl.GRPOTrainer, trl.GRPOTrainer)
    )
    assert expected.norm() > 0
    return relative_error(found, expected), our_logs, logs
