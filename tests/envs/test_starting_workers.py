"""Ctrl-C reaches workers that are still starting, and the run is saved all the same."""

import os
import signal
import sys
import time

import psutil
import pytest
from processes import run, started

import trustclip as tc

WINDOWS = sys.platform == "win32"
SCRIPT = """
import multiprocessing, signal

if __name__ == "__main__":
    from trustclip.cli.main import main

    multiprocessing.set_start_method("{method}")
    main()
elif multiprocessing.current_process().name != "MainProcess":  # a worker, not their server
    {meanwhile}
"""
FLAGS = ["--no-preset", "--n-envs", "1", "--n-steps", "8", "--n-workers", "1", "--steps", "1e6"]


def command(folder, method, meanwhile="pass"):
    (folder / "script.py").write_text(SCRIPT.format(method=method, meanwhile=meanwhile))
    return [sys.executable, folder / "script.py", "train", "CartPole-v1", *FLAGS, "--out", folder]


@pytest.mark.skipif(WINDOWS, reason="it cannot block a signal")
def test_a_signal_as_soon_as_a_spawned_worker_exists(tmp_path):
    with started(*command(tmp_path, "spawn")) as process:
        parent = psutil.Process(process.pid)
        while not any("spawn_main" in str(child.cmdline()) for child in parent.children()):
            assert process.poll() is None
            time.sleep(0.002)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in output) == (130, False)
    assert output.splitlines()[-1].startswith("saved; to carry on")
    assert tc.PPO.load(tmp_path).steps == 8


@pytest.mark.parametrize("name", ["SIGINT", "SIGBREAK"] if WINDOWS else ["SIGINT"])
def test_a_signal_while_a_worker_imports_does_not_end_it(tmp_path, name):
    method = "spawn" if WINDOWS else "forkserver"  # no mask protects these
    strike = f"signal.raise_signal(signal.{name})"
    finished = run(*command(tmp_path, method, strike), "--steps", 8, "--eval-episodes", 0)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert tc.PPO.load(tmp_path).steps == 8
