"""Runs tasks in joblib's processes, so that a task that kills its process loses no other."""

import os
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, TypeVar

import joblib

from trustclip.backends.cpu.threads import OPENMP_LIMIT
from trustclip.envs.sources.registrations import Registrations
from trustclip.envs.workers import watchdog
from trustclip.errors import require_extra

Key = TypeVar("Key")
Result = TypeVar("Result")


def as_finished(
    task: Callable[[Key], Result], keys: Sequence[Key], jobs: int, backend: str = "loky"
) -> Iterator[tuple[Key, Result | ChildProcessError]]:
    """Each key with `task(key)`. A task may be cut short and run again."""
    pending = list(keys)
    while pending:
        try:
            for key, result in _in_parallel(task, [*pending], jobs, backend):
                pending.remove(key)
                yield key, result
        except BrokenExecutor:
            # A worker that dies takes its pool with it. Alone, a suspect can only lose itself.
            for key in pending[: joblib.effective_n_jobs(jobs)]:
                pending.remove(key)
                try:
                    yield from _in_parallel(task, [key], 2, backend)
                except BrokenExecutor:
                    yield key, ChildProcessError("its process died")


def _with_key(_: Registrations, task: Callable[[Key], Result], key: Key) -> tuple[Key, Result]:
    """By the time this runs, unpickling has registered the parent's env ids."""
    return key, task(key)


def _in_parallel(task: Callable[[Key], Any], keys: list[Key], jobs: int, backend: str) -> Any:
    registrations = Registrations()
    calls = [joblib.delayed(_with_key)(registrations, task, key) for key in keys]
    if backend != "ray":
        watch = {"initializer": _end_with, "initargs": (os.getpid(),)}
        # Unless it is told the limit, joblib gives its processes a NUMBA_NUM_THREADS of its own.
        with joblib.parallel_config(backend, inner_max_num_threads=OPENMP_LIMIT):
            pool = joblib.Parallel(jobs, batch_size=1, return_as="generator_unordered", **watch)
        return _quiet_if_abandoned(pool(calls))
    require_extra("ray", "The Ray back end", "ray")
    from ray.util.joblib import register_ray

    register_ray()
    with joblib.parallel_config(backend="ray"):
        return joblib.Parallel(jobs, batch_size=1)(calls)


def _end_with(parent: int) -> None:
    """After `kill -9`, a worker would train on unseen, and hold the lock that `resume` needs."""
    watchdog.start(0, parent, [os.getpid()])


def _quiet_if_abandoned(results: Generator[Any, None, None]) -> Iterator[Any]:
    """After Ctrl-C, joblib would advise the user on the tasks that it had to cancel."""
    try:
        for result in results:  # noqa: UP028 - `yield from` would close them first
            yield result
    finally:
        with warnings.catch_warnings(action="ignore"):
            results.close()
