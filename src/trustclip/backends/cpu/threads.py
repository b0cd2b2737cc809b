"""Runs GIL-free kernels side by side.

These are plain Python threads. Numba's own pools are either not safe to enter from two threads or
not safe across fork, and a library cannot know which its host does.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from numba.core import config


def _openmp_limit() -> int | None:
    """Clusters cap every library's threads with OMP_NUM_THREADS, which Numba does not read."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if "NUMBA_NUM_THREADS" in os.environ or not outermost.isdecimal():
        return None
    return int(outermost) or None


OPENMP_LIMIT = _openmp_limit()


def thread_count() -> int:
    """NUMBA_NUM_THREADS, or else the cores that this process may use, up to OMP_NUM_THREADS."""
    count = int(config.NUMBA_NUM_THREADS)
    return min(count, OPENMP_LIMIT) if OPENMP_LIMIT else count


def _work(jobs: SimpleQueue[Any]) -> None:
    while True:
        future, task = jobs.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        del future, task  # or they would keep the task's arrays alive


@cache
def _jobs() -> SimpleQueue[Any]:
    """The pool's queue. A ThreadPoolExecutor would refuse work once the main thread has ended."""
    jobs: SimpleQueue[Any] = SimpleQueue()
    for _ in range(max(1, thread_count() - 1)):
        threading.Thread(target=_work, args=(jobs,), name="trustclip", daemon=True).start()
    return jobs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_jobs.cache_clear)


def in_background(task: Callable[..., Any], *arguments: Any) -> Future[Any]:
    future: Future[Any] = Future()
    _jobs().put((future, partial(task, *arguments)))
    return future


def share_work(task: Callable[..., None], arguments: Sequence[Any], n_threads: int) -> None:
    """Run a kernel that takes its work by ticket, on this thread and up to `n_threads - 1` more."""
    helpers = [in_background(task, *arguments) for _ in range(n_threads - 1)]
    try:
        task(*arguments)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
