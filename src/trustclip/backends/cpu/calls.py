"""Calls compiled functions through their addresses.

A kernel that captured them instead could not be cached on disk, and would compile them again.
"""

from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic


def address_of(compiled: Any) -> int:
    """The entry of one of a dispatcher's `overloads`. Keep that alive while this is in use."""
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def caller(result: Any) -> Any:
    """An intrinsic `call(address, arguments)` that passes on exceptions. Types must match."""

    def call(_: Any, address: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kinds, convention = list(arguments), context.call_conv
            function_type = convention.get_function_type(result, kinds)
            pointer = builder.inttoptr(values[0], function_type.as_pointer())
            unpacked = cgutils.unpack_tuple(builder, values[1])
            status, value = convention.call_function(builder, pointer, result, kinds, unpacked)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return value

        return result(address, arguments), emit

    return intrinsic(call)


call = caller(types.none)
