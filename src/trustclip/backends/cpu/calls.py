"""Calls from one kernel to another, or to Python, through an address.

A kernel that named its callee instead would compile it again, and could not be cached on disk if
the callee were a user's.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model

Task: TypeAlias = Callable[..., None]
"""A step of a loop, which takes whole numbers: a bundle's compiled method, or any Python function.

Its caller is compiled once, whichever it is, and passes on its exceptions.
"""

FLAT, ROWS = types.float32[::1], types.float32[:, ::1]
"""The types of most arrays that routines take."""


def no_task(*numbers: int) -> None:
    """For a field whose task is never run."""
    raise AssertionError("this task was never set")


class Routine:
    """One compiled form of a function. Python and kernels can both call it."""

    def __init__(self, compiled: Any) -> None:
        """`compiled` is one of a Numba dispatcher's `overloads`."""
        self.signature, self.entry_point = compiled.signature, compiled.entry_point
        self.address = int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))
        self._code = compiled

    @staticmethod
    @cache
    def of(kernel: Any, *argument_types: Any) -> "Routine":
        kernel.compile(argument_types)
        return Routine(kernel.overloads[argument_types])

    def __call__(self, *arguments: Any) -> Any:
        return self.entry_point(*arguments)


class _CallableType(types.Callable):
    def get_call_signatures(self) -> Any:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return type(self)


class RoutineType(_CallableType):
    def __init__(self, signature: Any) -> None:
        self.result, self.arguments = signature.return_type, signature.args
        super().__init__(f"Routine({signature})")

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        fits = all(map(context.can_convert, arguments, self.arguments))
        if fits and len(arguments) == len(self.arguments):
            return self.result(*self.arguments).replace(recvr=self)
        return None


class TaskType(_CallableType):
    def __init__(self) -> None:
        super().__init__("Task")

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        return types.none(*[types.int64] * len(arguments)).replace(recvr=self)


register_model(RoutineType)(models.OpaqueModel)


@register_model(TaskType)
class _TaskModel(models.StructModel):
    """A compiled method and its bundle, or no `code` and a Python object."""

    def __init__(self, manager: Any, kind: TaskType) -> None:
        super().__init__(manager, kind, [("code", types.voidptr), ("owner", types.voidptr)])


def _call_compiled(context: Any, builder: Any, code: Any, signature: Any, values: Any) -> Any:
    convention, result, kinds = context.call_conv, signature.return_type, signature.args
    function = builder.bitcast(code, convention.get_function_type(result, kinds).as_pointer())
    status, value = convention.call_function(builder, function, result, kinds, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return value


def _call_python(context: Any, builder: Any, function: Any, numbers: Any) -> None:
    api = context.get_python_api(builder)
    lock = api.gil_ensure()
    arguments = [api.long_from_longlong(number) for number in numbers]
    result = api.call_function_objargs(function, arguments)
    for each in *arguments, result:
        api.decref(each)
    api.gil_release(lock)
    with cgutils.if_unlikely(
        builder, builder.icmp_unsigned("==", result, ir.Constant(result.type, None))
    ):
        context.call_conv.return_exc(builder)


@lower_builtin(RoutineType, RoutineType, types.VarArg(types.Any))
def _call_routine(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    own = signature.return_type(*signature.args[1:])
    return _call_compiled(context, builder, values[0], own, values[1:])


@lower_builtin(TaskType, TaskType, types.VarArg(types.Any))
def _call_task(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (code, owner), numbers = cgutils.unpack_tuple(builder, values[0], 2), values[1:]
    with builder.if_else(cgutils.is_null(builder, code)) as (in_python, compiled):
        with in_python:
            _call_python(context, builder, owner, numbers)
        with compiled:
            method = types.none(types.voidptr, *signature.args[1:])
            _call_compiled(context, builder, code, method, [owner, *numbers])
    return context.get_dummy_value()
