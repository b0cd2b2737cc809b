"""A CNN's two passes over a batch, each cut into jobs for a team.

| job                    | a ticket                                                |
| convolutions, forward  | a block of rows                                         |
| dense layer, forward   | some of its outputs, for a group of rows                |
| dense layer, backward  | some of its inputs, for all the rows                    |
| convolutions, backward | a piece of the rows, which has a gradient of its own    |
| their sum              | some of the convolutions' weights, for all the pieces   |

The dense layer has nearly all the weights, and so its gradient is written only once. The shapes
alone fix the pieces, and no other cut changes the order of a sum. So threads change no bit.
"""

import math
from typing import Any

import numpy as np
from numba import typeof
from numba.core import types

from trustclip.backends.cpu.jit import inlined
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import FLAT, ROWS, Routine, Task
from trustclip.backends.cpu.loops.team import Job, Team
from trustclip.backends.cpu.networks.convolution.backward import (
    convolutions_backward,
    dense_backward,
    dense_bias,
)
from trustclip.backends.cpu.networks.convolution.forward import convolutions_forward, dense_forward
from trustclip.backends.cpu.networks.convolution.plan import Plan
from trustclip.backends.cpu.networks.convolution.product import PANEL
from trustclip.backends.cpu.networks.convolution.tables import Tables
from trustclip.backends.cpu.networks.sums import weighted_sum_routine
from trustclip.backends.tensors import Array, aligned_zeros

# What a ticket takes: of the dense layer's rows, panels and inputs, and of the weights in a sum.
_ROWS, _PANELS, _INPUTS, _WEIGHTS = 128, 2, 64, 4096
_SPAN = types.UniTuple(types.int64, 2)


def _new_rows(n_rows: int, width: int) -> Array:
    return aligned_zeros(n_rows * width, np.float32).reshape(n_rows, width)


class CnnForward(Bundle):
    """From inputs[rows[:n_rows]] to its own columns of `outputs`."""

    network: Array
    layers: Array
    offsets: Array
    parameters: Array
    inputs: Array
    rows: Array
    kept: Array
    outputs: Array
    workspaces: Array  # one for each thread
    n_rows: int
    block_rows: int
    n_parts: int  # of the dense layer's outputs
    convolutions_forward: Routine
    dense_forward: Routine
    jobs: list[Task]

    def __init__(
        self, plan: Plan, parameters: Array, inputs: Array, rows: Array, outputs: Array, team: Team
    ) -> None:
        self.tables, self.team = (tables := Tables(plan, len(rows))), team
        self.network, self.layers, self.offsets = tables.network, tables.layers, tables.offsets
        self.parameters, self.inputs, self.rows, self.outputs = parameters, inputs, rows, outputs
        self.kept = _new_rows(len(rows), plan.kept_size)
        self.workspaces = _new_rows(team.size, tables.workspace_size)
        self.block_rows = min(tables.block_rows, math.ceil(len(rows) / team.size))
        self.n_parts = math.ceil(plan.features.size / (_PANELS * PANEL))
        cnn, source = typeof(_cnn(self)), (typeof(inputs), typeof(rows))
        self.convolutions_forward = Routine.of(convolutions_forward, cnn, *source, ROWS, FLAT)
        self.dense_forward = Routine.of(dense_forward, cnn, ROWS, ROWS, _SPAN)
        self.jobs = []  # every field needs a value before a method is bound
        self.jobs = [
            Job(team, self._convolutions, math.ceil(len(rows) / self.block_rows)).run,
            Job(team, self._dense, math.ceil(len(rows) / _ROWS) * self.n_parts).run,
        ]

    @compiled
    def run(self, n_rows: int) -> None:
        self.n_rows = n_rows
        for job in range(len(self.jobs)):
            self.jobs[job]()

    @compiled
    def _convolutions(self, block: int, thread: int) -> None:
        first = block * self.block_rows
        rows = self.rows[first : min(first + self.block_rows, self.n_rows)]
        workspace = self.workspaces[thread]
        self.convolutions_forward(_cnn(self), self.inputs, rows, self.kept[first:], workspace)

    @compiled
    def _dense(self, ticket: int, thread: int) -> None:
        first, panel = ticket // self.n_parts * _ROWS, ticket % self.n_parts * _PANELS
        kept = self.kept[first : min(first + _ROWS, self.n_rows)]
        self.dense_forward(_cnn(self), kept, self.outputs[first:], (panel, panel + _PANELS))


class CnnBackward(Bundle):
    """From `grad_outputs` to `gradients`, for the rows of the forward pass before it."""

    forward: CnnForward
    grad_outputs: Array
    grad_sums: Array  # the dense layer's
    grad_kept: Array
    gradients: Array
    piece_rows: int
    of_pieces: Array  # for each, the gradients of the convolutions, which come first
    is_used: Array  # for each, 1 or 0
    dense_bias: Routine
    dense_backward: Routine
    convolutions_backward: Routine
    weighted_sum: Routine
    jobs: list[Task]

    def __init__(self, forward: CnnForward, grad_outputs: Array, gradients: Array) -> None:
        tables, team, cnn = forward.tables, forward.team, typeof(_cnn(forward))
        n_pieces = math.ceil(len(forward.rows) / tables.piece_rows)
        size = tables.plan.weight_starts[-1]  # of the convolutions' parameters
        self.forward, self.grad_outputs, self.gradients = forward, grad_outputs, gradients
        self.grad_sums = aligned_zeros(tables.dense_grad_size, np.float32)
        self.grad_kept, self.piece_rows = _new_rows(*forward.kept.shape), tables.piece_rows
        self.of_pieces, self.is_used = _new_rows(n_pieces, size), np.zeros(n_pieces)
        source = typeof(forward.inputs), typeof(forward.rows)
        self.dense_bias = Routine.of(dense_bias, cnn, ROWS, ROWS, FLAT, FLAT)
        self.dense_backward = Routine.of(dense_backward, cnn, ROWS, FLAT, ROWS, FLAT, FLAT, _SPAN)
        self.convolutions_backward = Routine.of(
            convolutions_backward, cnn, *source, ROWS, ROWS, FLAT, FLAT
        )
        self.weighted_sum, self.jobs = weighted_sum_routine(), []
        self.jobs = [
            Job(team, self._dense, math.ceil(tables.plan.sizes[-2] / _INPUTS)).run,
            Job(team, self._convolutions, n_pieces).run,
            Job(team, self._add_up, math.ceil(size / _WEIGHTS)).run,
        ]

    @compiled
    def run(self) -> None:
        forward = self.forward
        outputs = forward.outputs[: forward.n_rows]
        self.dense_bias(_cnn(forward), outputs, self.grad_outputs, self.grad_sums, self.gradients)
        for job in range(len(self.jobs)):
            self.jobs[job]()

    @compiled
    def _dense(self, ticket: int, thread: int) -> None:
        forward = self.forward
        self.dense_backward(
            _cnn(forward),
            forward.kept[: forward.n_rows],
            self.grad_sums,
            self.grad_kept,
            self.gradients,
            forward.workspaces[thread],
            (ticket * _INPUTS, (ticket + 1) * _INPUTS),
        )

    @compiled
    def _convolutions(self, piece: int, thread: int) -> None:
        forward, first = self.forward, piece * self.piece_rows
        self.is_used[piece] = first < forward.n_rows
        self.convolutions_backward(
            _cnn(forward),
            forward.inputs,
            forward.rows[first : min(first + self.piece_rows, forward.n_rows)],
            forward.kept[first:],
            self.grad_kept[first:],
            self.of_pieces[piece],
            forward.workspaces[thread],
        )

    @compiled
    def _add_up(self, ticket: int, thread: int) -> None:
        first = ticket * _WEIGHTS
        gradients = self.gradients[first : min(first + _WEIGHTS, self.of_pieces.shape[1])]
        self.weighted_sum(gradients, self.of_pieces, first, self.is_used)


@inlined
def _cnn(forward: CnnForward) -> Any:
    return forward.network, forward.layers, forward.offsets, forward.parameters
