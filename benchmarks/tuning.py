"""Tunes Pendulum from SB3's defaults, and sets the search's time against SB3's for as many steps.

python benchmarks/tuning.py [--searches 2] [--write]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reporting import benchmark_environment, machine, publish, table

from trustclip.tuning.study import FINAL, START, TEST, Job, Study
from trustclip.tuning.verdict import Verdict

CORES = len(os.sched_getaffinity(0))
TUNE = [sys.executable, "-m", "trustclip", "tune", "trustclip/Pendulum-v1", "--no-preset"]
# What decides SB3's speed. It is timed over 4,096 steps, after an iteration that warms it up.
SHAPE = ("n_steps", "batch_size", "n_epochs")
SB3_RATE = """
import json, sys, time, torch
from stable_baselines3 import PPO
torch.set_num_threads(1)
model = PPO("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", **json.loads(sys.argv[1])).learn(1)
steps, start = model.num_timesteps, time.perf_counter()
model.learn(4096, reset_num_timesteps=False)
print((model.num_timesteps - steps) / (time.perf_counter() - start))
"""


def sb3_rate(settings):
    """Steps a second on all cores, with a run on each, as an SB3 user would search."""
    command = [sys.executable, "-c", SB3_RATE, json.dumps(settings)]
    options = {"env": benchmark_environment(), "stdout": subprocess.PIPE}
    runs = [subprocess.Popen(command, **options) for _ in range(CORES)]
    return sum(float(run.communicate()[0]) for run in runs)


def search(folder, *flags):
    start = time.perf_counter()
    command = [*TUNE, *map(str, flags), "--out", folder]
    subprocess.run(command, check=True, env=benchmark_environment(), stdout=sys.stderr)
    return time.perf_counter() - start


def measure(folder, seed):
    seconds = search(folder, "--steps", 50_000, "--trials", 30, "--seed", seed)
    study = Study(folder)
    verdict, trials = Verdict.of(study), study.trials()
    jobs = {Job(trial.number) for trial in trials}
    jobs |= {Job(n, FINAL, at) for n, each in verdict.finals.items() for at in range(len(each))}
    jobs |= {Job(n, TEST, at) for n in (START, verdict.winner) for at in range(len(verdict.scores))}
    steps = sum(study.outcome(job).steps for job in jobs)
    shape = {name: trials[verdict.winner].settings[name] for name in SHAPE}
    at_defaults, at_winner = sb3_rate({}), sb3_rate(shape)
    return {
        "winner": statistics.median(verdict.scores),
        "start": statistics.median(verdict.start_scores),
        "steps": steps,
        "seconds": seconds,
        "SB3": at_defaults,
        "ratio": steps / at_defaults / seconds,
        "ratio at winner": steps / at_winner / seconds,
    }


# Figure -> (its label, its format).
ROWS = {
    "winner": ("the winner's median score", "{:,.0f}"),
    "start": ("the starting config's", "{:,.0f}"),
    "steps": ("steps trained", "{:,.0f}"),
    "seconds": ("seconds for the whole search", "{:.1f}"),
    "SB3": ("SB3's steps a second, at its defaults", "{:,.0f}"),
    "ratio": ("SB3's time for as many steps, over ours", "{:.0f}x"),
    "ratio at winner": ("the same, with the winner's rollout, minibatch and epochs", "{:.0f}x"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        search(Path(root, "compiling"), "--steps", 64, "--trials", 1, "--jobs", 1)
        found = [measure(Path(root, str(seed)), seed) for seed in range(options.searches)]
    rows = []
    for name, (label, form) in ROWS.items():
        figures = [each[name] for each in found]
        rows.append([label, *map(form.format, [*figures, statistics.median(figures)])])
    header = ["study seed", *range(options.searches), "median"]
    publish("tuning", f"On {machine()}.\n\n{table(header, rows)}", options.write)


if __name__ == "__main__":
    main()
