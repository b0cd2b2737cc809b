"""A small builder of ONNX graphs."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET, _IR_VERSION = 18, 8  # the oldest that go together, so that old runtimes load the model
BATCH = "batch"
Shape: TypeAlias = Sequence[int | str]
"""After the batch's axis. A name stands for any size."""


def element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    """Values are known by name. An operand that is not a name becomes a constant."""

    def __init__(self) -> None:
        self._graph = helper.make_graph([], "trustclip", [], [])

    def _describe(self, name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, element_type(dtype), [BATCH, *shape])

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._graph.input.append(self._describe(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Shape) -> None:
        result = self.cast(value, dtype)
        if len(sizes := [size for size in shape if not isinstance(size, str)]) == len(shape):
            result = self.reshape(result, sizes)
        self._graph.node.append(helper.make_node("Identity", [result], [name]))
        self._graph.output.append(self._describe(name, dtype, shape))

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
        return name

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        name = f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(
            helper.make_node(kind, [*map(self._name, operands)], [name], **attributes)
        )
        return name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.op("Cast", value, to=element_type(dtype))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, np.array([-1, *shape], np.int64))

    def columns(self, value: str, indices: Sequence[int]) -> str:
        return self.op("Gather", value, np.array(indices, np.int64), axis=1)

    def span(self, value: str, start: int, size: int) -> str:
        return self.op("Slice", value, *np.array([[start], [start + size], [1]], np.int64))

    def join(self, values: Sequence[str]) -> str:
        return self.op("Concat", *values, axis=1)

    def splice(self, model: onnx.ModelProto, *values: str) -> list[str]:
        """The outputs of another model on these inputs."""
        inner = onnx.compose.add_prefix(model, "policy/").graph
        for value, given in zip(values, inner.input, strict=True):
            self._graph.node.append(helper.make_node("Identity", [value], [given.name]))
        self._graph.node.extend(inner.node)
        self._graph.initializer.extend(inner.initializer)
        return [str(each.name) for each in inner.output]

    def model(self) -> onnx.ModelProto:
        model = helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="trustclip",
            producer_version=version("trustclip"),
        )
        onnx.checker.check_model(model)
        return model
