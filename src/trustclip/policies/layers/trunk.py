"""What a CNN's actor and critic both read and train: its features, beside the other entries."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Routine, Task
from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.cpu.networks.convolution.passes import CnnBackward, CnnForward
from trustclip.backends.cpu.networks.convolution.plan import Features, Image
from trustclip.backends.cpu.networks.sums import weighted_sum_routine
from trustclip.backends.tensors import Array
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.nn.relevance import Rule
from trustclip.policies.layers.base import Batch, Layer, TorchBatch, new_rows
from trustclip.policies.layers.convolution import Cnn, ReadyCnn


class Trunk:
    """Each entry of the observation in turn: an image's features, or all of another's frames."""

    def __init__(
        self, name: str, encoder: ObservationEncoder, n_frames: int, ortho_init: bool
    ) -> None:
        is_alone = encoder.is_box
        self._sizes = encoder.sizes
        readies = [
            ReadyCnn.for_image(leaf.space.shape, is_alone) if is_image or is_alone else None
            for leaf, is_image in zip(encoder.leaves, encoder.is_image, strict=True)
        ]
        widths = [
            ready.n_features if ready else n_frames * size
            for ready, size in zip(readies, encoder.sizes, strict=True)
        ]
        *first_columns, self.n_features = accumulate(widths, initial=0)
        self.entries: list[Cnn | Array] = []
        """For each entry, its CNN, or its columns of the inputs."""
        self.plain_columns = np.zeros((2, 0), np.int64)
        """Those columns, and under each its column of the features."""
        for index, (ready, size) in enumerate(zip(readies, encoder.sizes, strict=True)):
            frames = sum(encoder.sizes[:index]) + encoder.size * np.arange(n_frames)
            if ready is None:
                self.entries.append(columns := np.add.outer(frames, np.arange(size)).ravel())
                pairs = columns, first_columns[index] + np.arange(len(columns))
                self.plain_columns = np.hstack([self.plain_columns, pairs])
                continue
            _, height, width, channels = ready.frame
            planes = np.add.outer(frames, np.arange(0, size, math.prod(ready.frame[1:]))).ravel()
            scale = 1 / 255 if encoder.is_image[index] else 1.0
            image = Image(planes.tolist(), height, width, channels, scale)
            features = Features(ready.n_features, first_columns[index], self.n_features)
            cnn_name = f"{name}.layers" if is_alone else f"{name}.entries.{index}.layers"
            self.entries.append(Cnn(cnn_name, image, ready, features, ortho_init))
        self.cnns = [entry for entry in self.entries if isinstance(entry, Cnn)]
        self.work = sum(sum(cnn.plan.work) for cnn in self.cnns)
        """The multiply-adds of a row's forward pass."""

    def torch_forward(self, batch: TorchBatch, inputs: Any) -> Any:
        import torch

        parts = inputs.reshape(inputs.shape[0], -1, sum(self._sizes)).split(self._sizes, dim=2)
        features = [
            entry.torch_forward(batch, part) if isinstance(entry, Cnn) else part.flatten(1)
            for entry, part in zip(self.entries, parts, strict=True)
        ]
        return torch.cat(features, dim=1)

    def export(self, graph: Any, inputs: str) -> Any:
        inputs = graph.cast(inputs, np.float32)
        return graph.join(
            [
                each.export(graph, inputs, "")[0]
                if isinstance(each, Cnn)
                else graph.columns(inputs, each)
                for each in self.entries
            ]
        )


class TrunkPasses(Bundle):
    """A trunk bound to a batch, whose rows or cells it reads where they lie: inputs[rows].

    `forward` fills `outputs`. `backward` follows both networks', which fill `grad_outputs`.
    """

    batch: Batch
    reads_grid: bool
    inputs: Array
    rows: Array
    plain_columns: Array
    outputs: Array
    grad_outputs: Array  # a flat one for each network. Their sum replaces the first
    is_trained_by: Array  # for each, 1 or 0
    weighted_sum: Routine
    forwards: list[Task]
    backwards: list[Task]

    def __init__(
        self,
        trunk: Trunk,
        batch: Batch,
        inputs: Array,
        gradients_of: Callable[[Layer], Array] | None = None,
        team: Team | None = None,
    ) -> None:
        """Without a home for each CNN's gradients, there is no backward pass.

        The passes are jobs for `team`, so it must not be busy with another while they run.
        """
        self.batch, self.reads_grid = batch, batch.memory.shape[1] > 0
        self.inputs, self.plain_columns = inputs, trunk.plain_columns
        rows = self.rows = np.arange(len(batch.cells))
        self.outputs = new_rows(len(rows), trunk.n_features)
        self.grad_outputs = new_rows(2, self.outputs.size if gradients_of else 0)
        self.is_trained_by, self.weighted_sum = np.zeros(2), weighted_sum_routine()
        self._of_cnns = {
            cnn: CnnForward(cnn.plan, cnn.parameters, inputs, rows, self.outputs, team or Team(1))
            for cnn in trunk.cnns
        }
        self.forwards = [forward.run for forward in self._of_cnns.values()]
        self.backwards = [
            CnnBackward(forward, self._grad(0), gradients_of(cnn)).run
            for cnn, forward in self._of_cnns.items()
            if gradients_of
        ]

    def _grad(self, network: int) -> Array:
        grad: Array = self.grad_outputs[network].reshape(self.outputs.shape)
        return grad

    def grad_for_a_network(self) -> Array:
        """Where one more network is to put its gradient by the features."""
        network = np.count_nonzero(self.is_trained_by)
        self.is_trained_by[network] = 1
        return self._grad(int(network))

    def relevance(self, relevance: Array, rule: Rule) -> Array:
        """Share the relevance of the first rows' features among their inputs."""
        by_input = np.zeros((len(relevance), self.inputs.shape[1]))
        sources, targets = self.plain_columns
        by_input[:, sources] = relevance[:, targets]
        for cnn, forward in self._of_cnns.items():
            by_input += cnn.relevance(forward, relevance, rule)
        return by_input

    @compiled
    def forward(self) -> None:
        batch = self.batch
        n_rows = batch.n_steps * batch.n_sequences if self.reads_grid else batch.n_rows
        for cnn in range(len(self.forwards)):
            self.forwards[cnn](n_rows)
        columns = self.plain_columns
        for row in range(n_rows):
            for at in range(columns.shape[1]):
                self.outputs[row, columns[1, at]] = self.inputs[self.rows[row], columns[0, at]]

    @compiled
    def backward(self) -> None:
        self.weighted_sum(self.grad_outputs[0], self.grad_outputs, 0, self.is_trained_by)
        for cnn in range(len(self.backwards)):
            self.backwards[cnn]()
