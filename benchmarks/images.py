"""Trains each ready CNN in the compiled engine and in torch's, and compares what they learn.

python benchmarks/images.py [--tasks Breakout DoorKey] [--seeds 3] [--write]
"""

import argparse
import statistics
import sys
import time

import torch
from reporting import machine, publish, table
from sides.image_envs import breakout, door_key

import trustclip as tc
from trustclip.policies.torch.cnn import ImageFeatures

SETTINGS = {"n_envs": 16, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01}
# Name -> (env, steps, learning rate).
TASKS = {"Breakout": (breakout, 150_000, 1e-3), "DoorKey": (door_key, 30_000, 5e-4)}


def train(task, engine, seed):
    """The mean return of the last 100 training episodes, and the processor's seconds."""
    make, steps, learning_rate = TASKS[task]
    config = tc.PPOConfig(**SETTINGS, learning_rate=learning_rate)
    # Given as a module, the same network is trained by torch.
    torch.manual_seed(seed)
    module = ImageFeatures(make().observation_space.shape, 1, True) if engine == "torch" else None
    history, start = [], time.process_time()
    tc.PPO(make, config, seed, module).learn(steps, history.append)
    print(
        task, engine, seed, [round(each.mean_return, 2) for each in history[::5]], file=sys.stderr
    )
    return history[-1].mean_return, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    rows = []
    for task in options.tasks:
        for engine in "compiled", "torch":
            runs = [train(task, engine, seed) for seed in range(options.seeds)]
            scores = [score for score, _ in runs]
            each = ", ".join(f"{score:.3g}" for score in scores)
            rows.append(
                [task, f"{TASKS[task][1]:,}", engine, f"{statistics.mean(scores):.3g}", each]
            )
    header = ["task", "steps", "engine", "mean return", "of each seed"]
    publish("images", f"On {machine()}.\n\n{table(header, rows)}", options.write)


if __name__ == "__main__":
    main()
