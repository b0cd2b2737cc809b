"""A torch policy as part of a graph."""

from typing import Any

import numpy as np

from trustclip.export.graph import BATCH, OPSET, Graph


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
