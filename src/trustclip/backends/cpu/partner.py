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

from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import Task, no_task
from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.memory import address
from trustclip.backends.cpu.simd import call_llvm, emits
from trustclip.backends.cpu.threads import in_background, thread_count
from trustclip.backends.tensors import Array, aligned_zeros

_IDLE, _OFFERED, _TAKEN = range(3)
_LOOKS_BEFORE_YIELDING = 200  # a few microseconds
_LOOKS_BEFORE_SLEEP = 4000  # about a millisecond, which spans the Python between two iterations
# All partners share a few threads, so one that only lingers makes way for the next.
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


class Partner(Bundle):
    """The second core. It serves one other thread, and only tasks that are compiled."""

    word: Array
    task: Task
    needed: Array
    last_woken: Array
    identity: int
    tasks_done: int
    # `_serve` clears this itself. Its return would tell too late, since that waits for the GIL.
    is_serving: bool

    def __init__(self) -> None:
        self.word, self.needed = aligned_zeros(8, np.int64), aligned_zeros(8, np.int64)
        self.task, self.last_woken, self.identity = no_task, _LAST_WOKEN, id(self)
        self.is_serving = False

    @compiled
    def _serve(self) -> None:
        word, looks = address(self.word), 0
        while _read(address(self.needed)) or (
            looks < _LOOKS_BEFORE_SLEEP and _read(address(self.last_woken)) == self.identity
        ):
            if _read(word) == _OFFERED and _swap(word, _OFFERED, _TAKEN):
                self.task()
                _swap(word, _TAKEN, _IDLE)
                self.tasks_done += 1
                looks = 0
            else:
                _wait(looks)
                looks += 1
        self.is_serving = False

    @contextlib.contextmanager
    def awake(self, wanted: bool = True) -> Iterator[None]:
        """Have it take tasks in here. It stays a moment longer, in case it is wanted again."""
        try:
            if wanted and thread_count() > 1:
                self.needed[0], _LAST_WOKEN[0] = 1, self.identity
                if not self.is_serving:
                    self.is_serving = True
                    in_background(self._serve)
            yield
        finally:
            self.needed[0] = 0


class Pair(Bundle):
    """Two compiled tasks that write to different memory, so that their order cannot matter."""

    partner: Partner
    here: Task
    there: Task

    def __init__(self, partner: Partner, here: Task, there: Task) -> None:
        self.partner, self.here, self.there = partner, here, there

    @compiled
    def run(self) -> None:
        word, looks = address(self.partner.word), 0
        self.partner.task = self.there
        _swap(word, _IDLE, _OFFERED)
        self.here()
        if _swap(word, _OFFERED, _IDLE):
            self.there()
        while _read(word) != _IDLE:
            _wait(looks)
            looks += 1
