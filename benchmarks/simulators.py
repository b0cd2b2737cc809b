"""Trains on envs that cost something: with and without workers, and against SB3 and rl-tools.

python benchmarks/simulators.py [--workloads W P I] [--sides NAME ...] [--rounds 7] [--write]

rl-tools is installed on first use, under benchmarks/.peers, and needs a C++ compiler.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict

from reporting import ROOT, benchmark_environment, machine, publish, table
from training import python_with

SIDE = ROOT / "benchmarks" / "sides" / "side_simulators.py"
ALONE, WORKERS, BFLOAT16 = "trustclip", "trustclip, 2 workers", "trustclip, 2 workers, bfloat16"
RL_TOOLS = "rl-tools with MKL"


def ours(**settings):
    return {
        ALONE: ("trustclip", settings),
        WORKERS: ("trustclip", settings | {"n_workers": 2}),
    }


def baselines(threads):
    return {
        f"SB3, {name}": ("stable_baselines3", {"vec_env": name, "threads": threads})
        for name in ("DummyVecEnv", "SubprocVecEnv")
    }


def has_bfloat16():
    """Without these instructions torch emulates it, which takes minutes an iteration."""
    import torch

    return torch.cpu._is_avx512_bf16_supported()


def sides_of(workload):
    """Name -> (library, its options)."""
    if workload == "W":
        return ours() | baselines(threads=1)
    if workload == "P":
        return ours(activation="relu") | {RL_TOOLS: ("rltools", {})}
    halved = {BFLOAT16: ("trustclip", {"n_workers": 2, "bfloat16": True})}
    return ours() | (halved if has_bfloat16() else {}) | baselines(threads=2)


def run(workload, library, options):
    """Its steps a second, and its peak megabytes."""
    python = sys.executable
    if library == "rltools":
        python = python_with(library, ["rltools[mkl]==2.2.1", "gymnasium"])
    command = [python, SIDE, workload, library, json.dumps(options)]
    output = subprocess.check_output(command, env=benchmark_environment(), text=True)
    return [float(figure) for figure in output.split()[-2:]]


def measure(workload, rounds, chosen):
    """Side -> its median steps a second and peak megabytes."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, side in sides_of(workload).items():
            if name == ALONE or not chosen or any(part in name for part in chosen):
                samples[name].append(run(workload, *side))
                print(workload, name, *map(round, samples[name][-1]), file=sys.stderr)
    return {
        name: [statistics.median(each) for each in zip(*runs, strict=True)]
        for name, runs in samples.items()
    }


def results_table(workload, results):
    peers = [rate for name, (rate, _) in results.items() if not name.startswith(ALONE)]
    rows = []
    for name, (rate, megabytes) in results.items():
        lead = f"{rate / max(peers):.2f}x" if peers and name.startswith(ALONE) else ""
        rows.append([name, f"{rate:,.0f}", lead, f"{megabytes:,.0f}"])
    header = [f"workload {workload}", "steps a second", "against the best peer", "peak MB"]
    return table(header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list("WPI"), default=list("WPI"))
    parser.add_argument("--sides", nargs="+", help="ours, and only those with such a word")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    for workload in options.workloads:
        results = measure(workload, options.rounds, options.sides)
        text = f"On {machine()}, with `--rounds {options.rounds}`.\n\n"
        text += results_table(workload, results)
        if workload == "I" and not has_bfloat16():
            text += "\n\n`bfloat16` was not timed: this processor has no instructions for it."
        publish(f"simulators-{workload}", text, options.write)


if __name__ == "__main__":
    main()
