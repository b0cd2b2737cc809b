"""What our compiler translates in its own way means what it does in Python."""

import gc
import itertools

import numpy as np
import pytest
from numba.core.errors import TypingError

from trustclip.backends.cpu.jit import kernel


@kernel
def visit(start, stop, step):
    trace, numbers = 0, range(start, stop)
    for a in range(stop):
        trace = 3 * trace + a
    for _ in range(2):
        for b in numbers:
            trace = 2 * trace + b
    for c in range(start, stop, step):
        trace = 2 * trace + c
        if c == 1:
            break
    for place, d in enumerate(range(start, stop)):
        trace += place * d
    return trace + len(numbers)


def test_loops_over_ranges():
    for bounds in itertools.product((-2, 0, 3), (-3, 0, 4), (-2, 1, 3)):
        assert visit(*bounds) == visit.py_func(*bounds)


@kernel
def extremes(a, b, whole):
    return min(a, b), max(a, b), min(a, whole, 2), max(whole, -1)


def test_min_and_max_keep_their_first_argument_against_nan():
    for values in itertools.product((np.nan, -1.5, 3.0), (np.nan, 0.5), (-4, 7)):
        np.testing.assert_array_equal(extremes(*values), extremes.py_func(*values))


@kernel
def move(grid, flags, row, column):
    grid[row, column] = grid[column, row] + len(grid) + 0.75
    grid[0][-1] += grid[-1, 0]
    flags[row] = flags[column] or grid[row, 1] > 5


@pytest.mark.parametrize("view", [np.copy, np.transpose, lambda grid: grid[::-1, 1:]])
def test_entries_of_arrays_in_any_layout_and_from_either_end(view):
    for place in itertools.product((0, 2, -1), (1, -3)):
        ours, theirs = ((view(np.arange(20).reshape(4, 5)), np.arange(4) == 1) for _ in range(2))
        move(*ours, *place)
        move.py_func(*theirs, *place)
        assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]


@pytest.mark.parametrize("was_collecting", [True, False])
def test_the_garbage_collector_is_left_as_it_was(was_collecting):
    (gc.enable if was_collecting else gc.disable)()
    try:
        with pytest.raises(TypingError):
            kernel(lambda x: x.missing)(1)
        assert gc.isenabled() == was_collecting
    finally:
        gc.enable()
