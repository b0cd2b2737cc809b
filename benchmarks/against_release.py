"""Compares this checkout with the last release, which it takes from git's history.

python benchmarks/against_release.py --weights [CASE ...]
python benchmarks/against_release.py [--workloads A C M R] [--rounds 5]
python benchmarks/against_release.py --first-run [--rounds 5]

The first checks that fixed seeds give the same results, bit for bit. The second compares speed,
and the third times `trustclip train` on Z, with no compiled kernels on disk and then with them.
Both sides run on this Python and its packages. The release's source and its compiled kernels are
kept under benchmarks/.peers.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import safetensors.numpy
from reporting import ROOT, machine, table
from sides.protocol import WORKLOADS
from sides.side_weights import CASES
from training import COMPILED, SIDES, SITS_OUT, run_side, timed

RELEASE = "422119d"
COMPARED = RELEASE, "this checkout", "median speed-up", "its range"
# The parts of a checkpoint that hold what was learned. The rest may differ between formats.
LEARNED = ("policy/", "normalizers/", "optimizer/", "snapshots/")


def release_source():
    folder = ROOT / "benchmarks" / ".peers" / f"release-{RELEASE}"
    if not (folder / "installed").exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        (folder / "installed").touch()
    return folder / "src"


def results(source, cases):
    """Case -> the name of each array or figure -> its exact value."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        timed([sys.executable, SIDES / "side_weights.py", folder, *cases], PYTHONPATH=str(source))
        for case in cases:
            arrays = safetensors.numpy.load_file(Path(folder, f"{case}.safetensors"))
            figures = json.loads(Path(folder, f"{case}.json").read_text())
            assert any(name.startswith("policy/") for name in arrays), "no weights were saved"
            # As text, NaN equals NaN.
            found[case] = {name: repr(value) for name, value in figures.items()} | {
                name: (array.dtype, array.shape, array.tobytes())
                for name, array in sorted(arrays.items())
                if name.startswith(LEARNED)
            }
    return found


def compare_weights(cases):
    """Prints a row for each case, and says whether all are the same."""
    expected, found = results(release_source(), cases), results(ROOT / "src", cases)
    differing = {
        case: [name for name, value in expected[case].items() if found[case].get(name) != value]
        for case in cases
    }
    rows = [
        [case, len(expected[case]), len(names), ", ".join(names[:5])]
        for case, names in differing.items()
    ]
    print(table(["case", "arrays and figures", f"unlike {RELEASE}'s", "the first of those"], rows))
    return not any(differing.values())


def compare_speed(workloads, rounds):
    sources = {"release": release_source(), "checkout": ROOT / "src"}
    envs = {"Gymnasium's": "", "compiled": "trustclip/"}
    jobs = [
        (workload, env)
        for workload in workloads
        for env in envs
        if env != "compiled" or (COMPILED, workload) not in SITS_OUT
    ]
    rates = defaultdict(list)
    for round_ in range(rounds):
        for workload, env in jobs:
            side = sys.executable, SIDES / "side_speed.py", [envs[env]]
            # The sides take turns to go first.
            for name in sorted(sources, reverse=round_ % 2 == 0):
                rate = run_side(side, workload, PYTHONPATH=str(sources[name]))["rate"]
                print(workload, env, name, f"{rate:,.0f}", file=sys.stderr)
                rates[workload, env, name].append(rate)

    rows = [
        [*job, *compared(rates[*job, "release"], rates[*job, "checkout"], ",.0f")] for job in jobs
    ]
    print(f"Median env steps a second, warm, on {machine()}, with `--rounds {rounds}`.\n")
    print(table(["workload", "env", *COMPARED], rows))


def compare_first_runs(rounds):
    sources = {"release": release_source(), "checkout": ROOT / "src"}
    envs, seconds = ("CartPole-v1", "trustclip/CartPole-v1"), defaultdict(list)
    for round_, env in itertools.product(range(rounds), envs):
        for name in sorted(sources, reverse=round_ % 2 == 0):
            with tempfile.TemporaryDirectory() as folder:
                variables = {"PYTHONPATH": str(sources[name]), "NUMBA_CACHE_DIR": f"{folder}/cache"}
                for state in "cold", "warm":
                    command = [sys.executable, "-m", "trustclip", "train", env, "--out"]
                    took = timed([*command, f"{folder}/{state}"], **variables)[1]
                    print(env, name, state, f"{took:.2f}", file=sys.stderr)
                    seconds[env, state, name].append(took)
    rows = [
        [*job, *compared(seconds[*job, "release"], seconds[*job, "checkout"], ".1f", power=-1)]
        for job in itertools.product(envs, ("cold", "warm"))
    ]
    print(f"Median seconds, on {machine()}, with `--rounds {rounds}`.\n")
    print(table(["env", "cache", *COMPARED], rows))


def compared(old, new, form, power=1):
    """The columns of `COMPARED`. A power of -1 turns times into speeds."""
    ratios = [(ours / theirs) ** power for ours, theirs in zip(new, old, strict=True)]
    medians = [format(statistics.median(each), form) for each in (old, new)]
    return [
        *medians,
        f"{statistics.median(ratios):.2f}x",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weights", nargs="*", choices=CASES, help="all cases, if none is named")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list("ACMR"))
    parser.add_argument("--first-run", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.first_run:
        compare_first_runs(options.rounds)
    elif options.weights is None:
        compare_speed(options.workloads, options.rounds)
    elif not compare_weights(options.weights or list(CASES)):
        sys.exit(f"The results differ from {RELEASE}'s.")


if __name__ == "__main__":
    main()
