"""Trains each ready CNN in the compiled engine and in torch's, and compares what they learn.

python benchmarks/images.py [--tasks Breakout DoorKey] [--seeds 3] [--write]
"""

import argparse
import statistics
import sys
from unittest import mock

from reporting import machine, publish, table
from sides.image_envs import breakout, door_key

import trustclip as tc

CONFIG = tc.PPOConfig(
    n_envs=16, n_steps=64, batch_size=256, n_epochs=4, ent_coef=0.01, learning_rate=1e-3
)
# Name -> (env, steps).
TASKS = {"DoorKey": (door_key, 40 * 1024), "Breakout": (breakout, 60 * 1024)}
EARLY = 4  # the index of an iteration by which every env has finished an episode


def train(task, engine, seed):
    """The mean return of the last 100 training episodes: early on, and at the end."""
    make, steps = TASKS[task]
    history = []
    with mock.patch("trustclip.policies.choose.cnn_needs_torch", return_value=engine == "torch"):
        tc.PPO(make, CONFIG.replace(device="cpu"), seed).learn(steps, history.append)
    returns = [each.mean_return for each in history]
    print(task, engine, seed, *(f"{each:.2f}" for each in returns[EARLY::5]), file=sys.stderr)
    return returns[EARLY], returns[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    rows = []
    for task in options.tasks:
        for engine in "compiled", "torch":
            early, last = zip(
                *(train(task, engine, seed) for seed in range(options.seeds)), strict=True
            )
            means = (f"{statistics.mean(scores):.2f}" for scores in (early, last))
            each = ", ".join(f"{score:.2f}" for score in last)
            rows.append([task, f"{TASKS[task][1]:,}", engine, *means, each])
    header = ["task", "steps", "engine", "mean return at 5,120 steps", "at the end", "of each seed"]
    publish("images", f"On {machine()}.\n\n{table(header, rows)}", options.write)


if __name__ == "__main__":
    main()
