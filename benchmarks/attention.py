"""How well, how fast and in how much memory does attention learn to pick rows, with no settings?

python benchmarks/attention.py learning [--seeds 3] [--tasks Tour] [--write]
python benchmarks/attention.py memory [--write]
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import peak_bytes
from reporting import ROOT, Results, machine, publish, table
from tasks.sets import Dispatch, Knapsack, Tour, score

import trustclip as tc

STEPS = {Tour: 200_000, Knapsack: 50_000, Dispatch: 50_000}
SIZES = {"as trained": {}, "40 rows": {"fewest": 40, "most": 40}}


def train(task, seed):
    with tempfile.TemporaryDirectory() as folder:
        started, out = time.perf_counter(), Path(folder) / "run"
        run = tc.train(task, steps=STEPS[task], pointer=True, seed=seed, out=out, progress=False)
        seconds = time.perf_counter() - started
        return {"seconds": seconds} | {
            name: score(run.agent, task, **SIZES[name]) for name in SIZES
        }


def learning(options):
    results, rows = Results(options.results), []
    for task, steps in STEPS.items():
        name = task.__name__
        for seed in range(options.seeds if name in options.tasks else 0):
            if not results.find(task=name, seed=seed):
                results.add(task=name, seed=seed, **train(task, seed))
        if found := results.by_seed(task=name):
            row = [name, f"{steps:,}"]
            for size, sizes in SIZES.items():
                row.append("; ".join(f"{each[size]:,.0f}" for each in found))
                row.append(f"{score(None, task, **sizes):,.0f}")
            rows.append(row)
    header = ["task", "steps", "as trained", "the rule", "40 rows", "the rule"]
    text = table(header, rows)
    if seconds := [each["seconds"] for each in results.by_seed(task="Tour")]:
        text += f"\n\nTour's whole run takes {statistics.median(seconds):.0f} s on {machine()}."
    return text


def memory(options):
    """One iteration: 128 steps, and then one minibatch of them."""
    config = tc.PPOConfig(pointer=True, n_envs=8, n_steps=16, batch_size=128, n_epochs=1)

    def iterate(n_rows):
        tc.PPO(partial(Tour, n_rows, n_rows), config).learn(1).close()
        return []

    iterate(10)  # loads torch and the kernels
    peaks = {n_rows: peak_bytes(partial(iterate, n_rows), "cpu")[0] for n_rows in (10, 100, 1000)}
    return table(["rows", *peaks], [["MiB", *(f"{x / 2**20:.0f}" for x in peaks.values())]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["learning", "memory"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", nargs="*", default=[task.__name__ for task in STEPS])
    parser.add_argument("--results", type=Path, default=ROOT / "runs" / "attention.jsonl")
    parser.add_argument("--write", action="store_true", help="put the table in docs/performance.md")
    options = parser.parse_args()
    publish(f"attention-{options.part}", globals()[options.part](options), options.write)
