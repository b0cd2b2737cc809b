"""`predict` as a graph: encode, normalise, run the actor, mask, choose, and decode."""

import numpy as np
import onnx
from gymnasium import spaces

from trustclip.backends.cpu.moments import LIMIT
from trustclip.envs.spaces.tree import Leaf
from trustclip.errors import UsageError
from trustclip.export.graph import Graph
from trustclip.export.torch_network import torch_network
from trustclip.policies.base import Policy
from trustclip.policies.compiled import CompiledPolicy


def to_onnx(policy: Policy, probabilities: bool = False, values: bool = False) -> onnx.ModelProto:
    """Takes each leaf of the observation, then a mask if training had one. Gives the action."""
    if probabilities and policy.layout.n_reals:
        raise UsageError("continuous actions have no probabilities to export")
    if values:
        policy.refuse_values_without_state()
    graph, size = Graph(), policy.encoder.size
    inputs = _normalised(graph, policy, _encoded(graph, policy))
    mask = graph.input("action_mask", bool, [policy.codec.mask_size]) if policy.masked else None
    # The state is the earlier frames, and then the memory.
    n_kept, n_memories, memory = policy.input_size - size, policy.memory_size, ""
    if isinstance(policy, CompiledPolicy) and policy.critic_encoder:  # its critic stays behind
        n_memories = sum(layer.memory_size for layer in policy.actor_network.layers)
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
        outputs, value, *memories = torch_network(graph, policy, inputs, memory)
    shares = _actions(graph, policy, outputs, mask, probabilities)
    if probabilities:
        graph.output("probabilities", graph.join(shares), np.float32, [policy.layout.n_outputs])
    if values:
        graph.output("value", value, np.float32, [])
    if policy.remembers:
        state = graph.join([graph.cast(graph.span(inputs, size, n_kept), np.float32), *memories])
        graph.output("next_state", state, np.float32, [n_kept + n_memories])
    return graph.model()


def _leaf_name(stem: str, leaf: Leaf) -> str:
    return f"{stem}.{leaf.name}" if leaf.path else stem


def _encoded(graph: Graph, policy: Policy) -> str:
    pieces = []
    for leaf in policy.encoder.leaves:
        # With an index, the leaves are already under "observation" and "agent".
        name = leaf.name if policy.config.agent_index else _leaf_name("observation", leaf)
        given = graph.input(name, leaf.space.dtype, leaf.space.shape)
        flat = graph.reshape(given, [leaf.size])
        if leaf.choices:
            entries = [at for at, (_, count) in enumerate(leaf.choices) for _ in range(count)]
            values = np.concatenate(
                [np.arange(first, first + count) for first, count in leaf.choices]
            )
            flat = graph.op("Equal", graph.columns(graph.cast(flat, np.int64), entries), values)
        pieces.append(graph.cast(flat, policy.encoder.dtype))
    return graph.join(pieces)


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


def _actions(
    graph: Graph, policy: Policy, outputs: str, mask: str | None, probabilities: bool
) -> list[str]:
    """Add an output for each leaf of the action. Gives each part's probabilities, if asked."""
    codec, shares = policy.codec, []
    used = mask_used = column = 0

    def take(count: int) -> str:
        nonlocal used
        used += count
        return graph.columns(outputs, range(used - count, used))

    def best_legal(logits: str, count: int, groups: int = 1) -> str:
        nonlocal mask_used
        if mask is not None:
            legal = graph.columns(mask, range(mask_used, mask_used := mask_used + groups * count))
            logits = graph.op("Where", legal, logits, np.float32(-np.inf))
        grouped = graph.reshape(logits, [groups, count])
        if probabilities:
            shares.append(graph.reshape(graph.op("Softmax", grouped, axis=2), [groups * count]))
        return graph.op("ArgMax", grouped, axis=2, keepdims=0)

    def in_env_units(stored: str, columns: slice) -> str:
        if not codec.is_rescaled:
            return stored
        stretched = graph.op("Mul", graph.cast(stored, np.float64), codec.scales[columns])
        return graph.op("Add", stretched, codec.centres[columns])

    for leaf in codec.leaves:
        space, column = leaf.space, column + leaf.size
        if isinstance(space, spaces.Box) and not leaf.choices:
            value = in_env_units(take(leaf.size), slice(column - leaf.size, column))
            value = graph.op("Max", graph.cast(value, space.low.dtype), space.low.ravel())
            value = graph.op("Min", value, space.high.ravel())
        elif leaf.choices:
            value = graph.join([best_legal(take(count), count) for _, count in leaf.choices])
            value = graph.op("Add", value, np.array([first for first, _ in leaf.choices]))
        else:  # a bit is a choice between the logits 0 and its own
            doubled = graph.columns(take(leaf.size), [at // 2 for at in range(2 * leaf.size)])
            pairs = graph.op("Mul", doubled, np.tile(np.array([0, 1], np.float32), leaf.size))
            value = best_legal(pairs, 2, leaf.size)
            if probabilities:
                shares.append(graph.columns(shares.pop(), range(1, 2 * leaf.size, 2)))
        graph.output(_leaf_name("action", leaf), value, space.dtype, space.shape)
    return shares
