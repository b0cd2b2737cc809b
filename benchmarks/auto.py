"""Trains with no settings: beside the last release, in other units, and with a part changed.

python benchmarks/auto.py [PREFIX ...] [--side release] [--seeds 0 1 2] [--results FILE] [--write]

A prefix, such as `tasks`, `tasks:Hopper` or `everyday:shop`, chooses runs by their names. Each has
one thread and no workers. A run that is in FILE already is not repeated, unless `--again` says so,
and `--seeds` alone only shows what is there. Processes with other runs to make may share FILE.
"""

import argparse
import itertools
import json
import math
import os
import statistics
from pathlib import Path
from typing import NamedTuple

from against_release import RELEASE, release_source
from reporting import ROOT, Results, publish, run_on_one_thread, table

HERE = Path(__file__).resolve().parent


class Case(NamedTuple):
    env: str
    steps: int
    target: float = math.inf
    episodes: int = 100
    units: tuple[float, float] | None = None
    """A scale and a shift, for observations, rewards and action bounds."""
    ready_envs: int | None = None
    settings: dict = {}  # noqa: RUF012


TASKS = [
    Case("CartPole-v1", 100_000, 475),
    Case("Acrobot-v1", 300_000, -90),
    Case("MountainCar-v0", 1_000_000, -120),
    Case("Pendulum-v1", 200_000, -200),
    Case("MountainCarContinuous-v0", 300_000, 85),
    Case("FrozenLake8x8-v1", 500_000, 0.75),
    Case("Taxi-v4", 1_000_000, 7),
    Case("LunarLander-v3", 1_000_000, 200),
    Case("InvertedDoublePendulum-v5", 300_000, 9000),
    Case("Reacher-v5", 500_000, -4.5),
    Case("Hopper-v5", 1_000_000, 2000, episodes=20),
    Case("Swimmer-v5", 1_000_000, 200, episodes=20),
    Case("HalfCheetah-v5", 1_000_000, 3000, episodes=20),
    Case("MinAtar/Breakout-v1", 2_000_000, 15),
]
EVERYDAY = [
    Case("battery", 1_000_000, -11.5, episodes=30),
    Case("inventory", 300_000, -72_000),
    Case("shop", 200_000, 75),
    Case("HalfCheetah-v5", 250_000, 4500, episodes=20),
]
OPERATIONS = [
    Case("house", 300_000),
    Case("reservoir", 300_000),
    Case("servers", 300_000),
    Case("workshop", 300_000),
    Case("tickets", 200_000),
    Case("docking", 300_000),
]
HELD_OUT = [
    Case(name, 300_000) for name in ("cruise", "fishery", "junction", "mixer", "campaign", "crane")
]
WITH_REFERENCES = {"operations": OPERATIONS, "held-out": HELD_OUT}
UNITS = {"times 1,000": (1e3, 0), "over 1,000": (1e-3, 0), "plus 1,000": (1, 1e3)}
# A ready vector env's size -> its steps. The largest needs enough for a few episodes in each env.
BATCHES = {1: 200_000, 32: 200_000, 4096: 4_000_000}
# The name of a run, and the settings that take a part of the recipe out of it.
ABLATIONS = [
    ("units:Pendulum-v1, plus 1,000", {"center_rewards": False}),
    ("units:Pendulum-v1, times 1,000", {"rescale_actions": False}),
    ("tasks:MountainCarContinuous-v0", {"explore_first": 0.0}),
    ("tasks:InvertedDoublePendulum-v5", {"noise_floor": 0.0}),
    ("tasks:InvertedDoublePendulum-v5", {"normalize_advantage": True, "max_grad_norm": 0.5}),
    ("tasks:MountainCar-v0", {"activation": "elu"}),
    ("everyday:HalfCheetah-v5", {"activation": "relu"}),
    ("everyday:battery", {"gae_lambda": 0.9}),
    ("tasks:FrozenLake8x8-v1", {"gae_lambda": 0.9}),
    ("everyday:battery", {"explore_first": 0.0}),
    ("tasks:Hopper-v5", {"n_envs": 8, "n_steps": 64, "batch_size": 128}),
]


def ablation_name(name, settings):
    return f"parts:{name}:{json.dumps(settings)}"


def all_cases():
    """By the name that chooses each."""
    groups = {"tasks": TASKS, "everyday": EVERYDAY} | WITH_REFERENCES
    cases = {f"{group}:{case.env}": case for group in groups for case in groups[group]}
    for env, units in itertools.product(("Pendulum-v1", "CartPole-v1"), UNITS):
        cases[f"units:{env}, {units}"] = cases[f"tasks:{env}"]._replace(units=UNITS[units])
    for size, steps in BATCHES.items():
        case = cases["tasks:Pendulum-v1"]._replace(steps=steps, ready_envs=size)
        cases[f"batches:Pendulum-v1, a batch of {size:,}"] = case
    for name, settings in ABLATIONS:
        cases[ablation_name(name, settings)] = cases[name]._replace(settings=settings)
    return cases


CASES = all_cases()


def complete(results, name, side, seed, again=False):
    run = {"name": name, "side": side, "seed": seed}
    if again or not results.find(**run):
        source = release_source() if side == "release" else ROOT / "src"
        arguments = [HERE / "sides" / "side_auto.py", json.dumps(run | CASES[name]._asdict())]
        found = run_on_one_thread(arguments, PYTHONPATH=f"{source}{os.pathsep}{HERE}")
        results.add(**run, **found)


def listed(results, name, field="score", side="checkout"):
    """A figure of each seed."""
    values = [run[field] for run in results.by_seed(name=name, side=side)]
    return "; ".join(map(number, values)) or "not run"


def number(value):
    return "never" if value is None else format(value, ",.0f" if abs(value) >= 1000 else ".4g")


def over_release(results, name):
    """Our median steps to the target, and CPU time a step, over the release's."""
    medians = []
    for side in "checkout", "release":
        if not (runs := results.by_seed(name=name, side=side)):
            return ()
        steps = statistics.median(run["reached"] or CASES[name].steps for run in runs)
        medians.append((steps, statistics.median(run["cpu_seconds"] for run in runs)))
    return [ours / theirs for ours, theirs in zip(*medians, strict=True)]


def names_in(group):
    return [name for name in CASES if name.startswith(f"{group}:")]


def scores_table(results, group):
    rows = []
    for name in names_in(group):
        case = CASES[name]
        task = [name.partition(":")[2], f"{case.steps:,}", number(case.target)]
        rows.append([*task, listed(results, name), listed(results, name, "reached")])
    return table(["task", "steps", "target", "scores", "steps to the target"], rows)


def steps_table(results):
    ratios = {name: over_release(results, name) for name in names_in("tasks")}
    rows = []
    for name, pair in ratios.items():
        steps = [listed(results, name, "reached", side) for side in ("checkout", "release")]
        rows.append([CASES[name].env, *steps, *([f"{ratio:.2f}" for ratio in pair] or ["", ""])])
    if pairs := [pair for pair in ratios.values() if pair]:
        means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*pairs, strict=True)]
        rows.append([f"the geometric mean of {len(pairs)}", "", "", *means])
    header = ["task", "steps to the target", f"{RELEASE}'s", "ratio of steps", "of CPU time a step"]
    return table(header, rows)


def references_table(results, group):
    rows = []
    for name in names_in(group):
        rules = [listed(results, name, field, "rules") for field in ("random", "reference")]
        rows.append([CASES[name].env, f"{CASES[name].steps:,}", *rules, listed(results, name)])
    return table(["task", "steps", "random play", "the reference", "scores"], rows)


def parts_table(results):
    rows = []
    for name, settings in ABLATIONS:
        change = ", ".join(f"`{setting}: {value}`" for setting, value in settings.items())
        scores = listed(results, name), listed(results, ablation_name(name, settings))
        rows.append([change, name.partition(":")[2], *scores])
    return table(["change", "task", "scores", "with the change"], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prefixes", nargs="*", default=[""], metavar="PREFIX")
    parser.add_argument("--side", choices=["checkout", "release"], default="checkout")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--again", action="store_true", help="replace results that are there")
    parser.add_argument("--results", type=Path, default=Path("runs/auto.jsonl"))
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    names = [name for prefix in options.prefixes for name in CASES if name.startswith(prefix)]
    if options.side == "release":
        names = [name for name in names if name in names_in("tasks")]
    if not names:
        parser.error("this side has no run with such a name")
    results = Results(options.results)
    for seed, name in itertools.product(options.seeds, names):
        complete(results, name, options.side, seed, options.again)
        if name.partition(":")[0] in WITH_REFERENCES:
            complete(results, name, "rules", 0)
    groups = "tasks", "everyday", "units", "batches"
    tables = {group: scores_table(results, group) for group in groups}
    tables |= {group: references_table(results, group) for group in WITH_REFERENCES}
    tables["parts"] = parts_table(results)
    for section, text in tables.items():
        publish(f"auto-{section}", text, options.write)
        print()
    print(steps_table(results))


if __name__ == "__main__":
    main()
