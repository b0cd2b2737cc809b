"""Adds up the gradients of a batch's parts in a fixed order, whichever threads computed them."""

from numba.core import types

from trustclip.backends.cpu.jit import kernel
from trustclip.backends.cpu.loops.calls import FLAT, ROWS, Routine
from trustclip.backends.cpu.vectors.memory import address, load_like, store, zeros
from trustclip.backends.tensors import Array

RUN = 64


@kernel
def _weighted_sum(target: Array, rows: Array, first: int, weights: Array) -> None:
    """target = weights @ rows[:, first:], in the order of the rows. A weight of 0 skips its row."""
    for at in range(0, len(target), RUN):
        sums, count = zeros(address(target), RUN), len(target) - at
        for row in range(len(rows)):
            if weights[row]:
                sums += weights[row] * load_like(sums, address(rows[row]) + (first + at), count)
        store(address(target) + at, sums, count)


def weighted_sum_routine() -> Routine:
    return Routine.of(_weighted_sum, FLAT, ROWS, types.int64, types.float64[::1])
