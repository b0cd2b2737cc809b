"""Runs code and commands in new processes."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent


def environment(**changes):
    merged = {**os.environ, "PYTHONPATH": str(TESTS), **changes}
    return {name: value for name, value in merged.items() if value is not None}


def run(*command, cwd=None, **changes):
    return subprocess.run(
        [str(part) for part in command],
        env=environment(**changes),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )


def output_of(*command, **options):
    finished = run(*command, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def python(code, **options):
    return output_of(sys.executable, "-c", code, **options)
