"""Trains each task from its preset over several seeds, and checks the score against a target.

python benchmarks/learning.py [TASK ...] [--write]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reporting import benchmark_environment, machine, publish, table

from trustclip.runs.logs import read_metrics

# Task -> (seeds, target, what must reach the target).
TASKS = {
    "CartPole-v1": (5, 475, min),
    "Acrobot-v1": (5, -85, statistics.median),
    "MountainCar-v0": (5, -115, statistics.median),
    "LunarLander-v3": (3, 200, statistics.median),
    "Pendulum-v1": (5, -200, statistics.median),
    "Taxi-v4": (5, 7, statistics.median),
    "MiniGrid-DoorKey-5x5-v0": (5, 0.9, statistics.median),
    "Hopper-v5": (3, 2000, statistics.median),
}
TASKS |= {
    f"trustclip/{name}": TASKS[name]
    for name in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")
}


def train(task, n_seeds):
    """Each seed's logged metrics, and the wall time of them all."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["train", task, "--seeds", f"0-{n_seeds - 1}", "--eval-episodes", "100"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "trustclip", *command, "--out", folder],
            check=True,
            env=benchmark_environment(),
            stdout=sys.stderr,
        )
        seconds = time.perf_counter() - start
        return [read_metrics(Path(folder, f"seed-{seed}")) for seed in range(n_seeds)], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="TASK")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    rows = []
    for task in options.tasks:
        n_seeds, target, summary = TASKS[task]
        logs, seconds = train(task, n_seeds)
        scores = [log["eval_return"][-1] for log in logs]
        rows.append([
            task, f"{logs[0]['steps'][-1]:,.0f}", n_seeds, f"{statistics.median(scores):.4g}",
            f"{min(scores):.4g} to {max(scores):.4g}", target,
            "yes" if summary(scores) >= target else "NO",
            f"{statistics.median(log['seconds'][-1] for log in logs):.1f}", f"{seconds:.0f}",
        ])  # fmt: skip
    header = ["task", "steps", "seeds", "median", "range", "target", "met"]
    results = table([*header, "seconds a seed", "wall time, all seeds"], rows)
    publish("learning", f"On {machine()}.\n\n{results}", options.write)
    return any("NO" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
