"""`predict` as a graph: encode, normalise, run the actor, mask, choose, and decode."""

from functools import partial
from typing import Any

import numpy as np
import onnx

from trustclip.backends.cpu.moments import LIMIT
from trustclip.envs.spaces.actions import ActionCodec, holds_reals
from trustclip.envs.spaces.tree import Leaf
from trustclip.export.graph import BATCH, OPSET, Graph
from trustclip.policies.base import Policy
from trustclip.policies.compiled import CompiledPolicy


def to_onnx(policy: Policy, probabilities: bool = False, values: bool = False) -> onnx.ModelProto:
    """Takes each leaf of the observation, then a mask if training had one. Gives the action."""
    if values:
        policy.refuse_values_without_state()
    graph, size = Graph(), policy.encoder.size
    if policy.design.reads_sets:
        return _with_sets(graph, policy, probabilities, values)
    encoded = graph.join([_encoded(graph, policy, leaf) for leaf in policy.encoder.leaves])
    inputs = _normalised(graph, policy, encoded)
    mask = graph.input("action_mask", bool, [policy.codec.mask_size]) if policy.masked else None
    # The state is the earlier frames, and then the memory.
    n_kept, n_memories, memory = policy.input_size - size, policy.memory_size, ""
    if policy.critic_encoder:  # its critic stays behind
        n_memories -= policy.critic_memory_size
    if policy.remembers:
        state = graph.input("state", np.float32, [n_kept + n_memories])
        memory = graph.span(state, n_kept, n_memories)
        inputs = graph.join(
            [graph.cast(graph.span(state, 0, n_kept), policy.encoder.dtype), inputs]
        )

    if isinstance(policy, CompiledPolicy):
        features = policy.trunk.export(graph, inputs) if policy.trunk else inputs
        outputs, *memories = policy.actor_network.export(graph, features, memory)
        if not policy.critic_encoder:
            value, *critic_memories = policy.critic_network.export(graph, features, memory, values)
            memories += critic_memories
    else:
        outputs, value, *memories = _torch_network(graph, policy, inputs, memory, n_memories)
    _add_actions(graph, policy, outputs, mask, probabilities)
    if values:
        graph.output("value", value, np.float32, [])
    if policy.remembers:
        state = graph.join([graph.cast(graph.span(inputs, size, n_kept), np.float32), *memories])
        graph.output("next_state", state, np.float32, [n_kept + n_memories])
    return graph.model()


def _with_sets(graph: Graph, policy: Any, probabilities: bool, values: bool) -> onnx.ModelProto:
    from trustclip.export.sets import set_network

    encoded = partial(_encoded, graph, policy)
    outputs, value, mask = set_network(graph, policy, policy.name_of, encoded)
    _add_actions(graph, policy, outputs, mask, probabilities)
    if values:
        graph.output("value", value, np.float32, [])
    return graph.model()


def _encoded(graph: Graph, policy: Policy, leaf: Leaf) -> str:
    given = graph.input(policy.name_of(leaf), leaf.space.dtype, leaf.space.shape)
    flat = graph.reshape(given, [leaf.size])
    if leaf.choices:
        entries = [at for at, (_, count) in enumerate(leaf.choices) for _ in range(count)]
        values = np.concatenate([np.arange(first, first + count) for first, count in leaf.choices])
        flat = graph.op("Equal", graph.columns(graph.cast(flat, np.int64), entries), values)
    return graph.cast(flat, policy.encoder.dtype)


def _normalised(graph: Graph, policy: Policy, inputs: str) -> str:
    if (normalizer := policy.observation_normalizer) is None:
        return inputs
    shown = inputs
    if normalizer.is_constant.any():
        constants = normalizer.constants.astype(np.float32)
        shown = graph.op("Where", normalizer.is_constant, constants, inputs)
    # In float64, as in training: in float32, observations far from 0 would lose their digits.
    centred = graph.op("Sub", graph.cast(shown, np.float64), normalizer.mean)
    scaled = graph.cast(graph.op("Div", centred, normalizer.spread), np.float32)
    clipped = graph.op("Clip", scaled, np.float32(-LIMIT), np.float32(LIMIT))
    return graph.op("Where", normalizer.chosen, clipped, inputs)


def _add_actions(
    graph: Graph, policy: Policy, outputs: str, mask: str | None, probabilities: bool
) -> None:
    """Add an output for each leaf of the action and, if asked, one for the probabilities."""
    codec, chosen, shares = policy.codec, {}, []
    layout = policy.layout
    for part, place in enumerate(layout.places):
        own = _columns_of(graph, codec, part, outputs, place.outputs, layout.n_outputs)
        legal = None
        if mask and place.masks.start < place.masks.stop:
            legal = _columns_of(graph, codec, part, mask, place.masks, layout.mask_size)
        chosen[place.actions.start] = place.kind.export(graph, own, legal, place.width)
        if probabilities:
            shares.append(place.kind.export_probabilities(graph, own, legal, place.width))
    for leaf, columns in zip(codec.leaves, codec.columns, strict=True):
        stored = graph.join([chosen[at] for at in chosen if columns.start <= at < columns.stop])
        value = _decoded(graph, codec, leaf, columns, stored)
        graph.output(policy.name_of(leaf), value, leaf.space.dtype, leaf.space.shape)
    if probabilities:
        width = "outputs" if codec.pointer else layout.n_outputs
        graph.output("probabilities", graph.join(shares), np.float32, [width])


def _columns_of(
    graph: Graph, codec: ActionCodec, part: int, value: str, span: slice, size: int
) -> str:
    """A pointer may have any width, so the columns after its first are counted from the end."""
    if not codec.pointer or part < codec.pointer_part:
        return graph.columns(value, range(span.start, span.stop))
    start = span.start if part == codec.pointer_part else span.start - size
    return graph.span(value, start, (span.stop - size or 2**62) - start)


def _decoded(graph: Graph, codec: ActionCodec, leaf: Leaf, columns: slice, value: str) -> str:
    """A leaf's stored columns as the env takes them."""
    if not holds_reals(leaf):
        return graph.op("Add", value, np.array([first for first, _ in leaf.choices] or [0]))
    if codec.is_rescaled:
        stretched = graph.op("Mul", graph.cast(value, np.float64), codec.scales[columns])
        value = graph.op("Add", stretched, codec.centres[columns])
    low, high = leaf.space.low.ravel(), leaf.space.high.ravel()
    return graph.op("Min", graph.op("Max", graph.cast(value, low.dtype), low), high)


def _torch_network(graph: Graph, policy: Any, inputs: str, memory: str, width: int) -> list[str]:
    """Gives the outputs, the values, and any memory, of which only `width` columns are kept."""
    import torch

    from trustclip.policies.torch.network import Past

    class OneStep(torch.nn.Module):
        """The network, with tensors alone for its arguments and results."""

        def __init__(self) -> None:
            super().__init__()
            self.network = policy.network

        def forward(self, observations: torch.Tensor, memory: torch.Tensor | None = None) -> Any:
            if memory is None:
                return self.network(observations)[:2]
            whole = torch.nn.functional.pad(memory, (0, policy.memory_size - width))
            found = self.network(observations, past=Past(whole))
            return found.outputs, found.values, found.memory[:, :width]

    examples = [policy.as_tensor(np.zeros((2, policy.input_size), policy.encoder.dtype))]
    given = [graph.reshape(inputs, policy.input_shape)]
    if policy.memory_size:
        examples.append(torch.zeros(2, width, device=policy.device))
        given.append(memory)
    program: Any = torch.onnx.export(
        OneStep().eval(),
        tuple(examples),
        dynamic_shapes=({0: BATCH}, {0: torch.export.Dim.DYNAMIC})[: len(examples)],
        opset_version=OPSET,
        verbose=False,
    )
    return graph.splice(program.model_proto, *given)
