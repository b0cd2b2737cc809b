"""A policy's networks as parts of a graph."""

from typing import Any

import numpy as np

from trustclip.backends.cpu.activations import LEAK
from trustclip.export.graph import BATCH, OPSET, Graph
from trustclip.nn import MLP
from trustclip.nn.lstm import LSTM
from trustclip.policies.compiled import MlpPolicy


def built_in_networks(
    graph: Graph, policy: MlpPolicy, inputs: str, memory: str, values: bool
) -> list[str]:
    """The outputs, the value if it is wanted, and the pieces of the next memory."""
    results, memories = [], {}
    for network in policy.actor, policy.critic:
        (front, column), features = policy.front_of(network), inputs
        if isinstance(front, LSTM):
            if column not in memories:
                memories[column] = _lstm(
                    graph, front, inputs, graph.span(memory, column, 2 * front.size)
                )
            features = memories[column][0]
        if network is policy.critic and not values:
            results.append("")
        else:
            features = _mlp(graph, front, inputs) if isinstance(front, MLP) else features
            results.append(_mlp(graph, network, features))
    return [*results, *(piece for pair in memories.values() for piece in pair)]


def _lstm(graph: Graph, layer: LSTM, inputs: str, memory: str) -> tuple[str, str]:
    size, (for_inputs, for_memory) = layer.size, layer.layers()
    from_memory = graph.op("Gemm", graph.span(memory, 0, size), *for_memory)
    gates = graph.op("Add", graph.op("Gemm", inputs, *for_inputs), from_memory)
    i, f, g, o = (
        graph.op(squash, graph.span(gates, block * size, size))
        for block, squash in enumerate(["Sigmoid", "Sigmoid", "Tanh", "Sigmoid"])
    )
    c = graph.op("Add", graph.op("Mul", f, graph.span(memory, size, size)), graph.op("Mul", i, g))
    return graph.op("Mul", o, graph.op("Tanh", c)), c


def _mlp(graph: Graph, network: MLP, value: str) -> str:
    for index, (weight, bias) in enumerate(network.layers()):
        value = _activated(graph, network.activation, value) if index else value
        value = graph.op("Gemm", value, weight, bias)
    return value


def _activated(graph: Graph, activation: str, value: str) -> str:
    if activation == "leaky_relu":
        return graph.op("LeakyRelu", value, alpha=LEAK)
    if activation != "gelu":
        return graph.op(activation.capitalize(), value)
    erf = graph.op("Erf", graph.op("Mul", value, np.float32(0.5**0.5)))
    return graph.op(
        "Mul", graph.op("Mul", value, np.float32(0.5)), graph.op("Add", erf, np.float32(1))
    )


def torch_network(graph: Graph, policy: Any, inputs: str, memory: str) -> list[str]:
    import torch

    from trustclip.policies.torch.network import Past

    class OneStep(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = policy.network

        def forward(self, observations: torch.Tensor, memory: torch.Tensor | None = None) -> Any:
            found = self.network(observations, past=None if memory is None else Past(memory))
            return (found.outputs, found.values, found.memory)[: 2 if memory is None else 3]

    examples = [policy.as_tensor(np.zeros((2, policy.input_size), policy.encoder.dtype))]
    given = [graph.reshape(inputs, policy.input_shape)]
    if policy.memory_size:
        examples.append(torch.zeros(2, policy.memory_size, device=policy.device))
        given.append(memory)
    program: Any = torch.onnx.export(
        OneStep().eval(),
        tuple(examples),
        dynamic_shapes=({0: BATCH}, {0: torch.export.Dim.DYNAMIC})[: len(examples)],
        opset_version=OPSET,
        verbose=False,
    )
    return graph.splice(program.model_proto, *given)
