"""Trains each task over several seeds, and checks the score against a target.

python benchmarks/learning.py [TASK ...] [--zoo FOLDER] [--out FOLDER] [--write]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from reporting import benchmark_environment, machine, publish, table

from trustclip.runs.records.logs import read_metrics


class Task(NamedTuple):
    env: str
    seeds: int
    target: float
    zoo_file: str | None = None
    """The file of RL Zoo's that holds its settings, or None for our preset."""
    zoo_section: str | None = None
    summary: Callable = statistics.median

    @property
    def folder(self):
        return self.env.replace("/", "-").replace(":", "-") + ("-zoo" if self.zoo_file else "")


CLASSIC = [
    Task("CartPole-v1", 5, 475, summary=min),
    Task("Acrobot-v1", 5, -85),
    Task("MountainCar-v0", 5, -115),
]
TASKS = [
    *CLASSIC,
    *(task._replace(env=f"trustclip/{task.env}") for task in CLASSIC),
    Task("LunarLander-v3", 3, 200),
    Task("MiniGrid-DoorKey-5x5-v0", 5, 0.9),
    Task("Hopper-v5", 3, 2000),
    Task("Pendulum-v1", 5, -200, "ppo.yml"),
    Task("MountainCarContinuous-v0", 5, 80, "ppo.yml"),
    Task("HalfCheetah-v5", 3, 4000, "ppo.yml", "HalfCheetah-v4"),
    Task("trustclip/CartPoleNoVel-v1", 5, 475, "ppo_lstm.yml"),
    Task("trustclip/PendulumNoVel-v1", 5, -260, "ppo_lstm.yml"),
    Task("popgym:popgym-RepeatPreviousEasy-v0", 5, 0.95),
]


def train(task, zoo, out):
    """Each seed's logged metrics. Runs that are in `out` already are finished, not repeated."""
    folder = out / task.folder
    arguments = ["train", task.env, "--seeds", f"0-{task.seeds - 1}", "--eval-episodes", "100"]
    arguments += ["--out", folder, *(["--config", zoo / task.zoo_file] if task.zoo_file else [])]
    arguments += ["--section", task.zoo_section] if task.zoo_section else []
    if folder.exists():
        arguments = ["resume", folder, "--allow-import"]
    subprocess.run(
        [sys.executable, "-m", "trustclip", *arguments],
        check=True,
        env=benchmark_environment(),
        stdout=sys.stderr,
    )
    return [read_metrics(folder / f"seed-{seed}") for seed in range(task.seeds)]


def describe(task, logs):
    scores = [log["eval_return"][-1] for log in logs]
    return [
        task.env,
        f"Zoo's `{task.zoo_file}`" if task.zoo_file else "preset",
        f"{logs[0]['steps'][-1]:,.0f}",
        task.seeds,
        f"{statistics.median(scores):.4g}",
        f"{min(scores):.4g} to {max(scores):.4g}",
        task.target,
        "yes" if task.summary(scores) >= task.target else "NO",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", metavar="TASK", help="env ids; by default, all")
    parser.add_argument("--zoo", type=Path, help="RL Zoo's hyperparams folder, for its rows")
    parser.add_argument("--out", type=Path, help="keep the runs here, and carry on from there")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    tasks = [task for task in TASKS if task.env in options.envs or not options.envs]
    tasks = [task for task in tasks if options.zoo or not task.zoo_file]
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        rows = [describe(task, train(task, options.zoo, out)) for task in tasks]
    header = ["task", "settings", "steps", "seeds", "median", "range", "target", "met"]
    text = f"On {machine()}.\n\n{table(header, rows)}"
    if left_out := dict.fromkeys(task.env for task in TASKS if task not in tasks):
        text += f"\n\nLeft out of this run: {', '.join(left_out)}."
    publish("learning", text, options.write)
    return any("NO" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
