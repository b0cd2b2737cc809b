"""The kernels against NumPy in float64, for the platforms that are tested without torch."""

import sys

import numpy as np
import pytest
from guard_pages import guarded
from numpy.lib.stride_tricks import sliding_window_view

import trustclip as tc
from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.cpu.networks.convolution.passes import CnnBackward, CnnForward
from trustclip.backends.cpu.networks.convolution.plan import Features, Filters, Image, Plan

# A load that runs past the end of such an array crashes.
at_a_page_end = np.array if sys.platform == "win32" else guarded


def assert_close(found, expected, tolerance=1e-5):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("width", [2, 5, 64, 65, 1003])
def test_the_clipped_loss_and_its_gradient(width):
    rng, n_rows = np.random.default_rng(width), 37
    logits, actions = rng.standard_normal((n_rows, width), "f4"), rng.integers(width, size=n_rows)
    probs = np.exp(logits.astype(float))
    probs /= probs.sum(axis=1, keepdims=True)
    ratios, advantages = np.resize([0.5, 0.9, 1.1, 2], n_rows), rng.standard_normal(n_rows, "f4")
    old = np.log(probs[range(n_rows), actions] / ratios).astype("f4")
    plain, clipped = ratios * advantages, ratios.clip(0.8, 1.2) * advantages
    slopes = np.where(plain <= clipped, -plain / n_rows, 0)

    loss = tc.PPOClippedLoss()
    value = loss.forward(*map(at_a_page_end, (logits, actions, old, advantages)), 0.2)
    assert value == pytest.approx(-np.minimum(plain, clipped).mean(), abs=1e-6)
    assert_close(loss.backward(), slopes[:, None] * (np.eye(width)[actions] - probs))


def convolved(plan, parameters, images):
    """The features of images of the shape (rows, channels, height, width)."""
    layers = zip(plan.layers(parameters), plan.filters, plan.weight_shapes, strict=True)
    for (weight, bias), filters, shape in layers:
        padded = np.pad(images, [(0, 0)] * 2 + [(filters.padding,) * 2] * 2)
        patches = sliding_window_view(padded, shape[2:], axis=(2, 3))
        patches = patches[:, :, :: filters.stride, :: filters.stride]
        sums = np.einsum("rcyxhw,ochw->ryxo", patches, weight.reshape(shape)) + bias
        images = np.moveaxis(sums.clip(0), -1, 1)
    return images.reshape(len(images), -1)


def test_a_cnn_and_its_gradient():
    rng, n_rows = np.random.default_rng(0), 7
    filters = [Filters(16, (3, 3), 1, 1), Filters(32, (3, 3), 2, 1)]
    plan = Plan(Image([0], 7, 9, 3, 1 / 255), filters, Features(48, 0, 48))
    parameters = rng.standard_normal(plan.n_parameters, "f4") / 8
    pixels = rng.integers(0, 256, (n_rows, 7, 9, 3), np.uint8)
    grad, images = rng.standard_normal((n_rows, 48), "f4"), np.moveaxis(pixels, -1, 1) / 255

    inputs, team = at_a_page_end(pixels.reshape(n_rows, -1)), Team(1)
    forward = CnnForward(plan, parameters, inputs, np.arange(n_rows), np.empty_like(grad), team)
    backward = CnnBackward(forward, grad, np.empty_like(parameters))
    with team.awake(1):
        forward.run(n_rows)
        backward.run()
    assert_close(forward.outputs, convolved(plan, parameters, images))

    # Central differences, for some entries of each weight and bias.
    places = plan.layers(np.arange(plan.n_parameters))
    for entries in (rng.choice(each.ravel(), 8) for pair in places for each in pair):
        steps = 1e-7 * (np.arange(plan.n_parameters) == entries[:, None])
        changes = [
            convolved(plan, parameters + step, images) - convolved(plan, parameters - step, images)
            for step in steps
        ]
        assert_close(backward.gradients[entries], (changes * grad).sum(axis=(1, 2)) / 2e-7)
