"""Kills workers, and what they started, a little after their parent dies.

A thread could not do it for a worker that hangs in a call that holds the GIL. So this runs as a
process of its own: python watchdog.py SECONDS PARENT WORKER...
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil


def start(seconds: float, parent: int, workers: Sequence[int]) -> subprocess.Popen[bytes]:
    """Start a watchdog, which kills the workers `seconds` after the parent has ended."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, *map(str, [seconds, parent, *workers])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # Out of reach of the signals that a terminal sends, or a console on Windows.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _watch(seconds: float, parent_id: int, worker_ids: Sequence[int]) -> None:
    workers = []
    for pid in worker_ids:
        with contextlib.suppress(psutil.NoSuchProcess):
            workers.append(psutil.Process(pid))  # it will not take a reused id for this process
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while _is_alive(parent) and any(map(_is_alive, workers)):
            time.sleep(0.1)
    time.sleep(seconds)
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in worker, *worker.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.pid != os.getpid():  # a worker may have started its own watchdog
                        process.kill()


if __name__ == "__main__":
    _watch(float(sys.argv[1]), int(sys.argv[2]), [*map(int, sys.argv[3:])])
