"""Kills workers, and what they started, a little after their parent dies.

A worker notices that by itself, unless it hangs in a call that holds the GIL. So this runs as a
process of its own: python watchdog.py SECONDS PARENT WORKER...
"""

import contextlib
import sys
import time

import psutil


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_end(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while is_alive(process):
            time.sleep(0.1)


def main(seconds: float, parent: int, pids: list[int]) -> None:
    workers = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            workers.append(psutil.Process(pid))  # it will not take a reused id for this process
    wait_for_end(parent)
    time.sleep(seconds)
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in worker, *worker.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), [*map(int, sys.argv[3:])])
