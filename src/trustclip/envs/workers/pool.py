"""Starts worker processes, talks to them, and never leaves them behind."""

import contextlib
import gc
import multiprocessing
import multiprocessing.util
import os
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper

from trustclip.envs.adapters.base import Description
from trustclip.envs.sources.registrations import Registrations
from trustclip.envs.workers import watchdog
from trustclip.envs.workers.process import (
    DONE,
    MESSAGE,
    STEP,
    Job,
    Parcel,
    Reply,
    Share,
    serve,
)
from trustclip.envs.workers.signals import WorkerName, blocked_for_new_workers
from trustclip.errors import UsageError

_SECONDS_TO_FINISH = 2.0
"""How long a worker that must stop may go on with what it is doing."""
_SECONDS_TO_CLOSE = 30.0
_EXIT_UNGUARDED = 87
_UNGUARDED = (
    "a worker starts by importing your script, which must not train again when it does: put "
    'its training under `if __name__ == "__main__":`'
)


class WorkerDiedError(ChildProcessError):
    """A worker ended without being told to. The message is all that is known."""


class WorkerTracebackError(Exception):
    """The cause of an exception that is raised again in the parent."""


class _Worker:
    """The parent's end of one worker."""

    def __init__(self, job: Job, env_name: str) -> None:
        self.envs = job.share.envs if job.share else range(1)
        self._env_name = env_name
        self._parcel = Parcel(job)
        self.busy = False
        self._channel, their_channel = socket.socketpair()
        self._pipe, their_pipe = multiprocessing.Pipe()
        # A fork that held these ends would keep the worker from seeing that its parent has died.
        multiprocessing.util.register_after_fork(self, _Worker._close_ends)
        # Not a daemon, since those may not start processes, and simulators do.
        self.process = multiprocessing.Process(
            target=serve,
            name=WorkerName(f"trustclip-{self.envs.start}"),
            args=(self._parcel, their_channel, their_pipe),
            daemon=False,
        )
        with their_channel, their_pipe:
            # A fork must not collect our garbage. MuJoCo's would wait for threads that it lacks.
            gc.freeze()
            try:
                with blocked_for_new_workers():
                    self.process.start()
            except (EOFError, ConnectionError) as error:  # the fork server has exited
                raise UsageError(_UNGUARDED) from error
            except KeyboardInterrupt:  # the pool will not know of this worker, and so not stop it
                self.hang_up()
                raise
            finally:
                gc.unfreeze()
        self._channel.settimeout(0.5)

    def ask(self, method: str, *arguments: Any) -> None:
        if self.busy:
            raise WorkerDiedError("the workers were interrupted, and can only be closed")
        self.busy = True
        try:
            self._channel.send(STEP if method == "step" else MESSAGE)
            if method != "step":
                self._pipe.send((method, arguments))
        except ConnectionError:
            pass  # `answer` says that it died

    def answer(self, method: str, warned: dict[Any, Any]) -> Any:
        try:
            if (signal := self._wait_for_signal()) == DONE:
                self.busy = False
                return None
            reply: Reply | None = self._pipe.recv() if signal else None
        except (EOFError, ConnectionError):
            reply = None
        if reply is None:
            self.process.join(_SECONDS_TO_FINISH)
            if self.process.exitcode == _EXIT_UNGUARDED:
                raise UsageError(_UNGUARDED)
            raise WorkerDiedError(self._describe_death(method))
        self.busy = False
        for warning in reply.warnings:
            warnings.warn_explicit(*warning, registry=warned)
        if reply.error is not None:
            raise reply.error from WorkerTracebackError(f"in a worker process\n{reply.traceback}")
        return reply.value

    def _wait_for_signal(self) -> bytes:
        while True:
            try:
                return self._channel.recv(1)
            except TimeoutError:
                # A process that the env started may keep a dead worker's socket open.
                if not self.process.is_alive():
                    return b""

    def _describe_death(self, method: str) -> str:
        first, last = self.envs[0], self.envs[-1]
        envs = f"env {first}" if first == last else f"envs {first} to {last}"
        when = "as it started" if method in ("open", "describe") else f"in {method}"
        code = self.process.exitcode
        return f"{self._env_name}: the process of {envs} died with exit code {code} {when}"

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # a fork by the user may hold a copy
        self._close_ends()

    def _close_ends(self) -> None:
        self._channel.close()
        self._pipe.close()


def _stop(workers: Sequence[_Worker], watchdogs: Sequence[subprocess.Popen[bytes]]) -> None:
    """Idle workers get time to close their envs. One that is still in a step may never return."""
    started = time.monotonic()
    try:
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            patience = _SECONDS_TO_FINISH if worker.busy else _SECONDS_TO_CLOSE
            worker.process.join(max(0.0, started + patience - time.monotonic()))
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
        for each in watchdogs:
            each.kill()
            each.wait()


class Pool:
    """Worker processes that are called together, and that end with this object."""

    def __init__(self, make_env: Any, env_name: str, shares: Sequence[Share | None]) -> None:
        """Starts a worker for each share. One with no share can only describe the env."""
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            # This is a worker, and importing the user's script has led here. The parent says so.
            os._exit(_EXIT_UNGUARDED)  # a fork server would turn SystemExit into code 1
        if multiprocessing.get_start_method(allow_none=True) == "loky":
            # This is one of joblib's processes, whose way of starting others cannot share memory.
            multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
        self.workers: list[_Worker] = []
        self._warned: dict[Any, Any] = {}
        watchdogs: list[subprocess.Popen[bytes]] = []
        # At exit multiprocessing waits for its children. With a priority, this runs before that.
        self.close = multiprocessing.util.Finalize(
            self, _stop, (self.workers, watchdogs), exitpriority=0
        )
        registrations, make_env = Registrations(), CloudpickleWrapper(make_env)
        try:
            for share, cores in zip(shares, _shares_of_cores(len(shares)), strict=True):
                self.workers.append(_Worker(Job(registrations, make_env, cores, share), env_name))
            pids = [each.process.pid for each in self.workers if each.process.pid]
            watchdogs.append(watchdog.start(_SECONDS_TO_FINISH, os.getpid(), pids))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> list[Any]:
        for worker in self.workers:
            worker.ask(method, *arguments)
        return self.answers(method)

    def answers(self, method: str) -> list[Any]:
        """Every worker's answer. If several fail, the lowest env's error is raised."""
        return [worker.answer(method, self._warned) for worker in self.workers]

    def all_answers(self, method: str) -> list[Any]:
        """The same, but an error waits for the other workers, which can then be used again."""
        answers, errors = [], []
        for worker in self.workers:
            try:
                answers.append(worker.answer(method, self._warned))
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return answers


def describe_in_worker(make_env: Any, agent_index: bool, critic_state: bool) -> Description:
    """Some simulators start only once in a process, and a fork would inherit one started here."""
    with contextlib.closing(Pool(make_env, "the env", [None])) as pool:
        description: Description = pool.call("describe", agent_index, critic_state)[0].fn
    return description


def _shares_of_cores(n_workers: int) -> list[list[int]]:
    """Left to itself, Linux often wakes two workers on one core while another core sleeps."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    return [
        cores[index::n_workers] if n_workers <= len(cores) else [] for index in range(n_workers)
    ]
