"""Compiles a user's Numba functions again, with bounds checks."""

import inspect
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
from numba.extending import is_jitted

from trustclip.backends.compile_cache import keep_on_disk
from trustclip.backends.cpu.calls import Routine
from trustclip.errors import UsageError


def checked_routine(function: Any, signature: Any) -> Routine:
    """`function`, for exactly the types that the loop passes. It is cached if the original is."""
    checked = _checked_copy(function, {}, is_helper=False)
    if is_jitted(function) and function.stats.cache_path is not None:
        keep_on_disk(checked)
    checked.compile(signature)
    routine = Routine(checked.overloads[signature.args])
    if routine.signature.return_type != signature.return_type:
        raise UsageError(
            f"{function.__name__} was cached returning {routine.signature.return_type}"
        )
    return routine


def _checked_copy(function: Any, copies: dict[Any, Any], is_helper: bool = True) -> Any:
    """A copy that calls copies of its helpers: Numba applies the option to one function only."""
    if function in copies:
        return copies[function]
    original = function.py_func if is_jitted(function) else function
    code, names = original.__code__, dict(original.__globals__)
    cells = tuple(CellType() for _ in code.co_freevars)
    copy = FunctionType(code, names, original.__name__, original.__defaults__, cells)
    copy.__qualname__ = f"{original.__qualname__}_checked"  # a cache of its own
    options = {**getattr(function, "targetoptions", {}), "boundscheck": True, "nopython": True}
    checked = copies[function] = numba.jit(locals=getattr(function, "locals", {}), **options)(copy)

    used = _names_in(code)
    names |= {name: _replaced(names[name], used, copies) for name in used & names.keys()}
    for cell, given in zip(cells, original.__closure__ or (), strict=True):
        cell.cell_contents = _replaced(given.cell_contents, used, copies)
    if is_helper and not function._can_compile:  # it was declared with its types
        for signature in function.nopython_signatures:
            checked.compile(signature)
        checked.disable_compile()
    return checked


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _replaced(value: Any, used: set[str], copies: dict[Any, Any]) -> Any:
    if is_jitted(value):
        return _checked_copy(value, copies)
    if not isinstance(value, ModuleType):
        return value
    attributes = {name: vars(value)[name] for name in used & vars(value).keys()}
    changed = {
        name: replaced
        for name, each in attributes.items()
        if (replaced := _replaced(each, used - {name}, copies)) is not each
    }
    if not changed:
        return value
    module = ModuleType(f"{value.__name__}_checked")
    vars(module).update({**vars(value), **changed, "__name__": module.__name__})
    return module
