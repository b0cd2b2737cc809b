"""Calls from one kernel to another, or to Python, through an address.

A kernel that named its callee instead would compile it again, and could not be cached on disk if
the callee were a user's.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from trustclip.backends.compiling.pool import finish_postponed, postpone, postponed
from trustclip.backends.cpu.jit import kernel

Task: TypeAlias = Callable[..., None]
"""A step of a loop, which takes whole numbers: a bundle's compiled method, or any Python function.

Its caller is compiled once, whichever it is, and passes on its exceptions.
"""

FLAT, ROWS = types.float32[::1], types.float32[:, ::1]
"""The types of most arrays that routines take."""

_RESULTS = {None: types.none, float: types.float64, int: types.int64}
# A routine whose compiling has failed gives its caller Numba's status for an error.
_FAIL = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: -1)


def no_task(*numbers: int) -> None:
    """For a field whose task is never run."""
    raise AssertionError("this task was never set")


def try_finally(task: Task, clean_up: Task) -> None:
    """Numba has no `finally`. In a kernel, `clean_up` must not call Python."""
    try:
        task()
    finally:
        clean_up()


class Routine:
    """One compiled form of a function. Python and kernels can both call it.

    `address` is that of a word, which holds the code's. So it can be given out before the code is
    compiled: see `compiling.pool`.
    """

    def __init__(self, kernel: Any, signature: Any) -> None:
        self.signature, self._kernel = signature, kernel
        self._code = ctypes.c_void_p(ctypes.cast(_FAIL, ctypes.c_void_p).value)
        self.address = ctypes.addressof(self._code)
        self._entry_point: Any = None

    @staticmethod
    def of(kernel: Any, *kinds: Any) -> "Routine":
        """`kernel`, for arguments of these types."""
        routine = _routine(kernel, kinds)
        if routine._entry_point is None and not postpone(kernel, kinds, routine.compile):
            routine.compile()
        return routine

    def compile(self) -> None:
        self._kernel.compile(self.signature.args)
        compiled = self._kernel.overloads[self.signature.args]
        found, wanted = compiled.signature.return_type, self.signature.return_type
        if found != wanted:
            raise TypeError(f"{self._kernel.__name__} must return {wanted}, not {found}")
        self._code.value = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        self._entry_point = compiled.entry_point

    def __call__(self, *arguments: Any) -> Any:
        if postponed:
            finish_postponed()
        return self._entry_point(*arguments)


@cache
def _routine(kernel: Any, kinds: Any) -> Routine:
    result = _RESULTS.get(kernel.py_func.__annotations__.get("return", Any))
    if result is None:  # only compiling can tell
        kernel.compile(kinds)
        result = kernel.overloads[kinds].signature.return_type
    return Routine(kernel, result(*kinds))


class _CallableType(types.Callable):
    """What Numba asks of any type that a kernel can call."""

    def get_call_signatures(self) -> Any:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return type(self)


class RoutineType(_CallableType):
    """Numba's type for a `Routine`, which checks the arguments of each call."""

    def __init__(self, signature: Any) -> None:
        self.result, self.arguments = signature.return_type, signature.args
        super().__init__(f"Routine({signature})")

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or len(arguments) != len(self.arguments):
            return None
        for given, wanted in zip(arguments, self.arguments, strict=True):
            truncates = isinstance(given, types.Float) and isinstance(wanted, types.Integer)
            if truncates or not context.can_convert(given, wanted):
                return None
        return self.result(*self.arguments).replace(recvr=self)


class TaskType(_CallableType):
    """Numba's type for a `Task`."""

    def __init__(self) -> None:
        super().__init__("Task")

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or not all(isinstance(x, types.Integer | types.Boolean) for x in arguments):
            raise TypeError(f"a task takes whole numbers, by position, not {arguments}")
        return types.none(*[types.int64] * len(arguments)).replace(recvr=self)


register_model(RoutineType)(models.OpaqueModel)


@register_model(TaskType)
class _TaskModel(models.StructModel):
    """A compiled method, its bundle and how many numbers it takes. Or no `code`, and an object."""

    def __init__(self, manager: Any, kind: TaskType) -> None:
        members = [("code", types.voidptr), ("owner", types.voidptr), ("n_numbers", types.int64)]
        super().__init__(manager, kind, members)


def _call_compiled(
    context: Any, builder: Any, code: Any, signature: Any, values: Any, on_error: Any
) -> Any:
    convention, result, kinds = context.call_conv, signature.return_type, signature.args
    pointer = convention.get_function_type(result, kinds).as_pointer()
    function = builder.load(builder.bitcast(code, pointer.as_pointer()))
    status, value = convention.call_function(builder, function, result, kinds, values)
    with cgutils.if_unlikely(builder, status.is_error):
        on_error()
        convention.return_status_propagate(builder, status)
    return value


def _call_python(context: Any, builder: Any, function: Any, numbers: Any) -> Any:
    """Gives whether the function raised."""
    api = context.get_python_api(builder)
    lock = api.gil_ensure()
    arguments = [api.long_from_longlong(number) for number in numbers]
    result = api.call_function_objargs(function, arguments)
    for each in *arguments, result:
        api.decref(each)
    api.gil_release(lock)
    return cgutils.is_null(builder, result)


def _call_task(
    context: Any, builder: Any, task: Any, numbers: Any = (), on_error: Any = lambda: None
) -> None:
    """`on_error` emits what is to run before an exception is passed on."""
    code, owner, n_numbers = cgutils.unpack_tuple(builder, task, 3)
    with builder.if_else(cgutils.is_null(builder, code)) as (in_python, compiled):
        with (
            in_python,
            cgutils.if_unlikely(builder, _call_python(context, builder, owner, numbers)),
        ):
            on_error()
            context.call_conv.return_exc(builder)
        with compiled:
            is_wrong = builder.icmp_signed("!=", n_numbers, n_numbers.type(len(numbers)))
            with cgutils.if_unlikely(builder, is_wrong):
                on_error()
                problem = f"a task was called with the wrong number of arguments, {len(numbers)}"
                context.call_conv.return_user_exc(builder, TypeError, (problem,))
            method = types.none(types.voidptr, *[types.int64] * len(numbers))
            _call_compiled(context, builder, code, method, [owner, *numbers], on_error)


@lower_builtin(RoutineType, RoutineType, types.VarArg(types.Any))
def _lower_routine(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    callee = signature.return_type(*signature.args[1:])
    return _call_compiled(context, builder, values[0], callee, values[1:], lambda: None)


@lower_builtin(TaskType, TaskType, types.VarArg(types.Any))
def _lower_task(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    _call_task(context, builder, values[0], values[1:])
    return context.get_dummy_value()


@intrinsic
def _call_at(_: Any, code: Any, owner: Any, numbers: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code, owner = (builder.inttoptr(each, cgutils.voidptr_t) for each in values[:2])
        method = types.none(types.voidptr, *numbers)
        arguments = [owner, *cgutils.unpack_tuple(builder, values[2], len(numbers))]
        _call_compiled(context, builder, code, method, arguments, lambda: None)
        return context.get_dummy_value()

    return types.none(code, owner, numbers), emit


@kernel
def _enter_method(code: int, owner: int, numbers: tuple[int, ...]) -> None:
    _call_at(code, owner, numbers)


@cache
def entrance(n_numbers: int) -> Routine:
    """Python calls all methods through these few, since a way in is a third of a small method."""
    return Routine.of(
        _enter_method, types.int64, types.int64, types.Tuple([types.int64] * n_numbers)
    )


type_callable(try_finally)(lambda context: lambda task, clean_up: types.none)


@lower_builtin(try_finally, TaskType, TaskType)
def _lower_try_finally(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    clean_up = partial(_call_task, context, builder, values[1])
    _call_task(context, builder, values[0], on_error=clean_up)
    clean_up()
    return context.get_dummy_value()
