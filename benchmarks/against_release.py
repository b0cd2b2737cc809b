"""Compares this checkout with the last release, which it takes from git's history.

python benchmarks/against_release.py --weights [CASE ...]
python benchmarks/against_release.py [--workloads A B C M R] [--seconds 10]
python benchmarks/against_release.py --first-run [--rounds 3]

The first checks that fixed seeds give the same results, bit for bit. The second compares speed,
and the third times `trustclip train` on Z, with no compiled kernels on disk and then with them.
Both sides run on this Python and its packages. The release's source and its compiled kernels are
kept under benchmarks/.peers.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors.numpy
from reporting import ROOT, machine, table, taking_turns
from sides.protocol import WORKLOADS
from sides.side_weights import CASES
from training import COMPILED, SIDES, SITS_OUT, timed

RELEASE = "9fd54c0"
COMPARED = RELEASE, "this checkout", "median speed-up", "its quartiles"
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


def turns_of(source, workload, prefix):
    """Each turn gives this source's rate."""
    arguments = [SIDES / "side_speed.py", workload, prefix]
    return taking_turns(arguments, "rate", PYTHONPATH=str(source))


def compare_speed(workloads, seconds):
    rows, envs = [], {"Gymnasium's": "", "compiled": "trustclip/"}
    for workload, env in itertools.product(workloads, envs):
        if env == "compiled" and (COMPILED, workload) in SITS_OUT:
            continue
        with (
            turns_of(release_source(), workload, envs[env]) as release,
            turns_of(ROOT / "src", workload, envs[env]) as checkout,
        ):
            rates, deadline = [], time.perf_counter() + seconds
            while len(rates) < 2 or time.perf_counter() < deadline:
                rates.append((release(), checkout()))
        rows.append([workload, env, *compared(*zip(*rates, strict=True), ",.0f")])
        print(*rows[-1], file=sys.stderr)
    method = f"Median env steps a second, warm, on {machine()}, with `--seconds {seconds:g}`."
    return f"{method}\n\n" + table(["workload", "env", *COMPARED], rows)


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
    method = f"Median seconds, on {machine()}, with `--rounds {rounds}`."
    return f"{method}\n\n" + table(["env", "cache", *COMPARED], rows)


def compared(old, new, form, power=1):
    """The columns of `COMPARED`. A power of -1 turns times into speeds."""
    ratios = [(ours / theirs) ** power for ours, theirs in zip(new, old, strict=True)]
    low, median, high = np.percentile(ratios, [25, 50, 75])
    medians = [format(np.median(each), form) for each in (old, new)]
    return [*medians, f"{median:.2f}x", f"{low:.2f} to {high:.2f}"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weights", nargs="*", choices=CASES, help="all cases, if none is named")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list("ABCMR"))
    parser.add_argument("--first-run", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="of first runs")
    parser.add_argument("--seconds", type=float, default=10, help="for each workload and env")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.first_run:
        print(compare_first_runs(options.rounds))
    elif options.weights is None:
        print(compare_speed(options.workloads, options.seconds))
    elif not compare_weights(options.weights or list(CASES)):
        sys.exit(f"The results differ from {RELEASE}'s.")


if __name__ == "__main__":
    main()
