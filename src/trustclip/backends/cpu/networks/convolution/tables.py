"""The tables of offsets that a CNN's kernels follow, for a batch of a given size.

a thread's workspace    | a block's images | dz | some weights, transposed | dx, as in `kept` |
"""

import math
from itertools import accumulate

import numpy as np

from trustclip.backends.cpu.networks.convolution.plan import Plan
from trustclip.backends.cpu.networks.convolution.product import PANEL, TILE_PANELS
from trustclip.backends.tensors import Array

# The convolutions take a block of rows at a time, whose images stay in the cache.
_VALUES_IN_A_BLOCK = 2**17
# Each piece of a batch has its own gradient, which is written out and read back. That costs little
# once the piece has used each weight this many times.
_USES_OF_A_WEIGHT = 512
_MOST_PIECES = 64


def _whole_numbers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


LAYER = np.dtype(
    _whole_numbers("n_pixels", "patch_size", "n_panels")  # of one row's output
    + _whole_numbers("weight", "bias")  # where they start in the parameters
    + _whole_numbers("output", "output_size")  # its place in a row of `kept`
    # Where its tables start. For each pixel of a block: its patch's corner in the inputs, and its
    # place in the outputs. For each entry of a patch: its distance from the corner.
    + _whole_numbers("corners", "places", "patch")
    # The gradient by its sums is (panels, pixels of a block, PANEL). The table finds its channels.
    + _whole_numbers("grad_stride", "grad_channels")
    + _whole_numbers("lines")  # a table of the multiples of PANEL
)
NETWORK = np.dtype(
    _whole_numbers("block_rows", "image_size")
    # An image is read in runs of values, by two tables: from its row, to inside its border.
    + _whole_numbers("n_runs", "run_length", "run_sources", "run_targets")
    + _whole_numbers("grad_sums", "transposed", "grad_kept")  # their places in a workspace
    + [("scale", np.float32)],
    align=True,
)


class Tables:
    """The kernels take `network`, `layers` and `offsets`. The dense layer's block is the batch."""

    def __init__(self, plan: Plan, n_rows: int) -> None:
        self.plan, self._tables = plan, list[Array]()
        fewest_rows = _USES_OF_A_WEIGHT * plan.weight_starts[-1] / sum(plan.work[:-1])
        self.piece_rows = 1 << math.ceil(math.log2(max(fewest_rows, n_rows / _MOST_PIECES, 1)))
        """The convolutions' gradient is a sum over pieces of this many rows."""
        in_cache = max(_VALUES_IN_A_BLOCK // max(plan.sizes), 1)
        self.block_rows = min(1 << in_cache.bit_length() - 1, self.piece_rows)

        *convolutions, dense = range(len(plan.filters))
        layers = [self._layer(index, self.block_rows) for index in convolutions]
        self.layers = np.array([*layers, self._layer(dense, n_rows)])
        *grad_sizes, self.dense_grad_size = self.layers["n_panels"] * self.layers["grad_stride"]
        images = self.block_rows * plan.sizes[0]
        *starts, self.workspace_size = accumulate(
            [
                images + -images % PANEL,
                max(grad_sizes),
                TILE_PANELS * PANEL * max(self.layers["n_panels"]) * PANEL,
                self.block_rows * plan.kept_size,
            ]
        )
        self.network = self._network()
        self.network["grad_sums"], self.network["transposed"], self.network["grad_kept"] = starts
        self.offsets = np.concatenate(self._tables)
        plan.tables.add(self)

    def _add(self, table: Array) -> int:
        """Gives its start in `offsets`."""
        self._tables.append(table.ravel())
        return sum(map(len, self._tables[:-1]))

    def _network(self) -> Array:
        plan, image, network = self.plan, self.plan.image, np.zeros(1, NETWORK)
        n_lines = image.height if plan.borders[0] else 1  # without a border, a plane is one run
        length = image.height * image.width * image.channels // n_lines
        sources = np.add.outer(image.plane_starts, np.arange(n_lines) * length)
        network["block_rows"], network["image_size"] = self.block_rows, plan.sizes[0]
        network["n_runs"], network["run_length"] = sources.size, length
        network["run_sources"], network["scale"] = self._add(sources), image.scale
        network["run_targets"] = self._add(plan.inside(0)[:, :n_lines, 0, 0])
        return network

    def _layer(self, index: int, n_rows: int) -> Array:
        plan, add, layer = self.plan, self._add, np.zeros((), LAYER)
        n_channels, rows = plan.filters[index].n_channels, np.arange(n_rows)[:, None]
        corners, patch = plan.patches(index)
        layer["n_pixels"], layer["patch_size"] = len(corners), len(patch)
        layer["n_panels"], layer["weight"] = n_channels // PANEL, plan.weight_starts[index]
        layer["bias"] = layer["weight"] + len(patch) * n_channels
        layer["output"], layer["output_size"] = plan.kept_starts[index], plan.sizes[index + 1]
        layer["corners"] = add(rows * (plan.kept_size if index else plan.sizes[0]) + corners)
        if index == len(plan.filters) - 1:
            layer["places"] = add(rows * plan.features.row_size + plan.features.first_column)
        else:
            layer["places"] = add(rows * plan.kept_size + plan.inside(index + 1)[..., 0].ravel())
        layer["patch"], layer["grad_stride"] = add(patch), (n_rows * len(corners) | 1) * PANEL
        panel, lane = np.divmod(np.arange(n_channels), PANEL)
        layer["grad_channels"] = add(panel * layer["grad_stride"] + lane)
        layer["lines"] = add(PANEL * np.arange(max(n_rows * len(corners), len(patch))))
        return layer
