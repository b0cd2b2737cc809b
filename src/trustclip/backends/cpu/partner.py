"""Hands short kernel calls to a second core.

Waking a thread takes about as long as a network's pass over a minibatch. So while calls keep
coming, the partner thread stays awake in compiled code and watches one shared word. It yields its
core between looks, and a call that it has not taken is taken back, so a busy machine loses little.
"""

import sys
from concurrent.futures import Future
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from trustclip.backends.cpu.calls import address_of, call
from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.memory import address
from trustclip.backends.cpu.simd import call_llvm, emits
from trustclip.backends.cpu.threads import in_background
from trustclip.backends.tensors import Array, aligned_zeros

BoundKernel: TypeAlias = tuple[Any, tuple[Any, ...]]
"""A kernel that gives nothing, and the arguments to call it with."""

# The shared word holds one of these, or the number (0 or 1) of the call on offer.
_IDLE, _TAKEN = -1, -2
_LOOKS_BEFORE_SLEEP = 3000  # about a millisecond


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


@kernel
def _offer(word: Array, job: int) -> bool:
    """Put `job` in the word once no call is running. Gives whether it replaced an untaken offer."""
    looks = 0
    while True:
        state = _read(address(word))
        if state != _TAKEN and _swap(address(word), state, job):
            return bool(state != _IDLE)
        looks += 1
        if looks > 1_000_000:  # the partner has lost its core, perhaps to this thread
            _yield_core()


@kernel
def _serve(word: Array, addresses: Any, first: Any, second: Any) -> None:
    looks = 0
    while looks < _LOOKS_BEFORE_SLEEP:
        job = _read(address(word))
        if job >= 0 and _swap(address(word), job, _TAKEN):
            if job == 0:
                call(addresses[0], first)
            else:
                call(addresses[1], second)
            _swap(address(word), _TAKEN, _IDLE)
            looks = 0
        else:
            _yield_core()
            looks += 1


class Partner:
    """Runs either of two bound kernels between `start` and `finish`, on whichever core is free."""

    def __init__(self, first: BoundKernel, second: BoundKernel) -> None:
        self._jobs, addresses = (first, second), []
        for function, arguments in self._jobs:
            signature = tuple(map(numba.typeof, arguments))
            function.compile(signature)
            addresses.append(address_of(function.overloads[signature]))
        self._word = aligned_zeros(8, np.int64)  # a cache line of its own
        self._word[0] = _IDLE
        self._arguments = (self._word, tuple(addresses), first[1], second[1])
        _serve.compile(tuple(map(numba.typeof, self._arguments)))
        self._serving: Future[None] | None = None

    def start(self, job: int) -> None:
        _offer(self._word, job)
        if self._serving is None or self._serving.done():
            self._serving = in_background(_serve, *self._arguments)

    def finish(self, job: int) -> None:
        if _offer(self._word, _IDLE):
            function, arguments = self._jobs[job]
            function(*arguments)
