"""The shuffle against NumPy's, which stored runs were made with."""

import numpy as np
import pytest

from trustclip.backends.cpu.shuffling import shuffle_rows


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 5, 255, 256, 257, 70_000])
def test_the_order_and_the_generators_state_are_numpys(length):
    ours, theirs = (np.random.default_rng(length) for _ in range(2))
    for _ in range(2):
        rows = np.arange(3 * length, dtype=np.int64).reshape(3, length)
        expected = theirs.permuted(rows, axis=1)
        shuffle_rows(rows, ours)
        np.testing.assert_array_equal(rows, expected)
        assert ours.bit_generator.state == theirs.bit_generator.state
        # As a resume does, so the second turn shows that the kernel reads the new state.
        ours.bit_generator.state = theirs.bit_generator.state = np.random.PCG64(7).state
