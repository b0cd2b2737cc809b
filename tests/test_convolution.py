"""The CNN's kernels, against float64 autograd and between guard pages."""

import numpy as np
import pytest
import torch
from guard_pages import guarded
from torch.nn.functional import conv2d

from trustclip.backends.cpu.convolution.passes import cnn_backward, cnn_forward
from trustclip.backends.cpu.convolution.plan import GROUP_ROWS, Features, Filters, Image, Plan

LARGE = [Filters(32, (8, 8), 4), Filters(64, (4, 4), 2), Filters(64, (3, 3))]
SMALL = [Filters(16, (3, 3), 1, 1), Filters(32, (3, 3), 2, 1)]
ODD = [Filters(48, (2, 3), 2, 2), Filters(16, (3, 1)), Filters(80, (1, 2), 1, 1)]


def random_case(layers, shape, n_rows, dtype, gap=0):
    """`shape` is (planes, height, width, channels). `gap` columns precede planes and features."""
    rng, size = np.random.default_rng(0), int(np.prod(shape[1:]))
    image = Image([gap + (gap + size) * at for at in range(shape[0])], *shape[1:], 1 / 255)
    plan = Plan(image, layers, Features(48, gap, 48 + gap))
    parameters = np.zeros(plan.n_parameters, np.float32)
    for weight, bias in plan.layers(parameters):
        weight[...] = rng.normal(0, (2 * bias.size / weight.size) ** 0.5, weight.shape)
        bias[...] = rng.normal(0, 0.1, bias.shape)
    inputs = rng.integers(0, 256, (n_rows + 2, shape[0] * (gap + size))).astype(dtype)
    return plan, parameters, inputs, np.r_[n_rows + 1, 0, 1 + rng.permutation(n_rows)][:n_rows]


def both_passes(plan, parameters, inputs, rows, grad, place=np.array):
    outputs = np.full((len(rows), plan.features.row_size), np.nan, np.float32)
    kept, workspace = plan.new_kept(len(rows)), plan.new_workspace(len(rows))
    shared = [*map(place, (*plan.tables, parameters, inputs, rows, kept, outputs, workspace))]
    gradients = place(np.full_like(parameters, np.nan))
    for _ in range(2):  # the second time, every buffer has been used
        cnn_forward(*shared)
        cnn_backward(*shared, place(grad), gradients)
    return shared[-3], shared[-2], gradients


@pytest.mark.parametrize(
    ("layers", "shape", "n_rows", "dtype", "gap"),
    [
        (LARGE, (4, 84, 84, 1), 9, np.uint8, 0),
        (LARGE, (2, 37, 51, 3), 23, np.float32, 5),
        (LARGE, (1, 36, 36, 1), 1, np.uint8, 0),
        (SMALL, (1, 10, 10, 4), 2 * GROUP_ROWS + 3, np.uint8, 0),
        (SMALL, (3, 5, 3, 1), 7, np.uint8, 0),
        (SMALL, (2, 7, 9, 3), 13, np.float32, 3),
        (SMALL, (1, 1, 1, 1), 5, np.uint8, 0),
        (ODD, (2, 6, 11, 5), 37, np.uint8, 1),
    ],
)
def test_features_and_gradients_equal_float64_autograd(layers, shape, n_rows, dtype, gap):
    plan, parameters, inputs, rows = random_case(layers, shape, n_rows, dtype, gap)
    grad = np.random.default_rng(1).normal(size=(n_rows, gap + 48)).astype(np.float32)
    _, found, gradients = both_passes(plan, parameters, inputs, rows, grad, guarded)
    again = both_passes(plan, parameters, inputs, rows, grad, lambda x: guarded(x, before=True))
    np.testing.assert_array_equal(again[2], gradients)

    planes = inputs[rows].reshape(n_rows, shape[0], -1)[..., gap:].reshape(n_rows, *shape)
    values, leaves = torch.tensor(planes).double().movedim(-1, 2).flatten(1, 2) / 255, []
    for pair, filters, size in zip(
        plan.layers(parameters), plan.filters, plan.weight_shapes, strict=True
    ):
        weight, bias = (torch.tensor(each).double().requires_grad_() for each in pair)
        values = conv2d(values, weight.reshape(size), bias, filters.stride, filters.padding).relu()
        leaves += [weight, bias]
    np.testing.assert_allclose(found[:, gap:], values.flatten(1).detach(), atol=5e-6, rtol=1e-5)
    assert np.isnan(found[:, :gap]).all()
    expected = torch.autograd.grad(values.flatten(1), leaves, torch.tensor(grad[:, gap:]).double())
    ours = [each for pair in plan.layers(gradients) for each in pair]
    for own, right in zip(ours, expected, strict=True):
        assert right.abs().max() > 0
        np.testing.assert_allclose(own, right, atol=1e-5 * right.abs().max())


@pytest.mark.parametrize(("layers", "shape"), [(LARGE, (2, 44, 36, 1)), (SMALL, (1, 5, 7, 3))])
def test_a_row_gets_the_same_bits_in_any_batch(layers, shape):
    plan, parameters, inputs, rows = random_case(layers, shape, GROUP_ROWS + 11, np.uint8)

    def features(chosen):
        outputs = np.zeros((len(chosen), 48), np.float32)
        kept, workspace = guarded(plan.new_kept(GROUP_ROWS)), guarded(plan.new_workspace(0))
        cnn_forward(*plan.tables, parameters, inputs, chosen, kept, outputs, workspace)
        return outputs

    whole = features(rows)
    for start, stop in (0, 1), (3, 10), (GROUP_ROWS - 1, len(rows)):
        np.testing.assert_array_equal(features(rows[start:stop]), whole[start:stop])


def test_no_rows_have_no_gradient_and_a_nan_weight_shows():
    plan, parameters, inputs, rows = random_case(SMALL, (1, 4, 4, 2), 3, np.uint8)
    grad = np.ones((3, 48), np.float32)
    assert not both_passes(plan, parameters, inputs, rows[:0], grad[:0])[2].any()
    parameters[0] = np.nan
    assert np.isnan(both_passes(plan, parameters, inputs, rows, grad)[1]).all()
