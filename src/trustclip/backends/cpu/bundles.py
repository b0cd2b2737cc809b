"""Objects that Python and kernels share, whose methods may be compiled.

    class Counter(Bundle):
        counts: Array
        total: int

        @compiled
        def add(self, index: int) -> None:
            self.counts[index] += 1
            self.total += 1

Every annotated field has a slot in one block of memory, and a kernel gets the block's address. So
a call costs the same however much state there is, and each method is compiled and cached alone.
`add` can be called from Python or from another compiled method, or be given away as a `Task`.
"""

import inspect
import zlib
from functools import cache, cached_property
from typing import Any, NoReturn, Self, TypeVar, cast

import numba
import numpy as np
from numba.core import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)
from numba.np.arrayobj import populate_array

from trustclip.backends.cpu.calls import Routine, RoutineType, Task, TaskType
from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.simd import I64
from trustclip.backends.tensors import aligned_zeros

_SLOT = 8  # words: a cache line each, so that two cores may write different fields
_TASK = TaskType()
_DECLARED = {int: types.int64, bool: types.int64, float: types.float64, Task: _TASK}
_Method = TypeVar("_Method", bound=Task)


class Bundle:
    """Fields are numbers, tuples of floats, contiguous arrays, bundles, routines, tasks and lists
    of tasks. Numbers start at 0.

    A field may be given a new value of the same type. Kernels can assign only to numbers and tasks.
    """

    def __init_subclass__(cls) -> None:
        cls._slots = dict(getattr(cls, "_slots", {}))
        declared = inspect.get_annotations(cls)
        methods = {name: each for name, each in vars(cls).items() if isinstance(each, _Compiled)}
        for name in [*declared, *methods]:
            field = methods.get(name) or _Field(_DECLARED.get(declared[name]), declared[name])
            field.name, field.start = name, _SLOT * len(cls._slots)
            cls._slots[name] = field
            setattr(cls, name, field)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        bundle = super().__new__(cls)
        bundle._words = aligned_zeros(_SLOT * len(cls._slots), np.int64)
        bundle._address, bundle._values, bundle._kinds = bundle._words.ctypes.data, {}, {}
        return bundle

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds addresses, so it cannot be copied")

    _slots: dict[str, Any]
    _words: Any
    _address: int
    _values: dict[str, Any]
    _kinds: dict[str, Any]

    @cached_property
    def _numba_type_(self) -> "BundleType":
        """Fixes the fields' types, and compiles the methods for them."""
        slots = self._slots.items()
        if unset := [
            n for n, f in slots if isinstance(f, _Field) and not (f.is_number or n in self._kinds)
        ]:
            raise AttributeError(f"{type(self).__name__} has no value for {', '.join(unset)}")
        fields = tuple((name, self._kinds.get(name, slot.kind)) for name, slot in slots)
        kind = _bundle_type(type(self).__name__, fields)
        for name, method in slots:
            if isinstance(method, _Compiled):
                routine = self._values[name] = method.routine(kind)
                self._words[method.start : method.start + 2] = routine.address, self._address
        return kind


class _Field:
    name: str
    start: int

    def __init__(self, kind: Any, declared: Any) -> None:
        self.kind, self.declared, self.is_number = kind, declared, isinstance(kind, types.Number)

    def __get__(self, bundle: Bundle | None, _: type) -> Any:
        if bundle is None:
            return self
        if self.is_number:
            return self.declared(bundle._words[self.start].view(self.kind.name))
        return bundle._values[self.name]

    def __set__(self, bundle: Bundle, value: Any) -> None:
        if isinstance(value, list):  # of tasks, which kernels see as an array
            table = np.array([_packed(task, _TASK)[1] for task in value], np.int64)
            bundle._values[f"{self.name} table"] = table
            kind, words = types.Array(_TASK, 1, "C"), (table.ctypes.data, len(value))
        else:
            kind, words = _packed(value, self.kind)
        if bundle._kinds.setdefault(self.name, kind) != kind:
            raise TypeError(f"{self.name} must stay a {bundle._kinds[self.name]}, not a {kind}")
        bundle._words[self.start : self.start + len(words)] = words
        bundle._values[self.name] = value  # which keeps its memory alive


def _packed(value: Any, declared: Any) -> tuple[Any, Any]:
    """The type of a field's value, and the words of its slot."""
    if isinstance(declared, types.Number):
        return declared, np.array([value], declared.name).view(np.int64)
    if isinstance(value, _BoundMethod):
        return _TASK, (value.routine.address, value.bundle._address)
    if declared is _TASK:
        return _TASK, (0, id(value))
    if isinstance(value, Routine):
        return _routine_type(value.signature), (value.address,)
    if isinstance(value, Bundle):
        return value._numba_type_, (value._address,)
    if isinstance(value, tuple):
        return types.UniTuple(types.float64, len(value)), np.array(value, float).view(np.int64)
    if not value.flags.c_contiguous:
        raise ValueError("a bundle's arrays must be contiguous")
    return _array_type(value.dtype, value.ndim), (value.ctypes.data, *value.shape)


@cache
def _array_type(dtype: Any, rank: int) -> Any:
    return types.Array(numba.from_dtype(dtype), rank, "C")


class _BoundMethod:
    __slots__ = ("bundle", "routine")

    def __init__(self, bundle: Bundle, routine: Routine) -> None:
        self.bundle, self.routine = bundle, routine

    def __call__(self, *numbers: int) -> None:
        self.routine.entry_point(self.bundle, *numbers)


class _Compiled:
    kind = _TASK
    name: str
    start: int

    def __init__(self, function: Task) -> None:
        self.in_python, self._kernel = function, kernel(function)

    def routine(self, kind: "BundleType") -> Routine:
        numbers = [types.int64] * (self.in_python.__code__.co_argcount - 1)
        return Routine.of(self._kernel, kind, *numbers)

    def __get__(self, bundle: Bundle | None, _: type) -> Any:
        if bundle is None:
            return self
        bundle._numba_type_  # noqa: B018 - compiles on first use
        return _BoundMethod(bundle, bundle._values[self.name])


def compiled(method: _Method) -> _Method:
    """Compile a bundle's method. It takes whole numbers, and leaves its results in fields.

    `Class.method.in_python(bundle)` runs the same lines uncompiled, for a debugger.
    """
    return cast(_Method, _Compiled(method))


class BundleType(types.Type):
    def __init__(self, name: str, fields: tuple[tuple[str, Any], ...]) -> None:
        self.fields = dict(fields)
        super().__init__(f"{name}_{zlib.crc32(str(fields).encode()):08x}")

    def slot(self, context: Any, builder: Any, bundle: Any, name: str) -> Any:
        words = builder.bitcast(bundle, I64.as_pointer())
        return builder.gep(words, [I64(_SLOT * list(self.fields).index(name))])


_bundle_type, _routine_type = cache(BundleType), cache(RoutineType)
register_model(BundleType)(models.OpaqueModel)


@unbox(BundleType)
def _unbox(kind: BundleType, bundle: Any, unboxing: Any) -> Any:
    address = unboxing.pyapi.object_getattr_string(bundle, "_address")
    pointer = unboxing.pyapi.long_as_voidptr(address)
    unboxing.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = BundleType

    def generic_resolve(self, kind: BundleType, name: str) -> Any:
        return kind.fields.get(name)


@lower_getattr_generic(BundleType)
def _read(context: Any, builder: Any, kind: BundleType, bundle: Any, name: str) -> Any:
    field, slot = kind.fields[name], kind.slot(context, builder, bundle, name)
    if not isinstance(field, types.Array):
        return builder.load(builder.bitcast(slot, context.get_value_type(field).as_pointer()))
    start, *shape = (builder.load(builder.gep(slot, [I64(at)])) for at in range(1 + field.ndim))
    strides = [I64(context.get_abi_sizeof(context.get_data_type(field.dtype)))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(field)(context, builder)
    data = builder.inttoptr(start, array.data.type)
    return populate_array(array, data, shape, strides, strides[-1], meminfo=None)._getvalue()


@lower_setattr_generic(BundleType)
def _write(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, given = signature.args
    if not isinstance(kind.fields[name], types.Number | TaskType):
        raise TypeError(f"a kernel can assign only to numbers and tasks, not to {name}")
    value = context.cast(builder, values[1], given, kind.fields[name])
    slot = kind.slot(context, builder, values[0], name)
    builder.store(value, builder.bitcast(slot, value.type.as_pointer()))
