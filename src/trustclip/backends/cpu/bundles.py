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
_TASKS = types.Array(_TASK, 1, "C")
_Method = TypeVar("_Method", bound=Task)


class Bundle:
    """Fields are numbers, tuples of floats, contiguous arrays, bundles, routines, tasks and lists
    of tasks. Numbers start at 0.

    A field may be given a new value of the same type. Kernels can assign only to numbers and tasks.
    """

    _slots: dict[str, Any]
    _address: int
    _ints: Any
    _floats: Any
    _values: dict[str, Any]
    _kinds: dict[str, Any]

    def __init_subclass__(cls) -> None:
        fields = {name: _field_for(hint) for name, hint in inspect.get_annotations(cls).items()}
        methods = {name: each for name, each in vars(cls).items() if isinstance(each, _Compiled)}
        cls._slots = dict(getattr(cls, "_slots", {}))
        for name, slot in {**fields, **methods}.items():
            slot.name, slot.start = name, _SLOT * len(cls._slots)
            cls._slots[name] = slot
            setattr(cls, name, slot)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        bundle, words = super().__new__(cls), aligned_zeros(_SLOT * len(cls._slots), np.int64)
        bundle._address, bundle._values, bundle._kinds = words.ctypes.data, {}, {}
        bundle._ints, bundle._floats = words.data, words.view(np.float64).data
        return bundle

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds addresses, so it cannot be copied")

    @cached_property
    def _numba_type_(self) -> "BundleType":
        """Fixes the fields' types, and compiles the methods for them."""
        kinds = {name: self._kinds.get(name, slot.kind) for name, slot in self._slots.items()}
        if unset := [name for name, kind in kinds.items() if kind is None]:
            raise AttributeError(f"{type(self).__name__} has no value for {', '.join(unset)}")
        kind: BundleType = _bundle_type(type(self).__name__, tuple(kinds.items()))
        for name, slot in self._slots.items():
            if isinstance(slot, _Compiled):
                routine = self._values[name] = slot.routine(kind)
                self._ints[slot.start], self._ints[slot.start + 1] = routine.address, self._address
        return kind


class _Slot:
    name: str
    start: int
    kind: Any = None
    """Its type in kernels, if that does not depend on its value."""


class _Whole(_Slot):
    kind = types.int64

    def __get__(self, bundle: Bundle | None, _: type) -> Any:
        return self if bundle is None else bundle._ints[self.start]

    def __set__(self, bundle: Bundle, value: Any) -> None:
        bundle._ints[self.start] = int(value)


class _Real(_Slot):
    kind = types.float64

    def __get__(self, bundle: Bundle | None, _: type) -> Any:
        return self if bundle is None else bundle._floats[self.start]

    def __set__(self, bundle: Bundle, value: Any) -> None:
        bundle._floats[self.start] = value


class _Reference(_Slot):
    """It has no `__get__`, so Python reads the value straight from the bundle's dictionary."""

    def __set__(self, bundle: Bundle, value: Any) -> None:
        if isinstance(value, list):  # of tasks, which kernels see as an array
            table = bundle._values[self.name] = np.array([_packed(x)[1] for x in value], np.int64)
            kind, words = _TASKS, (table.ctypes.data, len(value))
        else:
            kind, words = _packed(value)
        if (fixed := bundle._kinds.setdefault(self.name, kind)) is not kind:
            raise TypeError(f"{self.name} must stay a {fixed}, not a {kind}")
        target = bundle._floats if isinstance(value, tuple) else bundle._ints
        for at, word in enumerate(words, self.start):
            target[at] = word
        vars(bundle)[self.name] = value  # which also keeps its memory alive


def _field_for(hint: Any) -> _Slot:
    return _Whole() if hint in (int, bool) else _Real() if hint is float else _Reference()


def _packed(value: Any) -> tuple[Any, Any]:
    """The type of a field's value, and the words of its slot."""
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise ValueError("a bundle's arrays must be contiguous")
        # `ctypes.data` would leave a string in Python's attribute cache at each call.
        start, _ = value.__array_interface__["data"]
        return _array_type(value.dtype, value.ndim), (start, *value.shape)
    if isinstance(value, tuple):
        return _tuple_type(types.float64, len(value)), value
    if isinstance(value, Bundle):
        return value._numba_type_, (value._address,)
    if isinstance(value, Routine):
        return _routine_type(value.signature), (value.address,)
    if isinstance(value, _BoundMethod):
        return _TASK, (value.routine.address, value.bundle._address)
    if not callable(value):
        raise TypeError(f"a bundle cannot hold a {type(value).__name__}")
    return _TASK, (0, id(value))


@cache
def _array_type(dtype: Any, rank: int) -> Any:
    return types.Array(numba.from_dtype(dtype), rank, "C")


class _BoundMethod:
    __slots__ = ("bundle", "routine")

    def __init__(self, bundle: Bundle, routine: Routine) -> None:
        self.bundle, self.routine = bundle, routine

    def __call__(self, *numbers: int) -> None:
        self.routine.entry_point(self.bundle._address, *numbers)


class _Compiled(_Slot):
    kind = _TASK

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


_bundle_type, _routine_type, _tuple_type = map(cache, (BundleType, RoutineType, types.UniTuple))
register_model(BundleType)(models.OpaqueModel)


@unbox(BundleType)
def _unbox(kind: BundleType, address: Any, unboxing: Any) -> Any:
    return NativeValue(unboxing.pyapi.long_as_voidptr(address))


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
