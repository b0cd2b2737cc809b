"""Runs trustclip as if the machine had another number of cores."""

import contextlib
import time
from functools import cache, partial
from unittest import mock

from trustclip.backends.cpu import threads
from trustclip.backends.cpu.loops import team

_pool_of = cache(lambda n_threads, new_pool=threads._jobs.__wrapped__: new_pool())


@contextlib.contextmanager
def thread_count(n_threads):
    """Even the smallest job gets all the threads."""
    with (
        mock.patch.object(threads.config, "NUMBA_NUM_THREADS", n_threads),
        mock.patch.object(threads, "OPENMP_LIMIT", None),
        mock.patch.object(threads, "_jobs", partial(_pool_of, n_threads)),
        mock.patch.object(team, "_COST_OF_A_THREAD", 1),
    ):
        yield


def comes_true(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            return False
    return True
