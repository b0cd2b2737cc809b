"""Runs code and commands in new processes."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from trustclip.checkpoints.files import read_checkpoint
from trustclip.runs.records.logs import read_metrics

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def environment(**changes):
    folders = filter(None, [str(TESTS / "helpers"), os.environ.get("PYTHONPATH")])
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **changes}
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


TRUSTCLIP = [sys.executable, "-m", "trustclip"]


@contextlib.contextmanager
def started(*command, **changes):
    """A process in a group of its own. It and what it started are killed on the way out."""
    process = subprocess.Popen(
        [str(part) for part in command],
        env=environment(**changes),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.communicate()


def wait_for_rows(folder, n_rows, process):
    path, deadline = folder / "metrics.csv", time.monotonic() + 120
    while not (path.exists() and path.read_text().count("\n") > n_rows):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_same_run(folder, expected):
    """Both ended with the same weights and logged the same figures, times apart."""
    times = dict.fromkeys(["seconds", "steps_per_second", "env_seconds", "update_seconds"], 0)
    found, wanted = (
        read_metrics(each) | times | read_checkpoint(each)["policy"] for each in (folder, expected)
    )
    np.testing.assert_equal(found, wanted)


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting]
