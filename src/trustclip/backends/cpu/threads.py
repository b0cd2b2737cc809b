"""Runs GIL-free kernels side by side.

These are plain Python threads. Numba's own pools are either not safe to enter from two threads or
not safe across fork, and a library cannot know which its host does.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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


def in_background(task: Callable[..., Any], *arguments: Any) -> Future[Any]:
    return _pool().submit(task, *arguments)


def share_work(task: Callable[..., None], arguments: Sequence[Any], n_threads: int) -> None:
    """Run a kernel that takes its work by ticket, on this thread and up to `n_threads - 1` more."""
    helpers = [in_background(task, *arguments) for _ in range(n_threads - 1)]
    task(*arguments)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
