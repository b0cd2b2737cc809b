"""What the benchmarks share: files of results, and Markdown tables for docs/performance.md."""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "performance.md"


class Results:
    """A file with a line of JSON for each result. Several processes may append to it at once."""

    def __init__(self, path):
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def find(self, **fields):
        """The results that have these values, oldest first."""
        results = map(json.loads, self.path.read_text().splitlines())
        return [result for result in results if fields.items() <= result.items()]

    def by_seed(self, **fields):
        """The newest such result of each seed, in the order of the seeds."""
        newest = {result["seed"]: result for result in self.find(**fields)}
        return [newest[seed] for seed in sorted(newest)]

    def add(self, **result):
        line = json.dumps(result)
        with self.path.open("a") as file:
            file.write(line + "\n")  # one write, so that lines cannot interleave
        print(line, file=sys.stderr)


def benchmark_environment(**changes):
    """This process's environment, less settings that would halve BLAS's rate or slow each start."""
    hobbles = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if name not in hobbles} | changes


def on_threads(count):
    """The environment variables that hold a process to this many threads."""
    libraries = "OMP", "MKL", "OPENBLAS", "NUMBA"
    return {f"{library}_NUM_THREADS": str(count) for library in libraries}


def run_on_one_thread(arguments, **variables):
    """Runs Python with these arguments, and gives the JSON on the last line that it prints."""
    environment = benchmark_environment(**on_threads(1), **variables)
    output = subprocess.check_output([sys.executable, *map(str, arguments)], env=environment)
    return json.loads(output.splitlines()[-1])


def machine():
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    vectors = "AVX-512" if "avx512f" in cpuinfo else "no AVX-512"
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()} "
        f"({vectors}), Python {platform.python_version()}"
    )


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


@contextlib.contextmanager
def taking_turns(arguments, figure, **variables):
    """Gives a function that lets a side's script train for a turn, and gives its `figure`."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=benchmark_environment(**variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as side:

        def turn():
            print(file=side.stdin, flush=True)
            return json.loads(side.stdout.readline())[figure]

        side.stdout.readline()  # it takes its first turn unasked
        yield turn


def publish(section, text, write):
    """Print `text`. With `write`, also put it between the page's two `section` markers."""
    print(text)
    if write:
        marker = f"<!-- {section} -->"
        before, _, after = PAGE.read_text().split(marker)
        PAGE.write_text(f"{before}{marker}\n{text}\n{marker}{after}")
