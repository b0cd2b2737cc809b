"""Compiles on several cores.

Numba compiles one function at a time in a process. So within `compiling_on_every_core`, a kernel
that is not on disk is postponed until something is to run, and other processes meanwhile compile
some of those kernels into the disk cache. That is all that they do. If one fails, its kernel is
compiled here, like those that none of them took.
"""

import contextlib
import gc
import importlib
import math
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from queue import Empty, PriorityQueue
from typing import Any, NamedTuple

from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from trustclip.backends.compiling.cache import KEPT, would_be_stored
from trustclip.backends.cpu.threads import thread_count

# A process takes as long to start as this many kernels take to compile.
_KERNELS_FOR_A_PROCESS = 6
_MOST_PROCESSES = 5  # with more, all would wait for the largest kernel
_IDLE_SECONDS, _PATIENCE_SECONDS = 10, 60
# Unlike a process of `multiprocessing`, it never imports the user's script.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _Postponed(NamedTuple):
    """A kernel that is yet to be loaded or compiled."""

    finish: Callable[[], None]  # loads the kernel, or compiles it
    size: float
    elsewhere: Future[None]


postponed: dict[Any, _Postponed] = {}
"""No compiled code may run until `finish_postponed` has emptied this."""


class _Pool:
    """The processes that compile, and their queue of kernels."""

    def __init__(self) -> None:
        self._jobs: PriorityQueue[tuple[Any, ...]] = PriorityQueue()
        self._workers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._n_jobs = 0

    def submit(self, kernel: Any, kinds: Any, size: float) -> Future[None]:
        future, function = Future[None](), kernel.py_func
        request = pickle.dumps((function.__module__, function.__qualname__, kinds))
        self._jobs.put((-size, self._n_jobs, future, request))
        self._n_jobs += 1
        most = min(thread_count() - 1, _MOST_PROCESSES)
        if len(self._workers) < min(most, self._n_jobs // _KERNELS_FOR_A_PROCESS):
            with contextlib.suppress(OSError):
                self._start_process()
        return future

    def _start_process(self) -> None:
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"NUMBA_CACHE_DIR": config.CACHE_DIR, "OMP_NUM_THREADS": "1"},
        )
        thread = threading.Thread(target=self._feed, args=(process,), name="trustclip", daemon=True)
        self._workers.append((process, thread))
        thread.start()

    def _feed(self, process: Any) -> None:
        with contextlib.suppress(OSError, Empty), process:
            is_ready = process.stdout.read(1)
            while is_ready and (job := self._jobs.get(timeout=_IDLE_SECONDS)):
                *_, future, request = job
                if future.set_running_or_notify_cancel():
                    try:
                        process.stdin.write(request)
                        is_ready = process.stdout.read(1)
                    finally:
                        future.set_result(None)

    def close(self) -> None:
        for process, _ in self._workers:
            process.kill()
            self._jobs.put(())
        for _, thread in self._workers:
            thread.join()


class _Scope(threading.local):
    """Whether this thread is inside `compiling_on_every_core`, and its pool."""

    is_open = False
    pool: _Pool | None = None


_scope = _Scope()


@contextlib.contextmanager
def compiling_on_every_core() -> Iterator[None]:
    """No process outlives this block. With everything on disk, none starts."""
    if _scope.is_open:
        yield
        return
    try:
        _scope.is_open = True
        yield
        finish_postponed()
    finally:
        pool, _scope.is_open, _scope.pool = _scope.pool, False, None
        if pool:
            pool.close()


def postpone(kernel: Any, kinds: Any, finish: Callable[[], None]) -> bool:
    """Postpone `kernel` if another process could compile it. Gives whether it was postponed."""
    if (kernel, kinds) in postponed:
        return True
    function = kernel.py_func
    is_ours = function.__module__.startswith("trustclip.")
    if not (_scope.is_open and is_ours and _can_start_python() and would_be_stored(kernel, kinds)):
        return False
    pool = _scope.pool = _scope.pool or _Pool()
    # A method is as large as it looks. Any other kernel may bring in many helpers.
    size = len(function.__code__.co_code) if "." in function.__qualname__ else math.inf
    with global_compiler_lock:
        postponed[kernel, kinds] = _Postponed(finish, size, pool.submit(kernel, kinds, size))
    return True


def _can_start_python() -> bool:
    """In a frozen or embedding program, `sys.executable` is that program."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return thread_count() > 1 and is_python and not hasattr(sys, "frozen")


def finish_postponed() -> None:
    if not postponed:
        return
    with global_compiler_lock:
        # Large kernels go first, so that the cores end together. Of equals, the pool takes the
        # first and this process the last, which keeps a layer's two passes with their helpers.
        for key in sorted(postponed, key=lambda key: postponed[key].size)[::-1]:
            if postponed[key].elsewhere.cancel():
                _finish(key)
        for key in sorted(postponed, key=lambda key: not postponed[key].elsewhere.done()):
            wait([postponed[key].elsewhere], _PATIENCE_SECONDS)
            _finish(key)


def _finish(key: Any) -> None:
    """After Ctrl-C the job stays, for the next caller. An error would only come again."""
    try:
        postponed[key].finish()
    except Exception:
        del postponed[key]
        raise
    del postponed[key]


def _forget_processes() -> None:
    """Drop the parent's pool after a fork."""
    _scope.is_open = False
    _scope.pool = None
    postponed.update({key: job._replace(elsewhere=Future()) for key, job in postponed.items()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_processes)


def serve() -> None:
    """A process of the pool. It writes a byte whenever it is ready, and ends with its input."""
    replies = os.dup(1)
    os.dup2(2, 1)  # whatever else is printed
    gc.disable()  # it has seconds to live
    cpu_target.target_context.refresh()
    cpu_target.typing_context.refresh()
    while os.write(replies, b"."):
        module, name, kinds = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(Exception):  # the caller will meet it too, and can show it
            importlib.import_module(module)
            KEPT[module, name].compile(kinds)
