"""Trains with trustclip, Stable-Baselines3, SBX and rejax, in turn, each in a new process.

python benchmarks/training.py [--workloads A B C Z M R L] [--peers SB3 SBX rejax] [--write]

Each side is installed on first use, in a virtual environment of its own under benchmarks/.peers.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections import defaultdict

from reporting import ROOT, benchmark_environment, machine, publish, table

SIDES = ROOT / "benchmarks" / "sides"
# Name -> (requirements, script, its arguments).
PEERS = {
    "SB3": (
        ["torch==2.13.0", "stable-baselines3==2.9.2", "sb3-contrib", "gymnasium[mujoco]"],
        "side_baselines.py",
        "stable_baselines3",
    ),
    "SBX": (["torch==2.13.0", "sbx-rl==0.28.*"], "side_baselines.py", "sbx"),
    "rejax": (["rejax==0.1.3", "gymnax==0.0.9"], "side_rejax.py"),
}
CORES = len(os.sched_getaffinity(0))
OURS, COMPILED = "trustclip", "trustclip, compiled env"
# rejax has no clip schedule. M, R and L are for SB3 and us, on Gymnasium's envs.
SITS_OUT = {("rejax", "Z"), *itertools.product(["rejax", "SBX", COMPILED], "MRL")}


def python_with(name, requirements):
    folder = ROOT / "benchmarks" / ".peers" / name.lower()
    if not (folder / "installed").exists():
        venv.create(folder, symlinks=True, with_pip=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *requirements], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def peer_command(name):
    requirements, script, *arguments = PEERS[name]
    return python_with(name, requirements), SIDES / script, arguments


def our_python():
    return python_with(OURS, ["--editable", ROOT, "gymnasium[mujoco]"])


def timed(command, **environment):
    """(when it started, how long it took, its output)."""
    start = time.time()
    output = subprocess.check_output(command, env=benchmark_environment(**environment), text=True)
    return start, time.time() - start, output


def whole_command(env, cold):
    with tempfile.TemporaryDirectory() as folder:
        cache = {"NUMBA_CACHE_DIR": f"{folder}/cache"} if cold else {}
        _, seconds, output = timed(
            [our_python(), "-m", "trustclip", "train", env, "--out", folder], **cache
        )
    assert float(output.split("mean return")[-1].split()[0]) >= 475, output
    return seconds


def run_side(side, workload, **environment):
    python, script, arguments = side
    start, _, output = timed([python, script, workload, *arguments], **environment)
    figures = json.loads(output.splitlines()[-1])
    figures["process"] = figures.pop("trained_at") - start
    return figures


def best_threads(side, workload):
    """Torch is often faster on one thread than on all. A short run on each decides."""
    rates = {
        threads: run_side(side, workload, TORCH_THREADS=str(threads), TRIAL="1")["rate"]
        for threads in {1, CORES}
    }
    return max(rates, key=rates.get)


def measure(workloads, peers, rounds):
    """(side, workload, figure) -> its median over the rounds."""
    envs = {OURS: "CartPole-v1", COMPILED: "trustclip/CartPole-v1"}
    sides = {name: peer_command(name) for name in peers}
    ours = our_python(), SIDES / "side_trustclip.py"
    sides |= {OURS: (*ours, [""]), COMPILED: (*ours, ["trustclip/"])}
    for env in envs.values():
        whole_command(env, cold=False)  # fills the cache
    samples, fastest = defaultdict(list), {}
    if "SB3" in peers:
        fastest = {("SB3", each): best_threads(sides["SB3"], each) for each in workloads}
    # Our runs are short, and so noisier: they follow each peer's.
    turns = [name for peer in peers for name in (peer, OURS, COMPILED)] or list(envs)
    for _ in range(rounds):
        for workload, name in itertools.product(workloads, turns):
            if (name, workload) not in SITS_OUT:
                threads = fastest.get((name, workload), CORES)
                figures = run_side(sides[name], workload, TORCH_THREADS=str(threads))
                print(workload, name, figures, file=sys.stderr)
                for figure, value in figures.items():
                    samples[name, workload, figure].append(value)
        for name, env in envs.items():
            for state in "warm", "cold":
                samples[name, "Z", state].append(whole_command(env, cold=state == "cold"))
    return list(sides), {key: statistics.median(values) for key, values in samples.items()}


def ratios(found, workloads):
    def lead(ours, peers, workload):
        rates = [found[key] for peer in peers if (key := (peer, workload, "rate")) in found]
        own = found.get((ours, workload, "rate"))
        return own / max(rates) if own and rates else None

    comparisons = {
        "Gymnasium's env on both sides, against the faster of SB3 and SBX": (OURS, ["SB3", "SBX"]),
        "a compiled env on both sides, against warm rejax": (COMPILED, ["rejax"]),
    }
    leads = {
        label: [lead(*sides, each) for each in workloads] for label, sides in comparisons.items()
    }
    rows = [
        [label, *(f"{x:.1f}x" if x else "" for x in row)]
        for label, row in leads.items()
        if any(row)
    ]
    return table(["warm, end to end", *workloads], rows)


def describe(sides, found, workloads):
    def grid(title, figure, form, scale=1):
        rows = [
            [
                name,
                *(
                    format(found[name, each, figure] * scale, form)
                    if (name, each, figure) in found
                    else ""
                    for each in workloads
                ),
            ]
            for name in sides
        ]
        return table([title, *workloads], [row for row in rows if any(row[1:])])

    commands = []
    times = [found[key] for peer in ("SB3", "SBX") if (key := (peer, "Z", "process")) in found]
    theirs = min(times, default=None)
    for name in OURS, COMPILED:
        warm, cold = found[name, "Z", "warm"], found[name, "Z", "cold"]
        commands.append(
            [
                name,
                f"{warm:.2f}",
                f"{cold:.1f}",
                f"{theirs / warm:.1f}x" if theirs else "",
                f"{theirs / cold:.1f}x" if theirs else "",
            ]
        )
    return [
        grid("env steps a second, warm", "rate", ",.0f"),
        ratios(found, workloads),
        grid("update alone, µs a minibatch", "minibatch", ",.0f", 1e6),
        grid("seconds from process start to trained", "process", ".1f"),
        table(
            [
                "`trustclip train` on Z, seconds",
                "cache warm",
                "cache cold",
                "faster of SB3 and SBX / warm",
                "the same / cold",
            ],
            commands,
        ),
        grid("peak memory, MB", "megabytes", ",.0f"),
        grid("score reached", "score", ".0f"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*"ABCZMRL"], default=[*"ABCZMRL"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    sides, found = measure(options.workloads, options.peers, options.rounds)
    method = f"On {machine()}, with `--rounds {options.rounds}`."
    tables = describe(sides, found, options.workloads)
    publish("training", "\n\n".join([method, *tables]), options.write)


if __name__ == "__main__":
    main()
