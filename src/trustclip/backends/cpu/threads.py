"""Runs GIL-free kernels side by side.

These are plain Python threads. Numba's own pools are either not safe to enter from two threads or
not safe across fork, and a library cannot know which its host does.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from numba.core import config


def thread_count() -> int:
    """NUMBA_NUM_THREADS, which defaults to the cores that this process may use."""
    return int(config.NUMBA_NUM_THREADS)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, thread_count() - 1), thread_name_prefix="trustclip")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_together(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Every task's result. This thread runs the first, and any that no other has started."""
    futures = [_pool().submit(task) for task in tasks[1:]]
    results = [tasks[0]()]
    for future, task in zip(futures, tasks[1:], strict=True):
        results.append(task() if future.cancel() else future.result())
    return results
