"""Every kind of tile of the matrix product, through an MLP's passes, against float64 NumPy."""

import platform
import sys
from itertools import pairwise

import numpy as np
import pytest
from guard_pages import guarded
from processes import output_of

from trustclip.backends.cpu.networks import dense
from trustclip.backends.cpu.networks.activations import TANH

# Around each width of a tile, and each depth at which a product is cut, on any processor.
SIZES = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 49, 63, 64, 65, 96, 100, 257]


def passes(parameters, widths, x, dy):
    """(outputs, gradients, gradients by the inputs). A read past any array's end crashes."""
    parameters, x, dy = map(guarded, (parameters, x, dy))
    y, gradients, dx = (guarded(np.full_like(each, np.nan)) for each in (dy, parameters, x))
    hidden = guarded(dense.new_hidden(widths, TANH, len(x), np.float32))
    workspace = guarded(dense.new_workspace(widths, np.float32))
    dense.mlp_forward(parameters, widths, TANH, x, hidden, y)
    dense.mlp_backward(parameters, widths, TANH, x, hidden, dy, gradients, dx, workspace)
    return y, gradients, dx


def by_numpy(layers, x, dy):
    """A layer is its weight, with its bias as one more row."""
    first, second = (np.float64(each) for each in layers)
    ones = np.ones((len(x), 1))
    hidden = np.tanh(np.hstack([x, ones]) @ first)
    dz = dy @ second[:-1].T * (1 - hidden**2)
    gradients = np.hstack([x, ones]).T @ dz, np.hstack([hidden, ones]).T @ dy
    outputs = np.hstack([hidden, ones]) @ second
    return outputs, np.concatenate(gradients, axis=None), dz @ first[:-1].T


@pytest.mark.parametrize("width", SIZES)
def test_a_network_matches_numpy_and_a_row_does_not_depend_on_its_batch(width):
    rng = np.random.default_rng(width)
    for n_rows, n_inputs, n_outputs in zip(
        *(rng.permutation(SIZES) for _ in range(3)), strict=True
    ):
        widths = np.array([n_inputs, width, n_outputs], np.int64)
        layers = [np.float32(rng.normal(0, a**-0.5, (a + 1, b))) for a, b in pairwise(widths)]
        x, dy = (rng.standard_normal((n_rows, n), np.float32) for n in (n_inputs, n_outputs))
        parameters = np.concatenate(layers, axis=None)

        found = passes(parameters, widths, x, dy)
        for ours, expected in zip(found, by_numpy(layers, x, dy), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-5 * max(1, abs(expected).max()))
        alone, _, _ = passes(parameters, widths, x[-1:], dy[-1:])
        np.testing.assert_array_equal(alone, found[0][-1:])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="ARM has no masks to take away")
def test_the_products_are_right_without_masked_loads():
    """SSE takes the paths that ARM does."""
    command = sys.executable, "-m", "pytest", __file__, "-k", "matches_numpy"
    assert "passed" in output_of(*command, NUMBA_CPU_NAME="generic")
