"""`predict` as a graph: encode, normalise, run the actor, mask, choose, and decode."""

from typing import Any

import numpy as np
import onnx
from gymnasium import spaces

from trustclip.agent.ppo import PPO
from trustclip.envs.normalize import LIMIT
from trustclip.envs.spaces import Leaf
from trustclip.export.graph import BATCH, OPSET, Graph
from trustclip.policies.mlp import MlpPolicy
from trustclip.policies.model import Model


def to_onnx(agent: PPO) -> onnx.ModelProto:
    """Takes each leaf of the observation, then a mask if training had one. Gives the action."""
    model, graph = agent._model, Graph()
    inputs = _normalised(graph, model, _encoded(graph, model))
    if isinstance(model.policy, MlpPolicy):
        outputs = _mlp(graph, model.policy, inputs)
    else:
        outputs = graph.splice(_torch_actor(model), graph.reshape(inputs, model.encoder.shape))
    _actions(graph, model, outputs)
    return graph.model()


def _leaf_name(stem: str, leaf: Leaf) -> str:
    return f"{stem}.{leaf.name}" if leaf.path else stem


def _encoded(graph: Graph, model: Model) -> str:
    pieces = []
    for leaf in model.encoder.leaves:
        given = graph.input(_leaf_name("observation", leaf), leaf.space.dtype, leaf.space.shape)
        flat = graph.reshape(given, [leaf.size])
        if leaf.choices:
            entries = [at for at, (_, count) in enumerate(leaf.choices) for _ in range(count)]
            values = np.concatenate(
                [np.arange(first, first + count) for first, count in leaf.choices]
            )
            flat = graph.op("Equal", graph.columns(graph.cast(flat, np.int64), entries), values)
        pieces.append(graph.cast(flat, model.encoder.dtype))
    return graph.join(pieces)


def _normalised(graph: Graph, model: Model, inputs: str) -> str:
    if (normalizer := model.observation_normalizer) is None:
        return inputs
    # In float64, as in training: in float32, observations far from 0 would lose their digits.
    centred = graph.op("Sub", graph.cast(inputs, np.float64), normalizer.mean)
    scaled = graph.cast(graph.op("Div", centred, normalizer.spread), np.float32)
    clipped = graph.op("Clip", scaled, np.float32(-LIMIT), np.float32(LIMIT))
    return graph.op("Where", normalizer.chosen, clipped, inputs)


def _mlp(graph: Graph, policy: MlpPolicy, value: str) -> str:
    for index, (weight, bias) in enumerate(policy.actor.layers()):
        value = graph.op(policy.actor.activation.capitalize(), value) if index else value
        value = graph.op("Gemm", value, weight, bias)
    return value


def _torch_actor(model: Model) -> onnx.ModelProto:
    import torch

    policy: Any = model.policy

    class Actor(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = policy.network

        def forward(self, observations: torch.Tensor) -> Any:
            return self.network(observations)[0]

    example = torch.tensor(
        np.zeros((2, *model.encoder.shape), model.encoder.dtype), device=policy.device
    )
    program: Any = torch.onnx.export(
        Actor().eval(), (example,), dynamic_shapes=({0: BATCH},), opset_version=OPSET, verbose=False
    )
    proto: onnx.ModelProto = program.model_proto
    return proto


def _actions(graph: Graph, model: Model, outputs: str) -> None:
    mask = graph.input("action_mask", bool, [model.codec.mask_size]) if model.masked else None
    used = mask_used = 0

    def take(count: int) -> str:
        nonlocal used
        used += count
        return graph.columns(outputs, range(used - count, used))

    def best_legal(logits: str, count: int, groups: int = 1) -> str:
        nonlocal mask_used
        if mask is not None:
            legal = graph.columns(mask, range(mask_used, mask_used := mask_used + groups * count))
            logits = graph.op("Where", legal, logits, np.float32(-np.inf))
        return graph.op("ArgMax", graph.reshape(logits, [groups, count]), axis=2, keepdims=0)

    for leaf in model.codec.leaves:
        space = leaf.space
        if isinstance(space, spaces.Box) and not leaf.choices:
            value = graph.op("Max", graph.cast(take(leaf.size), space.low.dtype), space.low.ravel())
            value = graph.op("Min", value, space.high.ravel())
        elif leaf.choices:
            value = graph.join([best_legal(take(count), count) for _, count in leaf.choices])
            value = graph.op("Add", value, np.array([first for first, _ in leaf.choices]))
        else:  # a bit is a choice between the logits 0 and its own
            doubled = graph.columns(take(leaf.size), [at // 2 for at in range(2 * leaf.size)])
            pairs = graph.op("Mul", doubled, np.tile(np.array([0, 1], np.float32), leaf.size))
            value = best_legal(pairs, 2, leaf.size)
        graph.output(_leaf_name("action", leaf), value, space.dtype, space.shape)
