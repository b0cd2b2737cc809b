"""The network of a policy that reads sets, as a graph that takes any number of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trustclip.envs.checks import MASK
from trustclip.envs.spaces.tree import Leaf
from trustclip.export.graph import OPSET, Graph, Shape
from trustclip.policies.torch.attention import Seen
from trustclip.policies.torch.sets import SetPolicy, rows_of


class _Network(torch.nn.Module):
    """From the plain entries, after a column that is not read, and from each padded set."""

    def __init__(self, policy: SetPolicy) -> None:
        super().__init__()
        self.network = policy.network
        self._leaves = [leaf for leaf, _ in policy.encoder.sets]

    def forward(self, plain: torch.Tensor, sets: list[torch.Tensor]) -> Any:
        rows = [*map(rows_of, self._leaves, sets)]
        return self.network.read([Seen(plain[:, 1:], rows)], is_padded=True)[:2]


def set_network(
    graph: Graph,
    policy: SetPolicy,
    name_of: Callable[[Leaf], str],
    encoded: Callable[[Leaf], str],
) -> tuple[str, str, str | None]:
    """Adds the model's inputs. Gives the network's outputs and values, and any mask."""
    codec, plain, given = policy.codec, [], {}
    for leaf in policy.encoder.leaves:
        if leaf.n_rows:
            dtype = (leaf.space.feature_space if leaf.is_sequence else leaf.space).dtype
            shape: Shape = f"rows of {name_of(leaf)}", *leaf.row_shape
            given[leaf.path] = graph.input(name_of(leaf), dtype, shape)
        elif codec.pointer and leaf.path[:1] == (MASK,):
            graph.input(name_of(leaf), leaf.space.dtype, [f"entries of {name_of(leaf)}"])
        else:
            plain.append(encoded(leaf))
    mask_size = "actions" if codec.pointer else codec.mask_size
    mask = graph.input("action_mask", bool, [mask_size]) if policy.masked else None

    sets, examples = [], []
    for at, (leaf, _) in enumerate(policy.encoder.sets):
        fewest: Any = np.ones(1, np.int64)
        if mask and codec.pointer and leaf.path == codec.pointer.rows.path:
            n_others = np.array([codec.mask_size - leaf.n_rows], np.int64)
            fewest = graph.op("Sub", _length(graph, mask), n_others)
        sets.append(_padded(graph, leaf, given[leaf.path], fewest))
        examples.append(torch.ones(2, 3 + at, leaf.size // leaf.n_rows, device=policy.device))
    # ONNX has no joining of nothing, and some runtimes have no empty tensors.
    batch = graph.op("Shape", [*sets, *plain][0], end=1)
    unread = graph.op("ConstantOfShape", graph.op("Concat", batch, np.ones(1, np.int64), axis=0))
    example = torch.zeros(2, 1 + len(policy.views[0].plain), device=policy.device)
    free = torch.export.Dim.DYNAMIC
    program: Any = torch.onnx.export(
        _Network(policy).eval(),
        (example, examples),
        dynamic_shapes=({0: free}, [{0: free, 1: free}] * len(sets)),
        opset_version=OPSET,
        verbose=False,
    )
    outputs, values = graph.splice(program.model_proto, graph.join([unread, *plain]), *sets)
    return outputs, values, mask


def _length(graph: Graph, batch: str) -> str:
    return graph.op("Shape", batch, start=1, end=2)


def _padded(graph: Graph, leaf: Leaf, given: str, fewest: Any) -> str:
    """A set as the encoder would write it, with room for at least `fewest` rows."""
    flat = graph.op("Reshape", given, np.array([0, 0, leaf.row_size], np.int64))
    rows, zero = graph.cast(flat, np.float32), np.zeros(1, np.int64)
    if leaf.is_sequence:
        rows = graph.op("Pad", rows, np.array([0, 0, 0, 0, 0, 1], np.int64), np.float32(1))
    missing = graph.op("Max", graph.op("Sub", fewest, _length(graph, rows)), zero)
    return graph.op("Pad", rows, graph.op("Concat", np.zeros(4, np.int64), missing, zero, axis=0))
