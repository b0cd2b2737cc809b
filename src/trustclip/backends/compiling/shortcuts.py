"""Short ways to type and translate the commonest expressions. They mean what Numba's own do.

Most of a compile is Python that writes LLVM's instructions, at about 0.1 ms each. Numba writes
seventy for a loop over a range, and compiles a function for each `min`. Without this file,
a first run compiles for about a third longer.
"""

import operator
from functools import cache, partial
from typing import Any

from numba.core import cgutils, lowering, types

_CHOOSES_BY: dict[Any, Any] = {min: operator.lt, max: operator.gt}


def _is_min_or_max(function: Any, kinds: Any) -> bool:
    are_numbers = len(kinds) > 1 and all(isinstance(kind, types.Number) for kind in kinds)
    return are_numbers and getattr(function, "typing_key", None) in _CHOOSES_BY


@cache
def _signature(typing: Any, function: Any, kinds: Any) -> Any:
    """Numba would try all the overloads of `+` again at each use."""
    if _is_min_or_max(function, kinds):
        kinds = [*map(types.unliteral, kinds)]
        return typing.unify_types(*kinds)(*kinds)
    return typing.resolve_function_type(function, kinds, {})


def resolve_call(typing: Any, function: Any, kinds: Any, named: Any) -> Any:
    if isinstance(function, types.Function) and not named:
        return _signature(typing, function, tuple(kinds))
    return typing.resolve_function_type(function, kinds, named)


class Lower(lowering.Lower):
    """Writes LLVM's instructions, and leaves to Numba whatever has no shortcut."""

    def init(self) -> None:
        super().init()
        self._bounds: dict[Any, Any] = {}  # of each range whose step is 1

    def lower_expr(self, result: Any, expression: Any) -> Any:
        builder, op = self.builder, expression.op
        if op in ("pair_first", "pair_second"):
            return builder.extract_value(
                self.loadvar(expression.value.name), int(op == "pair_second")
            )
        if op == "getiter" and (bounds := self._bounds.get(self.loadvar(expression.value.name))):
            start, stop = bounds
            current, count = (cgutils.alloca_once(builder, start.type) for _ in range(2))
            builder.store(start, current)
            builder.store(builder.sub(stop, start), count)
            return cgutils.make_anonymous_struct(builder, [current, stop, start.type(1), count])
        if op == "iternext" and self.typeof(expression.value.name) == types.range_iter64_type:
            iterator = self.loadvar(expression.value.name)
            current, _, step, count = cgutils.unpack_tuple(builder, iterator, 4)
            value, left = builder.load(current), builder.load(count)
            builder.store(builder.add(value, step), current)
            builder.store(builder.sub(left, left.type(1), flags=["nsw"]), count)
            is_valid = builder.icmp_signed(">", left, left.type(0))
            return cgutils.make_anonymous_struct(builder, [value, is_valid])
        return super().lower_expr(result, expression)

    def lower_binop(self, result: Any, expression: Any, op: Any) -> Any:
        if op in (operator.pow, operator.ipow):  # a constant exponent has its own code
            return super().lower_binop(result, expression, op)
        context, signature = self.context, self.fndesc.calltypes[expression]
        function = context.typing_context.resolve_value_type(op)
        exact = _signature(context.typing_context, function, signature.args)
        operands = [*map(self._cast_var, (expression.lhs, expression.rhs), signature.args)]
        value = context.get_function(function, exact)(self.builder, operands)
        return context.cast(self.builder, value, signature.return_type, result)

    def _lower_call_normal(self, function: Any, call: Any, signature: Any) -> Any:
        builder, kinds, name = self.builder, signature.args, getattr(function, "typing_key", None)
        values = partial(self.fold_call_args, function, signature, call.args, call.vararg, call.kws)
        if _is_min_or_max(function, kinds):
            from numba.cpython.builtins import do_minmax  # a warm start does not load it

            return do_minmax(self.context, builder, kinds, values(), _CHOOSES_BY[name])
        if name is len and isinstance(kinds[0], types.Array) and kinds[0].ndim:
            shape = self.context.data_model_manager[kinds[0]].get(builder, *values(), "shape")
            return builder.extract_value(shape, 0)
        if name is range and len(kinds) < 3 and signature.return_type == types.range_state64_type:
            start, stop = [cgutils.intp_t(0), *values()][-2:]
            numbers = cgutils.make_anonymous_struct(builder, [start, stop, stop.type(1)])
            self._bounds[numbers] = start, stop
            return numbers
        return super()._lower_call_normal(function, call, signature)

    def lower_getitem(
        self, result: Any, expression: Any, array: Any, index: Any, signature: Any
    ) -> Any:
        if (entry := self._entry(array, index, signature)) is None:
            return super().lower_getitem(result, expression, array, index, signature)
        value = self.context.unpack_value(self.builder, signature.return_type, entry)
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if (entry := self._entry(array, index, signature)) is None:
            return super().lower_setitem(array, index, value, signature)
        given, dtype = signature.args[2], signature.args[0].dtype
        stored = self.context.cast(self.builder, self._cast_var(value, given), given, dtype)
        return self.context.pack_value(self.builder, dtype, stored, entry)

    def _entry(self, array: Any, index: Any, signature: Any) -> Any:
        """The address of array[index], if that is one number. Numba copies the array's struct."""
        context, builder, (kind, by) = self.context, self.builder, signature.args[:2]
        is_tuple = isinstance(by, types.BaseTuple)
        if not (isinstance(kind, types.Array) and kind.aligned and kind == self.typeof(array.name)):
            return None
        if (list(by) if is_tuple else [by]) != [types.intp] * kind.ndim:
            return None
        place, struct = self._cast_var(index, by), self.loadvar(array.name)
        member = partial(context.data_model_manager[kind].get, builder, struct)
        return cgutils.get_item_pointer2(
            context,
            builder,
            member("data"),
            cgutils.unpack_tuple(builder, member("shape")),
            () if kind.is_contig else cgutils.unpack_tuple(builder, member("strides")),
            kind.layout,
            cgutils.unpack_tuple(builder, place) if is_tuple else [place],
            wraparound=True,
            boundscheck=context.enable_boundscheck,
        )
