"""Measures how cost grows with envs, run length, chunk length, seeds and ranks.

python benchmarks/scaling.py [--write]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from reporting import ROOT, benchmark_environment, machine, publish, table

from trustclip.runs.records.logs import read_metrics

TRUSTCLIP = [sys.executable, "-m", "trustclip"]
ONE_THREAD = {"NUMBA_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def run(*command, **environment):
    """(seconds, peak megabytes)."""
    start, environment = time.perf_counter(), benchmark_environment(**environment)
    process = subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, cwd=ROOT / "benchmarks"
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def rate(*command, **environment):
    with tempfile.TemporaryDirectory() as folder:
        run(*command, "--eval-episodes", 0, "--out", folder, **environment)
        return logged_rate(folder)


def logged_rate(folder):
    metrics = read_metrics(Path(folder))
    steps, seconds = (metrics[name][-1] - metrics[name][0] for name in ("steps", "seconds"))
    return steps / seconds


def alternating(first, second, rounds):
    return map(statistics.median, zip(*[(first(), second()) for _ in range(rounds)], strict=True))


def envs(rounds):
    train = [*TRUSTCLIP, "train", "trustclip/CartPole-v1", "--no-preset", "--steps", 1_638_400]
    train += ["--n-steps", 128, "--batch-size", 2048, "--n-epochs", 4, "--n-envs"]
    few, many = alternating(lambda: 1e6 / rate(*train, 64), lambda: 1e6 / rate(*train, 640), rounds)
    yield "µs a step, workload C with 64 and 640 compiled envs", f"{few:.2f} and {many:.2f}"


def length(_):
    with tempfile.TemporaryDirectory() as folder:
        train = [*TRUSTCLIP, "train", "trustclip/CartPole-v1", "--n-epochs", 4, "--steps"]
        short, long = (
            run(*train, steps, "--out", f"{folder}/{steps}")[1] for steps in ("1e6", "1e7")
        )
        yield "peak MB over 1M and 10M steps", f"{short:.0f} and {long:.0f}"
        seconds, _ = run(*TRUSTCLIP, "report", f"{folder}/1e7")
        size = Path(folder, "1e7", "report.html").stat().st_size / 1e6
        yield "report on those 10M steps (39,063 iterations)", f"{seconds:.1f} s, {size:.2f} MB"


def chunks(_):
    """A minibatch is 8 chunks, so it grows with them."""
    train = [*TRUSTCLIP, "train", "trustclip/CartPoleNoVel-v1", "--n-epochs", 2, "--n-steps", 4096]
    train += ["--steps", 3 * 8 * 4096, "--eval-episodes", 0]
    lengths, times, peaks = (32, 1024, 2048, 4096), [], []
    for length in lengths:
        with tempfile.TemporaryDirectory() as folder:
            sizes = "--chunk-length", length, "--batch-size", 8 * length
            peaks.append(f"{run(*train, *sizes, '--out', folder)[1]:.0f}")
            times.append(f"{1e6 / logged_rate(folder):.0f}")
    yield f"µs a step, an LSTM of 64 with chunks of {lengths} steps", ", ".join(times)
    yield "peak MB for the same, with 8 chunks in a minibatch", ", ".join(peaks)


def neighbours(rounds):
    train = [*TRUSTCLIP, "train", "trustclip/CartPole-v1", "--no-preset", "--steps", 200_000]

    def together():
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(lambda _: rate(*train), range(2)))

    one, two = alternating(lambda: rate(*train), together, rounds)
    yield "steps a second on A, of one run and of two at once", f"{one:,.0f} and {two:,.0f} in all"


def seeds(rounds):
    def per_minute(*flags, **environment):
        with tempfile.TemporaryDirectory() as folder:
            command = [*TRUSTCLIP, "train", "CartPole-v1", "--seeds", "0-5", "--out", folder]
            return 6 * 60 / run(*command, *flags, **environment)[0]

    one, two = alternating(
        lambda: per_minute("--jobs", 1, **ONE_THREAD), lambda: per_minute("--jobs", 2), rounds
    )
    yield (
        "CartPole runs a minute, seeds 0-5, 1 single-threaded job and 2 jobs",
        f"{one:.1f} and {two:.1f}: {two / one:.2f}x",
    )


def ranks(rounds):
    train = ["-m", "trustclip", "train", "CartPole-v1", "--steps", 5120]
    train += ["--env-wrapper", "slow_env:Costly"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1"]
    one, two = alternating(
        lambda: rate(sys.executable, *train),
        lambda: rate(*torchrun, *train, GLOO_SOCKET_IFNAME="lo", **ONE_THREAD),
        rounds,
    )
    yield (
        "steps a second, Z on an env that costs 1 ms a step, 1 and 2 ranks",
        f"{one:,.0f} and {two:,.0f}: {two / one:.2f}x",
    )


def main():
    parts = {part.__name__: part for part in (envs, length, chunks, neighbours, seeds, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    rows = [row for name in options.parts for row in parts[name](options.rounds)]
    method = f"On {machine()}, with `--rounds {options.rounds}`."
    publish("scaling", f"{method}\n\n{table(['measure', 'result'], rows)}", options.write)


if __name__ == "__main__":
    main()
