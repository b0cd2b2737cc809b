"""Whole numbers that threads share, and how a thread waits for one to change."""

import sys
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.vectors.simd import I32, IS_ARM, IS_X86, call_llvm, emits

_LOOKS_BEFORE_YIELDING = 200  # a few microseconds


@intrinsic
def read(_: Any, word: Any) -> Any:
    """The reader also sees all that the word's writer wrote before it."""
    return emits(types.int64, word)(
        lambda context, builder, pointer: builder.load_atomic(pointer, "acquire", 8)
    )


@intrinsic
def publish(_: Any, word: Any, value: Any) -> Any:
    @emits(types.none, word, types.int64)
    def emit(context: Any, builder: Any, pointer: Any, new: Any) -> None:
        builder.store_atomic(new, pointer, "release", 8)

    return emit


@intrinsic
def swap(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Atomically replace `old` by `new`. Gives whether the word held `old`."""
    return emits(types.boolean, word, types.int64, types.int64)(
        lambda context, builder, *values: builder.extract_value(
            builder.cmpxchg(*values, "seq_cst"), 1
        )
    )


@intrinsic
def add(_: Any, word: Any, amount: Any) -> Any:
    """Gives what the word held before."""
    return emits(types.int64, word, types.int64)(
        lambda context, builder, *values: builder.atomic_rmw("add", *values, "seq_cst")
    )


@intrinsic
def _yield_core(_: Any) -> Any:
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return emits(types.int32)(lambda context, builder: call_llvm(builder, name, I32, []))


@intrinsic
def _pause(_: Any) -> Any:
    """Leave the core's units to its other hardware thread for a moment."""

    @emits(types.none)
    def emit(context: Any, builder: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
        elif IS_ARM:  # its `yield` takes no time, and `isb` about as long as a pause
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), [I32(15)])

    return emit


@inlined
def wait(looks: int) -> None:
    """Between two looks at a word. After many, any other thread may have the core."""
    if looks < _LOOKS_BEFORE_YIELDING:
        _pause()
    else:
        _yield_core()
