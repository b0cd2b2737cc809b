"""The CNN's kernels, against float64 autograd and between guard pages."""

import numpy as np
import pytest
import torch
from crowded import thread_count
from guard_pages import guarded
from torch.nn.functional import conv2d

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.cpu.networks.convolution.passes import CnnBackward, CnnForward
from trustclip.backends.cpu.networks.convolution.plan import Features, Filters, Image, Plan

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


def both_passes(plan, parameters, inputs, rows, grad, place=np.array, n_threads=1, spare_rows=0):
    """The features and the gradients. `place` is given every array that the kernels reach."""
    team, n_rows = Team(n_threads), len(rows)
    rows, grad = np.pad(rows, (0, spare_rows)), np.pad(grad, [(0, spare_rows), (0, 0)], "edge")
    forward = CnnForward(plan, parameters, inputs, rows, np.full_like(grad, np.nan), team)
    backward = CnnBackward(forward, grad, np.full_like(parameters, np.nan))
    for bundle in forward, backward:
        for name, value in vars(bundle).items():
            if isinstance(value, np.ndarray):
                setattr(bundle, name, place(value))
    with team.awake(n_threads):
        for n in len(rows), n_rows:  # the second time, every buffer has been used
            forward.run(n)
            backward.run()
    return forward.outputs[:n_rows], backward.gradients


@pytest.mark.parametrize(
    ("layers", "shape", "n_rows", "dtype", "gap"),
    [
        (LARGE, (4, 84, 84, 1), 9, np.uint8, 0),
        (LARGE, (2, 37, 51, 3), 23, np.float32, 5),
        (LARGE, (1, 36, 36, 1), 1, np.uint8, 0),
        (SMALL, (1, 10, 10, 4), 259, np.uint8, 0),
        (SMALL, (3, 5, 3, 1), 7, np.uint8, 0),
        (SMALL, (2, 7, 9, 3), 13, np.float32, 3),
        (SMALL, (1, 1, 1, 1), 5, np.uint8, 0),
        (ODD, (2, 6, 11, 5), 37, np.uint8, 1),
    ],
)
def test_features_and_gradients_equal_float64_autograd(layers, shape, n_rows, dtype, gap):
    plan, parameters, inputs, rows = random_case(layers, shape, n_rows, dtype, gap)
    grad = np.random.default_rng(1).normal(size=(n_rows, gap + 48)).astype(np.float32)
    found, gradients = both_passes(plan, parameters, inputs, rows, grad, guarded)
    again = both_passes(plan, parameters, inputs, rows, grad, lambda x: guarded(x, before=True))
    np.testing.assert_array_equal(again[1], gradients)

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


BATCHES = [(LARGE, (2, 44, 36, 1), 139), (SMALL, (1, 5, 7, 3), 300)]


@pytest.mark.parametrize(("layers", "shape", "n_rows"), BATCHES)
def test_a_row_gets_the_same_bits_in_any_batch(layers, shape, n_rows):
    plan, parameters, inputs, rows = random_case(layers, shape, n_rows, np.uint8)

    def features(chosen):
        forward = CnnForward(
            plan, parameters, inputs, chosen, np.zeros((len(chosen), 48), np.float32), Team(1)
        )
        forward.run(len(chosen))
        return forward.outputs

    whole = features(rows)
    for start, stop in (0, 1), (3, 10), (127, n_rows):
        np.testing.assert_array_equal(features(rows[start:stop]), whole[start:stop])


@pytest.mark.parametrize(("layers", "shape", "n_rows"), BATCHES)
def test_neither_threads_nor_a_longer_batch_before_change_a_bit(layers, shape, n_rows):
    grad = np.random.default_rng(1).normal(size=(n_rows, 48)).astype(np.float32)
    case = *random_case(layers, shape, n_rows, np.uint8), grad
    expected = both_passes(*case)
    for n_threads, spare_rows in (2, 0), (3, 150), (7, 1):
        with thread_count(n_threads):
            found = both_passes(*case, guarded, n_threads, spare_rows)
        np.testing.assert_equal(found, expected)


def test_a_nan_weight_shows():
    plan, parameters, inputs, rows = random_case(SMALL, (1, 4, 4, 2), 3, np.uint8)
    parameters[0], grad = np.nan, np.ones((3, 48), np.float32)
    assert np.isnan(both_passes(plan, parameters, inputs, rows, grad)[0]).all()
