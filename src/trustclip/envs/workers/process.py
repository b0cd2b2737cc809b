"""What runs in a worker process: one process's driver, over its rows of the shared arrays.

Parent and worker take turns, by sending one byte on a socket. STEP and DONE are all that a step
needs. Anything else is rare, and is a MESSAGE whose pickled content follows on a pipe.
"""

import contextlib
import functools
import multiprocessing.connection
import multiprocessing.heap
import os
import pickle
import socket
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.base import Adapter
from trustclip.envs.checks import refuse_repeats
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.generators import seed_global_generators
from trustclip.envs.sources.registrations import Registrations
from trustclip.envs.stepping.arrays import StepArrays
from trustclip.envs.workers.signals import leave_signals_to_parent

STEP, DONE, MESSAGE = b"s", b"d", b"m"
# Waking a sleeping core costs as much as a few steps of a cheap env, so after a step a worker stays
# awake for about as long as the policy takes to act. During an update it sleeps.
_SECONDS_AWAKE = 500e-6
_yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class SharedArray(NamedTuple):
    """An array that can be handed to a process as it starts. It has no name, so cannot leak."""

    memory: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def view(self) -> Array:
        return np.ndarray(self.shape, self.dtype, self.memory)


class Share(NamedTuple):
    """One worker's share of the envs."""

    envs: range
    rows: slice
    """Their rows in the arrays."""
    config: DriverConfig
    actions: SharedArray
    results: StepArrays
    """Each of them as a `SharedArray`."""


class Job(NamedTuple):
    """All that a worker is given as it starts."""

    registrations: Registrations
    make_env: Callable[[], Adapter]
    cores: Sequence[int]
    """The cores that it is pinned to, if any."""
    share: Share | None


class Parcel:
    """Takes a job to its worker. Unless that is a fork, the large parts go in shared memory.

    `Process.start` writes its arguments to a pipe. If they do not fit and the new process dies
    before it reads them, as it does in an unguarded script, that write never returns.
    """

    def __init__(self, job: Job) -> None:
        self.job = job

    def __getstate__(self) -> tuple[Any, ...]:
        registrations, make_env, cores, share = self.job
        content = pickle.dumps((registrations, make_env, share and share.config))
        # It must outlast the start. A `RawArray` cannot be pickled if it is made this late.
        self._memory = multiprocessing.heap.BufferWrapper(len(content))
        self._memory.create_memoryview()[:] = content
        return self._memory, cores, share and share._replace(config=None)  # type: ignore[arg-type]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        memory, cores, share = state
        registrations, make_env, config = pickle.loads(memory.create_memoryview())
        self.job = Job(registrations, make_env, cores, share and share._replace(config=config))


class Reply(NamedTuple):
    """A worker's answer to one call: its value or its error, and the warnings that it gave."""

    value: Any
    warnings: list[tuple[str, type[Warning], str, int]]
    error: BaseException | None = None
    traceback: str = ""


def serve(parcel: Parcel, channel: socket.socket, pipe: Any) -> None:
    """Answer the parent until it hangs up or dies."""
    leave_signals_to_parent()
    job = parcel.job
    if job.cores:
        os.sched_setaffinity(0, job.cores)
    warned: list[tuple[str, type[Warning], str, int]] = []
    warnings.showwarning = lambda text, kind, file, line, *_: warned.append(
        (str(text), kind, file, line)
    )
    with contextlib.ExitStack() as closing, contextlib.suppress(EOFError, ConnectionError):
        server = _Server(job, closing)
        for command in _commands(channel):
            method, arguments = ("step", ()) if command == STEP else pipe.recv()
            try:
                reply = Reply(server.call(method, arguments), warned)
            except Exception as error:
                reply = Reply(None, warned, error, traceback.format_exc())
            if command == STEP and not (warned or reply.error):
                channel.send(DONE)
            else:
                content = _pickled(reply)
                channel.send(MESSAGE)
                pipe.send_bytes(content)
                warned.clear()


class _Server:
    """Makes the worker's envs, and passes the parent's calls on to their driver."""

    def __init__(self, job: Job, closing: contextlib.ExitStack) -> None:
        self._job = job
        self._closing = closing

    def call(self, method: str, arguments: Sequence[Any]) -> Any:
        if method == "step":
            return self._driver.step(self._actions)
        return (getattr(self, method, None) or getattr(self._driver, method))(*arguments)

    def _make(self) -> Adapter:
        adapter = self._job.make_env()
        self._closing.callback(adapter.close)
        return adapter

    def describe(self, agent_index: bool, critic_state: bool) -> Any:
        found = self._make().describe(agent_index, critic_state)
        # Its spaces may be of a local class.
        return CloudpickleWrapper(found)  # type: ignore[arg-type]

    def open(self) -> None:
        share = self._job.share
        assert share is not None
        self._first = share.envs.start
        self._actions = share.actions.view()[share.rows]
        # Forked workers inherit the generators, and their envs would all be made alike.
        inherited = np.random.randint(2**31)  # noqa: NPY002
        seed_global_generators(inherited, self._first, share.config.evaluating)
        adapters = [self._make() for _ in share.envs]
        refuse_repeats(envs := [adapter.env for adapter in adapters])
        arrays = share.results.map(lambda each: each.view()[share.rows])
        config = share.config._replace(arrays=arrays, first=self._first)
        self._driver: Driver = adapters[0].driver(envs, config)
        self._driver.generators.first_env = self._first
        self._closing.enter_context(self._driver.playing())

    def ask(self, pickled: bytes) -> list[Any]:
        return self._driver.ask(pickle.loads(pickled)())

    def reset(self, seed: int | None) -> bool:
        """Gives whether the envs have masks."""
        self._driver.start(seed)
        return self._driver.masks is not None


def _pickled(reply: Reply) -> bytes:
    try:
        content = pickle.dumps(reply)
        pickle.loads(content)  # an exception with arguments of its own fails only here
    except Exception as failure:
        error = reply.error or failure
        stand_in = RuntimeError(f"{type(error).__name__}: {error}")
        warned = [(text, UserWarning, file, line) for text, _, file, line in reply.warnings]
        return pickle.dumps(Reply(None, warned, stand_in, reply.traceback))  # type: ignore[arg-type]
    return content


def _commands(channel: socket.socket) -> Iterator[bytes]:
    """The parent's commands, until it hangs up."""
    channel.setblocking(False)
    awake_until = 0.0
    while True:
        try:
            command = channel.recv(1)
        except BlockingIOError:
            if time.perf_counter() < awake_until:
                _yield_core()
            else:
                multiprocessing.connection.wait([channel])
            continue
        if not command:
            return
        yield command
        awake_until = time.perf_counter() + _SECONDS_AWAKE if command == STEP else 0.0
