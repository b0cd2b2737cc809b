"""Compiles a user's Numba functions again, with bounds checks."""

import inspect
import random
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.core.errors import TypingError
from numba.extending import is_jitted

from trustclip.backends.compiling.cache import keep_on_disk
from trustclip.backends.cpu.loops.calls import Routine
from trustclip.errors import UsageError


def checked_routine(role: str, function: Any, signature: Any) -> Routine:
    """`function`, for exactly the types that the loop passes. It is cached if the original is."""
    try:
        # Converting the result first would turn (terminated, reward) into a valid answer.
        routine = _compiled(role, function, signature.args, "")
        if routine.signature.return_type != signature.return_type:
            _refuse_wrong_result(role, routine.signature.return_type)
            routine = _compiled(role, function, signature, "_converted")
    except TypingError as error:
        cause = " ".join(str(error).strip().split("\n")[1:3])
        raise UsageError(f"Numba cannot compile the env's {role}: {cause}") from error
    return routine


def _compiled(role: str, function: Any, signature: Any, cache_suffix: str) -> Routine:
    copies: dict[Any, Any] = {}
    checked = _checked_copy(function, copies, is_helper=False)
    checked.py_func.__qualname__ += f"_{role}{cache_suffix}"
    if is_jitted(function) and function.stats.cache_path is not None:
        keep_on_disk(checked)
    if any(_draws_globally(each.py_func) for each in copies.values()):
        raise UsageError(
            f"the compiled env's {role} draws from np.random or random, which no seed repeats and "
            "no checkpoint holds: use uniform(rng, low, high)"
        )
    checked.compile(signature)
    routine = Routine(checked, checked.overloads[getattr(signature, "args", signature)].signature)
    routine.compile()
    return routine


def _refuse_wrong_result(role: str, found: Any) -> None:
    if role == "step":
        is_pair = isinstance(found, types.BaseTuple) and len(found) == 2
        if not is_pair or (found[0] == types.boolean and found[1] != types.boolean):
            raise UsageError(f"the compiled env's step gives {found}: return (reward, terminated)")
    elif found != types.none:
        raise UsageError(f"the compiled env's {role} gives {found}: fill its array, and give None")


def _draws_globally(function: Any) -> bool:
    used = _names_in(function.__code__)
    values = [function.__globals__.get(name) for name in used]
    for value in values + [cell.cell_contents for cell in function.__closure__ or ()]:
        if value is random or value is np.random or (value is np and "random" in used):
            return True
        if isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState):
            return True
    return False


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
