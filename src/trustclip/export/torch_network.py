"""A torch policy as part of a graph."""

from typing import Any

import numpy as np

from trustclip.export.graph import BATCH, OPSET, Graph


def torch_network(graph: Graph, policy: Any, inputs: str, memory: str, width: int) -> list[str]:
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
