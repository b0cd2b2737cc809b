"""Time to a score: trustclip with no settings, against SB3 with RL Zoo's tuned ones.

python benchmarks/time_to_score.py steps --zoo FOLDER [--tasks ENV ...] [--sides SIDE ...]
python benchmarks/time_to_score.py seconds --zoo FOLDER [--tasks ENV ...]
python benchmarks/time_to_score.py table [--write]

`steps` finds when each seed's greedy score first reaches the target. The machine's load cannot
change that, and a run that is in the results already is not repeated. `seconds` times a step of
each side, warm and in alternating turns, and needs a quiet machine. The time to a score is their
product, so it leaves out evaluations and start-up on both sides.
"""

import argparse
import itertools
import json
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import yaml
from reporting import (
    Results,
    machine,
    on_threads,
    publish,
    run_on_one_thread,
    table,
    taking_turns,
)

SIDE = Path(__file__).parent / "sides" / "side_score.py"
SIDES = "sb3", "trustclip"


class Task(NamedTuple):
    target: float
    episodes: int = 100
    zoo_section: str | None = None
    most_steps: int | None = None
    """A run stops here, short of its budget. SB3 would take half an hour over each seed."""


TASKS = {
    "HalfCheetah-v5": Task(3900, episodes=20, zoo_section="HalfCheetah-v4", most_steps=500_000),
    "CartPole-v1": Task(475),
    "Acrobot-v1": Task(-90),
    "Pendulum-v1": Task(-200),
    "LunarLander-v3": Task(200),
}


def arguments(stage, env, side, seed, zoo):
    """Those of a side's process. Both sides have Zoo's budget, and their schedules span it."""
    task = TASKS[env]
    tuned = yaml.safe_load((zoo / "ppo.yml").read_text())[task.zoo_section or env]
    job = {"stage": stage, "env": env, "side": side, "seed": seed, "zoo": tuned}
    return [SIDE, json.dumps(job | task._asdict() | {"budget": int(tuned["n_timesteps"])})]


def find_steps(results, env, side, seed, zoo, again):
    run = {"stage": "steps", "env": env, "side": side, "seed": seed}
    if again or not results.find(**run):
        results.add(**run, **run_on_one_thread(arguments(**run, zoo=zoo)))


def turns_of(env, side, variables, zoo):
    """Each turn gives this side's seconds a step."""
    return taking_turns(arguments("seconds", env, side, 0, zoo), "seconds", **variables)


def time_steps(results, env, zoo, seconds):
    with (
        turns_of(env, "trustclip", {}, zoo) as ours,
        turns_of(env, "sb3", on_threads(1), zoo) as one_thread,
        turns_of(env, "sb3", on_threads(2), zoo) as two_threads,
    ):
        rounds = []
        deadline = time.perf_counter() + seconds
        while not rounds or time.perf_counter() < deadline:
            # Our turns are short, so one goes beside each of SB3's.
            rounds.append((ours(), one_thread(), ours(), two_threads()))
    first, one, second, two = zip(*rounds, strict=True)
    by_threads = statistics.median(one), statistics.median(two)
    medians = {"trustclip": statistics.median(first + second), "sb3": min(by_threads)}
    results.add(stage="seconds", env=env, **medians, sb3_by_threads=by_threads, machine=machine())


def describe(results, env):
    """A row of the table. A seed that never reaches the target takes for ever."""
    timings = results.find(stage="seconds", env=env)
    row, seconds = [env, f"{TASKS[env].target:,}"], {}
    for side in SIDES:
        runs = results.by_seed(stage="steps", env=env, side=side)
        steps = [run["reached"] or math.inf for run in runs]
        row.append("; ".join("never" if n == math.inf else f"{n:,}" for n in steps) or "not run")
        if steps and timings:
            seconds[side] = statistics.median(steps) * timings[-1][side]
    if len(seconds) < len(SIDES):
        return [*row, "", "", ""]
    row += ["never" if each == math.inf else f"{each:,.2f}" for each in seconds.values()]
    if seconds["trustclip"] == math.inf:
        return [*row, "lost"]
    speed_up = seconds["sb3"] / seconds["trustclip"]
    return [*row, "won" if speed_up == math.inf else f"{speed_up:.1f}x"]


def summary(results):
    header = ["task", "score", "SB3's steps, by seed", "ours", "SB3's seconds", "ours", "speed-up"]
    text = table(header, [describe(results, env) for env in TASKS])
    if timings := results.find(stage="seconds"):
        return f"Seconds are for the median seed, on {timings[-1]['machine']}.\n\n{text}"
    return text


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=["steps", "seconds", "table"])
    parser.add_argument("--zoo", type=Path, help="RL Zoo's hyperparams folder")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="for steps")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="for steps")
    parser.add_argument("--again", action="store_true", help="replace steps that are there")
    parser.add_argument("--seconds", type=float, default=8, help="of turns, for each task")
    parser.add_argument("--results", type=Path, default=Path("runs/time_to_score.jsonl"))
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.stage != "table" and not options.zoo:
        parser.error(f"{options.stage} needs --zoo")
    results = Results(options.results)
    if options.stage == "steps":
        for env, side, seed in itertools.product(options.tasks, options.sides, options.seeds):
            find_steps(results, env, side, seed, options.zoo, options.again)
    elif options.stage == "seconds":
        for env in options.tasks:
            time_steps(results, env, options.zoo, options.seconds)
    publish("time-to-score", summary(results), options.write)


if __name__ == "__main__":
    main()
