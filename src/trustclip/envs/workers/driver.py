"""The driver that spreads envs over worker processes, which are never left behind."""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.checks import MASK_COMES_AND_GOES, InterfaceError
from trustclip.envs.drivers import Driver, StepArrays
from trustclip.envs.episodes import EpisodeEnd, GameEnd, in_order
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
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
        self._bell, their_bell = socket.socketpair()
        self._pipe, their_pipe = multiprocessing.Pipe()
        # Not a daemon, since those may not start processes, and simulators do.
        self.process = multiprocessing.Process(
            target=serve, args=(job, their_bell, their_pipe, os.getpid()), daemon=False
        )
        with their_bell, their_pipe:
            self.process.start()
        self._bell.settimeout(0.5)

    def ask(self, method: str, *arguments: Any) -> None:
        self.busy = True
        try:
            self._bell.send(STEP if method == "step" else MESSAGE)
            if method != "step":
                self._pipe.send((method, arguments))
        except ConnectionError:
            pass  # `answer` says that it died

    def answer(self, method: str, warned: dict[Any, Any]) -> Any:
        try:
            if (signal := self._wait_for_bell()) == DONE:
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

    def _wait_for_bell(self) -> bytes:
        while True:
            try:
                return self._bell.recv(1)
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
            self._bell.shutdown(socket.SHUT_RDWR)  # closing is not enough: forks hold copies
        self._bell.close()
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
        self,
        make_env: Callable[[], Any],
        make_driver: Callable[..., Driver],
        env_name: str,
        n_envs: int,
        n_workers: int,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        seating: Seating | None,
    ) -> None:
        if multiprocessing.get_start_method(allow_none=True) == "loky":
            # This is one of joblib's processes, whose way of starting others cannot share memory.
            multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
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
                job = Job(range(*span), rows, cores, make_env, make_driver, actions, results)
                self._workers.append(_Worker(job, env_name))
            self._call("open")
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, arguments: Iterable[Sequence[Any]] | None = None) -> list[Any]:
        """Every worker's answer. The first to fail has the env that would in one process."""
        for worker, own in zip(self._workers, arguments or [()] * len(self._workers), strict=True):
            if worker.busy:
                raise WorkerDiedError("the workers were interrupted, and can only be closed")
            worker.ask(method, *own)
        return [worker.answer(method, self._warned) for worker in self._workers]

    def reset(self, seed: int | None) -> None:
        masked = self._call("reset", [(seed,)] * len(self._workers))
        for worker, has_masks in zip(self._workers, masked, strict=True):
            if has_masks != masked[0]:
                raise InterfaceError(MASK_COMES_AND_GOES).of(worker.envs[0], "reset")
        self._expect_masks(masked[0])

    def step(self, actions: Array) -> None:
        self._actions[...] = actions
        for worker in self._workers:
            worker.ask("step")
        for worker in self._workers:
            worker.answer("step", self._warned)

    def drain_episodes(self) -> list[EpisodeEnd]:
        return in_order(chain.from_iterable(self._call("drain_episodes")))

    def drain_games(self) -> list[GameEnd]:
        return in_order(chain.from_iterable(self._call("drain_games"))) if self.seating else []

    def save_state(self) -> Any:
        states = self._call("save_state")
        return None if None in states else list(chain.from_iterable(states))

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, list) and len(state) == self._workers[-1].envs.stop):
            return False
        shares = [(state[each.envs.start : each.envs.stop],) for each in self._workers]
        return all(self._call("load_state", shares))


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
