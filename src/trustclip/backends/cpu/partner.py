"""Runs two short tasks at once, on two cores.

Waking a thread takes longer than a network's pass over a minibatch. So while it is needed, the
partner thread stays awake in compiled code and watches one shared word. A side that has waited for
a few microseconds yields its core between looks, and a task that the partner has not taken is taken
back, so a busy machine loses little.
"""

import contextlib
import platform
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from trustclip.backends.cpu.bundles import INTERPRETED, Bundle, compiled
from trustclip.backends.cpu.calls import Task, no_task, try_finally
from trustclip.backends.cpu.jit import inlined, kernel
from trustclip.backends.cpu.memory import address
from trustclip.backends.cpu.simd import call_llvm, emits
from trustclip.backends.cpu.threads import in_background, thread_count
from trustclip.backends.tensors import Array, aligned_zeros

_IDLE, _OFFERED, _TAKEN, _FAILED = range(4)
_LOOKS_BEFORE_YIELDING = 200  # a few microseconds
_LOOKS_BEFORE_SLEEP = 4000  # about a millisecond, which spans the Python between two iterations
# Partners share a few threads. So an idle partner leaves its thread once another has been woken.
_LAST_WOKEN = aligned_zeros(8, np.int64)
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@intrinsic
def _read(_: Any, word: Any) -> Any:
    return emits(types.int64, word)(
        lambda context, builder, pointer: builder.load_atomic(pointer, "acquire", 8)
    )


@intrinsic
def _swap(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Atomically replace `old` by `new`. Gives whether the word held `old`."""
    return emits(types.boolean, word, types.int64, types.int64)(
        lambda context, builder, *values: builder.extract_value(
            builder.cmpxchg(*values, "seq_cst"), 1
        )
    )


@intrinsic
def _yield_core(_: Any) -> Any:
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return emits(types.int32)(lambda context, builder: call_llvm(builder, name, ir.IntType(32), []))


@intrinsic
def _pause(_: Any) -> Any:
    """Leave the core's units to its other hardware thread for a moment."""

    @emits(types.none)
    def emit(context: Any, builder: Any) -> None:
        if _IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    return emit


@inlined
def _wait(looks: int) -> None:
    if looks < _LOOKS_BEFORE_YIELDING:
        _pause()
    else:
        _yield_core()


@kernel
def _take_offer(word: Array, needed: Array, last_woken: Array, identity: int) -> bool:
    """Wait for a task, and take it. Gives False when it is time to sleep instead."""
    looks = 0
    while _read(address(needed)) or (
        looks < _LOOKS_BEFORE_SLEEP and _read(address(last_woken)) == identity
    ):
        if _read(address(word)) == _OFFERED and _swap(address(word), _OFFERED, _TAKEN):
            return True
        _wait(looks)
        looks += 1
    return False


@kernel
def _change(word: Array, old: int, new: int) -> None:
    _swap(address(word), old, new)


@kernel
def _end_offer(word: Array) -> int:
    """Take the task back, or wait until it has ended. Gives the state that it was left in."""
    if _swap(address(word), _OFFERED, _IDLE):
        return _OFFERED
    looks = 0
    while _read(address(word)) == _TAKEN:
        _wait(looks)
        looks += 1
    if word[0] == _FAILED:
        word[0] = _IDLE
        return _FAILED
    return _IDLE


class Partner(Bundle):
    """The second core. It serves one other thread, one task at a time."""

    word: Array
    task: Task
    raise_error: Task
    needed: Array
    last_woken: Array
    identity: int
    tasks_done: int
    # `_serve` clears this itself, since its return to Python has to wait for the GIL.
    is_serving: bool

    def __init__(self) -> None:
        self.word, self.needed = aligned_zeros(8, np.int64), aligned_zeros(8, np.int64)
        self.task, self.last_woken, self.identity = no_task, _LAST_WOKEN, id(self)
        self.raise_error = self._raise_error

    @compiled
    def _serve(self) -> None:
        while _take_offer(self.word, self.needed, self.last_woken, self.identity):
            self.task()
            _change(self.word, _TAKEN, _IDLE)
            self.tasks_done += 1
        self.is_serving = False

    def _serve_and_keep_error(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            self._error, self.is_serving = error, False
            self.word[0] = _FAILED

    def _raise_error(self) -> None:
        raise self._error

    @contextlib.contextmanager
    def awake(self, wanted: bool = True) -> Iterator[None]:
        """The partner takes tasks within this block, and for a moment after it."""
        try:
            # A debugger follows one thread, so interpreted tasks all stay on the caller's.
            if wanted and thread_count() > 1 and not INTERPRETED:
                self.needed[0], _LAST_WOKEN[0] = 1, self.identity
                if not self.is_serving:
                    self.is_serving = True
                    in_background(self._serve_and_keep_error)
            yield
        finally:
            self.needed[0] = 0


class Pair(Bundle):
    """Two tasks that write to different memory, so that their order cannot matter.

    If one raises, the exception comes out of `run` once neither is running.
    """

    partner: Partner
    here: Task
    there: Task
    outcome: int

    def __init__(self, partner: Partner, here: Task, there: Task) -> None:
        self.partner, self.here, self.there = partner, here, there

    @compiled
    def run(self) -> None:
        self.partner.task = self.there
        _change(self.partner.word, _IDLE, _OFFERED)
        try_finally(self.here, self._join)
        if self.outcome == _OFFERED:
            self.there()
        elif self.outcome == _FAILED:
            self.partner.raise_error()

    @compiled
    def _join(self) -> None:
        self.outcome = _end_offer(self.partner.word)
