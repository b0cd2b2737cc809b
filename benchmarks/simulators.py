"""Trains on envs that cost something: with and without workers, and against SB3 and rl-tools.

python benchmarks/simulators.py [--workloads W P I] [--rounds 7] [--write]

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


def rate(workload, library, options):
    python = sys.executable
    if library == "rltools":
        python = python_with(library, ["rltools[mkl]==2.2.1", "gymnasium"])
    command = [python, SIDE, workload, library, json.dumps(options)]
    output = subprocess.check_output(command, env=benchmark_environment(), text=True)
    return float(output.split()[-1])


def measure(workload, rounds):
    """Side -> its median steps a second."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, side in sides_of(workload).items():
            samples[name].append(rate(workload, *side))
            print(workload, name, round(samples[name][-1]), file=sys.stderr)
    return {name: statistics.median(rates) for name, rates in samples.items()}


def rows(rates):
    best_peer = max(rate for name, rate in rates.items() if not name.startswith(ALONE))
    for name, rate in rates.items():
        leads = [f"{rate / other:.2f}x" for other in (rates[ALONE], best_peer)]
        yield [name, f"{rate:,.0f}", *(leads if name.startswith(ALONE) else ["", ""])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list("WPI"), default=list("WPI"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    header = ["steps a second", "against one process", "against the best peer"]
    for workload in options.workloads:
        rates = measure(workload, options.rounds)
        text = f"On {machine()}.\n\n{table([f'workload {workload}', *header], rows(rates))}"
        if workload == "I" and BFLOAT16 not in rates:
            text += "\n\n`bfloat16` was not timed: this processor has no instructions for it."
        publish(f"simulators-{workload}", text, options.write)


if __name__ == "__main__":
    main()
