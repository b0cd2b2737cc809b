"""The driver that spreads envs over worker processes, which are never left behind."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import socket
import sys
import time
import warnings
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from trustclip.backends.tensors import Array
from trustclip.envs.checks import MASK_COMES_AND_GOES, InterfaceError
from trustclip.envs.drivers import Driver, DriverConfig, StepArrays
from trustclip.envs.episodes import EpisodeEnd, GameEnd, drained
from trustclip.envs.workers.process import (
    DONE,
    MESSAGE,
    SECONDS_TO_FINISH,
    STEP,
    Job,
    Reply,
    SharedArray,
    serve,
)

_SECONDS_TO_CLOSE = 30.0


class WorkerDiedError(ChildProcessError):
    """A worker ended without being told to. The message is all that is known."""


class WorkerTracebackError(Exception):
    """The cause of an exception that is raised again in the parent."""


class _Worker:
    """The parent's end of one worker."""

    def __init__(self, job: Job, env_name: str) -> None:
        self.envs, self._env_name, self.busy = job.envs, env_name, False
        self._channel, their_channel = socket.socketpair()
        self._pipe, their_pipe = multiprocessing.Pipe()
        # Not a daemon, since those may not start processes, and simulators do.
        self.process = multiprocessing.Process(
            target=serve, args=(job, their_channel, their_pipe, os.getpid()), daemon=False
        )
        with their_channel, their_pipe:
            self.process.start()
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
        self.process.join(SECONDS_TO_FINISH)
        first, last = self.envs[0], self.envs[-1]
        envs = f"env {first}" if first == last else f"envs {first} to {last}"
        when = "as it started" if method == "open" else f"in {method}"
        code = self.process.exitcode
        return f"{self._env_name}: the process of {envs} died with exit code {code} {when}"

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # closing is not enough: forks hold copies
        self._channel.close()
        self._pipe.close()


def _stop(workers: Sequence[_Worker]) -> None:
    """Idle workers get time to close their envs. One that is still in a step may never return."""
    started = time.monotonic()
    try:
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            patience = SECONDS_TO_FINISH if worker.busy else _SECONDS_TO_CLOSE
            worker.process.join(max(0.0, started + patience - time.monotonic()))
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()


class WorkerDriver(Driver):
    """Its arrays are shared memory, and each worker's own driver writes its rows of them."""

    def __init__(
        self, make_env: Any, env_name: str, n_envs: int, n_workers: int, config: DriverConfig
    ) -> None:
        if multiprocessing.get_start_method(allow_none=True) == "loky":
            # This is one of joblib's processes, whose way of starting others cannot share memory.
            multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
        encoder, codec, seating = config.encoder, config.codec, config.seating
        n_seats = len(seating.agents) if seating else 1
        n_rows = n_envs * n_seats
        results = [_shared_copy(each) for each in StepArrays.blank(n_rows, encoder, codec, seating)]
        arrays = StepArrays(*(each.view() for each in results))
        super().__init__(n_rows, encoder, codec, arrays, seating)
        actions = _shared_copy(np.zeros((n_rows, codec.action_size), np.float32))
        self._actions = actions.view()
        self._workers: list[_Worker] = []
        self._warned: dict[Any, Any] = {}
        # At exit multiprocessing waits for its children. With a priority, this runs before that.
        stop = multiprocessing.util.Finalize(self, _stop, (self._workers,), exitpriority=0)
        self.on_close.callback(stop)
        try:
            make_env = CloudpickleWrapper(make_env)
            edges = [n_envs * index // n_workers for index in range(n_workers + 1)]
            for span, cores in zip(pairwise(edges), _shares_of_cores(n_workers), strict=True):
                rows = slice(span[0] * n_seats, span[1] * n_seats)
                job = Job(range(*span), rows, cores, make_env, config, actions, results)
                self._workers.append(_Worker(job, env_name))
            self._call("open")
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """Every worker's answer. If several fail, the lowest env's error is raised."""
        for worker in self._workers:
            worker.ask(method, *arguments)
        return self._answers(method)

    def _answers(self, method: str) -> list[Any]:
        return [worker.answer(method, self._warned) for worker in self._workers]

    def reset(self, seed: int | None) -> None:
        masked = self._call("reset", seed)
        for worker, has_masks in zip(self._workers, masked, strict=True):
            if has_masks != masked[0]:
                raise InterfaceError(MASK_COMES_AND_GOES).of(worker.envs[0], "reset")
        self._expect_masks(masked[0])

    def step(self, actions: Array) -> None:
        self._actions[...] = actions
        self._call("step")

    def drain_episodes(self) -> list[EpisodeEnd]:
        return drained([*chain(*self._call("drain_episodes"))])

    def drain_games(self) -> list[GameEnd]:
        return drained([*chain(*self._call("drain_games"))]) if self.seating else []

    def save_state(self) -> Any:
        states = self._call("save_state")
        return None if None in states else [*chain(*states)]

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, list) and len(state) == self._workers[-1].envs.stop):
            return False
        for worker in self._workers:
            worker.ask("load_state", state[worker.envs.start : worker.envs.stop])
        return all(self._answers("load_state"))


def _shares_of_cores(n_workers: int) -> list[list[int]]:
    """Left to itself, Linux often wakes two workers on one core while another core sleeps."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    return [
        cores[index::n_workers] if n_workers <= len(cores) else [] for index in range(n_workers)
    ]


def _shared_copy(array: Array) -> SharedArray:
    shared = SharedArray(multiprocessing.RawArray("b", array.nbytes), array.dtype, array.shape)
    shared.view()[...] = array
    return shared
