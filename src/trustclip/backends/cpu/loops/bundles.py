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

With TRUSTCLIP_INTERPRET=1, these methods and their helpers run as plain Python, for pdb and
coverage, while each `@kernel` stays compiled. So vectors and pointers belong in a kernel. To get
the same numbers both ways, widen a float32 with `np.float64` before it meets a plain number.
"""

import inspect
import operator
import os
import zlib
from functools import cache, cached_property, reduce
from types import MethodType
from typing import Any, NoReturn, Self, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils, types
from numba.core.registry import cpu_target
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

from trustclip.backends.cpu.jit import method_kernel
from trustclip.backends.cpu.loops.calls import Routine, RoutineType, Task, TaskType, entrance
from trustclip.backends.cpu.vectors.simd import I64
from trustclip.backends.tensors import aligned_zeros

INTERPRETED = os.environ.get("TRUSTCLIP_INTERPRET") == "1"

_SLOT = 8  # words: a cache line each, so that two cores may write different fields
_TASK = TaskType()
_TASKS = types.Array(_TASK, 1, "C")
_Method = TypeVar("_Method", bound=Task)
_running: list["_BoundMethod"] = []  # the calls from Python that have not returned, on any thread


class Bundle:
    """Fields are numbers, tuples of floats, contiguous arrays, bundles, routines, tasks and lists
    of tasks. Numbers start at 0.

    A field may be given a new value of the same type. While a kernel that can reach the bundle
    runs, Python can change only numbers and tuples. Kernels can assign only to numbers and tasks.
    """

    _slots: dict[str, Any]
    _address: int
    _ints: Any
    _floats: Any
    _values: dict[str, Any]  # what the slots point to, kept alive
    _kinds: dict[str, Any]

    def __init_subclass__(cls) -> None:
        fields = {name: _field_for(hint) for name, hint in inspect.get_annotations(cls).items()}
        methods = {name: each for name, each in vars(cls).items() if isinstance(each, _Compiled)}
        if sum(issubclass(base, Bundle) for base in cls.__bases__) > 1:
            raise TypeError(f"{cls.__name__} can extend only one bundle")
        cls._slots = {**getattr(cls, "_slots", {}), **fields, **methods}
        for name, slot in {**fields, **methods}.items():
            slot.name, slot.start = name, _SLOT * list(cls._slots).index(name)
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
            if isinstance(slot, _Compiled) and not INTERPRETED:
                routine = self._values[name] = slot.routine(kind)
                slot.write(self, _BoundMethod(self, routine).words())
        return kind


class _Slot:
    """The place of a field or a method in a bundle's block of memory."""

    name: str
    start: int
    kind: Any = None
    """Its type in kernels, if that does not depend on its value."""

    def write(self, bundle: Bundle, words: Any) -> None:
        for at, word in enumerate(words, self.start):
            bundle._ints[at] = word


class _Whole(_Slot):
    """A field that holds an int or a bool."""

    kind = types.int64

    def __get__(self, bundle: Bundle | None, _: type) -> Any:
        return self if bundle is None else bundle._ints[self.start]

    def __set__(self, bundle: Bundle, value: Any) -> None:
        if value != int(value):
            raise TypeError(f"{self.name} must be a whole number, not {value}")
        bundle._ints[self.start] = int(value)


class _Real(_Slot):
    """A field that holds a float."""

    kind = types.float64

    def __get__(self, bundle: Bundle | None, _: type) -> Any:
        if bundle is None:
            return self
        # NumPy would round a plain float to a float32 that it meets, where a kernel widens that.
        return np.float64(bundle._floats[self.start]) if INTERPRETED else bundle._floats[self.start]

    def __set__(self, bundle: Bundle, value: Any) -> None:
        bundle._floats[self.start] = value


class _Reference(_Slot):
    """Any other field. It has no `__get__`, so Python reads it from the bundle's dictionary."""

    def __set__(self, bundle: Bundle, value: Any) -> None:
        if isinstance(value, list):
            table = _task_table(value)
            kind, words, kept = _TASKS, (table.ctypes.data, len(value)), [table, *value]
        else:
            (kind, words), kept = _packed(value), value
        if len(words) > _SLOT:
            raise ValueError(f"{self.name} can have at most {_SLOT} numbers or {_SLOT - 1} axes")
        if (fixed := bundle._kinds.setdefault(self.name, kind)) is not kind:
            raise TypeError(f"{self.name} must stay a {fixed}, not a {kind}")
        if _running and self.name in bundle._values and not isinstance(value, tuple):
            changes = tuple(bundle._ints[self.start : self.start + len(words)]) != words
            if changes and _is_in_use(bundle):
                raise RuntimeError(f"{self.name} cannot be replaced while a kernel may be using it")
        self.write(bundle, words)
        vars(bundle)[self.name], bundle._values[self.name] = value, kept


def _is_in_use(bundle: Bundle) -> bool:
    """Whether a running kernel can reach it, through fields and tasks."""
    reached, unvisited = set(), list[Any](_running)
    while unvisited:
        each = unvisited.pop()
        if isinstance(each, _BoundMethod):
            unvisited.append(each.bundle)
        elif isinstance(each, list):
            unvisited += each
        elif isinstance(each, Bundle) and id(each) not in reached:
            reached.add(id(each))
            unvisited += each._values.values()
    return id(bundle) in reached


def _task_table(tasks: list[Task]) -> Any:
    """Kernels see a list of tasks as an array."""
    packed = [_packed(task) for task in tasks]
    if any(kind is not _TASK for kind, _ in packed):
        raise TypeError("a bundle's lists can hold only tasks")
    return np.array([words for _, words in packed], np.int64)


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
        bits = np.array(value, np.float64).view(np.int64)
        return _tuple_type(types.float64, len(value)), bits.tolist()
    if isinstance(value, Bundle):
        return value._numba_type_, (value._address,)
    if isinstance(value, Routine):
        return _routine_type(value.signature), (value.address,)
    if isinstance(value, _BoundMethod):
        return _TASK, value.words()
    if not callable(value):
        raise TypeError(f"a bundle cannot hold a {type(value).__name__}")
    return _TASK, (0, id(value), 0)


@cache
def _array_type(dtype: Any, rank: int) -> Any:
    return types.Array(numba.from_dtype(dtype), rank, "C")


class _BoundMethod:
    """A compiled method with its bundle, which Python can call and a `Task` field can hold."""

    __slots__ = ("bundle", "routine")

    def __init__(self, bundle: Bundle, routine: Routine) -> None:
        self.bundle, self.routine = bundle, routine

    def __call__(self, *numbers: int) -> None:
        code, owner, n_numbers = self.words()
        if len(numbers) != n_numbers:
            raise TypeError(f"the method takes {n_numbers} arguments, not {len(numbers)}")
        try:
            _running.append(self)  # in here, so that Ctrl-C cannot leave it behind
            entrance(n_numbers)(code, owner, tuple(map(operator.index, numbers)))
        finally:
            _running.remove(self)

    def words(self) -> tuple[int, int, int]:
        return self.routine.address, self.bundle._address, len(self.routine.signature.args) - 1


class _Compiled(_Slot):
    """The slot that `@compiled` makes of a method."""

    kind = _TASK

    def __init__(self, function: Task) -> None:
        self.function, self._kernel = function, method_kernel(function)

    def routine(self, kind: "BundleType") -> Routine:
        numbers = [types.int64] * (self.function.__code__.co_argcount - 1)
        routine = Routine.of(self._kernel, kind, *numbers)
        if routine.signature.return_type != types.none:
            raise TypeError(f"{self.name} must leave its results in fields, and return nothing")
        return routine

    def __get__(self, bundle: Bundle | None, _: type) -> Any:
        if bundle is None:
            return self
        bundle._numba_type_  # noqa: B018 - compiles on first use
        if INTERPRETED:
            return MethodType(self.function, bundle)
        return _BoundMethod(bundle, bundle._values[self.name])


def compiled(method: _Method) -> _Method:
    """Compile a bundle's method. It takes whole numbers, and leaves its results in fields."""
    return cast(_Method, _Compiled(method))


class BundleType(types.Type):
    """Numba's type for a bundle: the address of its slots."""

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
    """Tells Numba the types of a bundle's fields."""

    key = BundleType

    def generic_resolve(self, kind: BundleType, name: str) -> Any:
        return kind.fields.get(name)


@cache
def _size_of(entry: Any) -> Any:
    return cpu_target.target_context.get_abi_sizeof(entry)


@lower_getattr_generic(BundleType)
def _read(context: Any, builder: Any, kind: BundleType, bundle: Any, name: str) -> Any:
    field, slot = kind.fields[name], kind.slot(context, builder, bundle, name)
    if not isinstance(field, types.Array):
        return builder.load(builder.bitcast(slot, context.get_value_type(field).as_pointer()))
    start, *shape = (builder.load(builder.gep(slot, [I64(at)])) for at in range(1 + field.ndim))
    entry = context.get_data_type(field.dtype)
    strides = [I64(_size_of(entry))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    members = {
        "nitems": reduce(builder.mul, shape),
        "itemsize": strides[-1],
        "data": builder.inttoptr(start, entry.as_pointer()),
        "shape": cgutils.pack_array(builder, shape),
        "strides": cgutils.pack_array(builder, strides),
    }
    # Numba's `populate_array` gives the same, in five times the instructions to compile.
    model = context.data_model_manager[field]
    array = model.get_value_type()(None)
    for member, value in members.items():
        array = model.set(builder, array, value, member)
    return array


@lower_setattr_generic(BundleType)
def _write(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    kind, given = signature.args
    if not isinstance(kind.fields[name], types.Number | TaskType):
        raise TypeError(f"a kernel can assign only to numbers and tasks, not to {name}")
    value = context.cast(builder, values[1], given, kind.fields[name])
    slot = kind.slot(context, builder, values[0], name)
    builder.store(value, builder.bitcast(slot, value.type.as_pointer()))
