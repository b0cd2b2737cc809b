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

from reporting import PAGE, ROOT, benchmark_environment, machine, publish, table
from sides.protocol import WORKLOADS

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
SIZES = {"CartPole-v1": (4, 2), "HalfCheetah-v5": (17, 6)}
OURS, COMPILED = "trustclip", "trustclip, compiled env"
# rejax has no clip schedule. M, R and L are for SB3 and us, on Gymnasium's envs.
SITS_OUT = {("rejax", "Z"), *itertools.product(["rejax", "SBX", COMPILED], "MRL")}
BLAS_RATE = """
import timeit, numpy as np
a = np.ones((1024, 1024), "f4")
print(2 * 1024**3 / min(timeit.repeat(lambda: a @ a, number=1, repeat=30)))
"""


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
    samples = defaultdict(list)
    for workload in workloads if "SB3" in peers else ():
        samples["SB3", workload, "threads"] = [best_threads(sides["SB3"], workload)]
    # Our runs are short, and so noisier: they follow each peer's.
    turns = [name for peer in peers for name in (peer, OURS, COMPILED)] or list(envs)
    for _ in range(rounds):
        for workload, name in itertools.product(workloads, turns):
            if (name, workload) not in SITS_OUT:
                (threads,) = samples.get((name, workload, "threads"), [CORES])
                figures = run_side(sides[name], workload, TORCH_THREADS=str(threads))
                print(workload, name, figures, file=sys.stderr)
                for figure, value in figures.items():
                    samples[name, workload, figure].append(value)
        for name, env in envs.items():
            for state in "warm", "cold":
                samples[name, "Z", state].append(whole_command(env, cold=state == "cold"))
        samples["BLAS"].append(float(timed([sys.executable, "-c", BLAS_RATE])[2]))
    return list(sides), {key: statistics.median(values) for key, values in samples.items()}


def flops_per_minibatch(workload):
    """Both networks: forward, weight gradients and, above the first layer, input gradients."""
    values = WORKLOADS[workload]
    n_inputs, n_outputs = SIZES[values.get("env", "CartPole-v1")]
    first, second = values.get("net_arch", (64, 64))
    products = 2 * 2 * n_inputs * first + 3 * (2 * first * second + second * (n_outputs + 1))
    return 2 * products * values["batch_size"]


def ratios(found, workloads):
    def lead(ours, peers, workload):
        rates = [found[key] for peer in peers if (key := (peer, workload, "rate")) in found]
        own = found.get((ours, workload, "rate"))
        return own / max(rates) if own and rates else None

    comparisons = {
        "Gymnasium's env on both sides, against the faster of SB3 and SBX": (OURS, ["SB3", "SBX"]),
        "Gymnasium's env on both sides, against SB3": (OURS, ["SB3"]),
        "a compiled env on both sides, against warm rejax": (COMPILED, ["rejax"]),
        "unlike envs: our compiled one against SB3 on Gymnasium's": (COMPILED, ["SB3"]),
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

    for name, workload, _ in [key for key in found if key[-1] == "minibatch"]:
        if "lstm_hidden_size" in WORKLOADS[workload]:
            continue
        rate = flops_per_minibatch(workload) / found[name, workload, "minibatch"]
        found[name, workload, "share"] = rate / found["BLAS"]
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
                f"{cold - warm:.1f}",
                f"{theirs / warm:.1f}x" if theirs else "",
                f"{theirs / cold:.1f}x" if theirs else "",
            ]
        )
    return [
        grid("env steps a second, warm", "rate", ",.0f"),
        ratios(found, workloads),
        grid("torch threads, the faster choice", "threads", ".0f"),
        grid("update alone, µs a minibatch", "minibatch", ",.0f", 1e6),
        grid(
            f"update's share of BLAS's rate on the same cores ({found['BLAS'] / 1e9:.0f} GFLOP/s)",
            "share",
            ".0%",
        ),
        grid("seconds from process start to trained", "process", ".1f"),
        table(
            [
                "`trustclip train` on Z, seconds",
                "cache warm",
                "cache cold",
                "compiling",
                "faster of SB3 and SBX / warm",
                "the same / cold",
            ],
            commands,
        ),
        grid("peak memory, MB", "megabytes", ",.0f"),
        grid("score reached", "score", ".0f"),
    ]


def draw(sides, found, workloads):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.3 * len(workloads) + 1.6, 2.3), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for axes, workload in zip(panels, workloads, strict=True):
        rates = [found.get((name, workload, "rate"), 0) / 1000 for name in sides]
        bars = axes.barh(
            sides,
            rates,
            color=["#1f6fb2" if name in (OURS, COMPILED) else "0.65" for name in sides],
        )
        axes.bar_label(bars, [f"{rate:.3g}k" if rate else "" for rate in rates], padding=2)
        axes.set(title=workload, xticks=[], xlim=(0, 1.35 * max(rates)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("env steps a second, updates included", fontsize="medium")
    figure.savefig(PAGE.with_name("training.png"), metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*"ABCZMRL"], default=[*"ABCZMRL"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--write", action="store_true", help="update docs/performance.md and its chart"
    )
    options = parser.parse_args()
    sides, found = measure(options.workloads, options.peers, options.rounds)
    method = f"On {machine()}, with `--rounds {options.rounds}`."
    tables = describe(sides, found, options.workloads)
    publish("training", "\n\n".join([method, *tables]), options.write)
    if options.write:
        draw(sides, found, options.workloads)


if __name__ == "__main__":
    main()
