"""Other processes compile for a first run. None outlives its work, and none is needed."""

import subprocess
import sys
import time

import pytest

import trustclip as tc
from trustclip.backends.compiling import pool as compile_pool
from trustclip.ppo.trainer import Trainer

# It has no main guard, and counts how often it is run.
SCRIPT = """
import os, sys
from concurrent.futures import wait
from trustclip.backends.compiling import pool as compile_pool
from trustclip.backends.cpu.loops.heartbeat import Heartbeat

print("started")
compile_pool._KERNELS_FOR_A_PROCESS = 1
with compile_pool.compiling_on_every_core():
    heart = Heartbeat()
    heart.turns_left, tick = 5, heart.tick
    pool = compile_pool._scope.pool
    processes = [process for process, _ in pool._workers] if pool else []
    {meanwhile}
    tick()
print(heart.turns_left, len(Heartbeat.tick._kernel.stats.cache_hits), len(processes))
assert all(process.returncode is not None for process in processes)
"""
UNTIL_DONE = "wait([job.elsewhere for job in compile_pool.postponed.values()], 200)"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")

    def run(meanwhile):
        (tmp_path / "script.py").write_text(SCRIPT.format(meanwhile=meanwhile))
        command = [sys.executable, "-W", "error", tmp_path / "script.py"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert not done.stderr
        return done.stdout.split()

    return run


def test_a_first_run_loads_what_another_process_compiled_and_the_next_starts_none(run):
    assert run(UNTIL_DONE) == ["started", "4", "1", "1"]
    assert run("pass") == ["started", "4", "1", "0"]


def test_the_kernel_of_a_process_that_dies_is_compiled_here(run):
    assert run("processes[0].kill()") == ["started", "4", "0", "1"]


def test_both_learn_and_a_run_would_compile_on_every_core(tmp_path, monkeypatch):
    iterate, found = Trainer.iterate, []

    def noting(*arguments):
        found.append(compile_pool._scope.is_open)
        return iterate(*arguments)

    monkeypatch.setattr(Trainer, "iterate", noting)
    tc.PPO("trustclip/CartPole-v1", tc.PPOConfig(n_steps=8)).learn(1)
    tc.train("trustclip/CartPole-v1", steps=1, out=tmp_path / "run")
    assert found == [True, True]
    assert not compile_pool._scope.is_open


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_killed_run_leaves_no_process(run):
    _, pid = run("print(processes[0].pid, flush=True); os.kill(os.getpid(), 9)")

    def is_alive():
        try:
            with open(f"/proc/{pid}/stat") as file:
                return file.read().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 200
    while is_alive():
        assert time.monotonic() < deadline
        time.sleep(0.1)
