"""Modules and Adam against float64 torch."""

import copy
import pickle
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from guard_pages import guarded
from hypothesis import example, given
from hypothesis import strategies as st
from oracle import TOLERANCE, relative_error
from processes import TESTS, output_of
from twins import randomised, torch_twin

import trustclip as tc
from trustclip import nn


def as_layers(sizes, activation, dtype):
    layers = []
    for n_in, n_out in pairwise(sizes):
        layers += [
            nn.Linear(n_in, n_out, dtype=dtype),
            nn.Tanh() if activation == "tanh" else nn.ReLU(),
        ]
    return nn.Sequential(nn.Sequential(*layers[:1]), *layers[1:-1])


def flat_gradients(twin):
    return torch.cat([p.grad.t().flatten() for p in twin.parameters()])


@given(
    sizes=st.lists(st.integers(1, 150), min_size=2, max_size=5),
    n_rows=st.integers(1, 250),
    activation=st.sampled_from(["tanh", "relu"]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
@example(sizes=[4, 64, 64, 2], n_rows=256, activation="tanh", dtype=np.float32)
def test_networks_match_autograd(sizes, n_rows, activation, dtype):
    rng = np.random.default_rng(0)
    fused, layered = (
        randomised(nn.MLP(sizes, activation, dtype=dtype)),
        as_layers(sizes, activation, dtype),
    )
    layered.parameters[:] = fused.parameters
    x, grad = (rng.standard_normal((n_rows, n)).astype(dtype) for n in (sizes[0], sizes[-1]))
    twin, leaf = torch_twin(fused), torch.tensor(x).double().requires_grad_()
    expected = twin(leaf)
    expected.backward(torch.tensor(grad).double())
    for module in fused, layered:
        module.gradients[:] = np.nan  # backward must overwrite, not add
        assert relative_error(module.forward(x), expected) <= TOLERANCE[dtype]
        assert relative_error(module.backward(grad), leaf.grad) <= TOLERANCE[dtype]
        assert relative_error(module.gradients, flat_gradients(twin)) <= TOLERANCE[dtype]


def test_a_copy_still_reads_its_flat_buffer():
    network = nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 2))
    target, x = copy.deepcopy(network), np.ones((1, 3))
    np.testing.assert_array_equal(target.forward(x), network.forward(x))
    target.parameters[:] = 0
    assert not target.forward(x).any()
    assert network.forward(x).any()


def test_a_row_does_not_depend_on_its_batch():
    network = nn.MLP([5, 64, 70, 3], rng=0)
    x = np.random.default_rng(0).standard_normal((200, 5))
    np.testing.assert_array_equal(network.forward(x), [network.forward([row])[0] for row in x])


def test_every_count_of_rows_is_cut_into_tiles_that_give_the_same_bits():
    """Tiles have one row, four or six, and above twelve rows the first also packs the weights."""
    rng, mlp = np.random.default_rng(0), nn.MLP([3, 130, 67, 5], "relu")
    mlp.parameters[:] = rng.normal(size=mlp.parameters.shape)
    x, dy = (rng.normal(size=(21, width)).astype(np.float32) for width in (3, 5))
    outputs, grads = mlp.forward(x).copy(), mlp.backward(dy).copy()
    for n_rows in range(1, len(x)):
        np.testing.assert_array_equal(mlp.forward(x[:n_rows]), outputs[:n_rows])
        np.testing.assert_array_equal(mlp.backward(dy[:n_rows]), grads[:n_rows])


def test_tanh_is_accurate_from_tiny_to_saturated():
    network = nn.MLP([1, 1, 1])
    network.parameters[:] = [1, 0, 1, 0]
    x = np.geomspace(1e-20, 1e20, 999, dtype=np.float32) * np.resize([1, -1], 999)
    np.testing.assert_allclose(network.forward(x[:, None])[:, 0], np.tanh(x), rtol=1e-6)


@pytest.mark.parametrize("shape", [(4, 64), (64, 64), (64, 2), (520, 700), (701, 520)])
def test_weights_start_orthogonal(shape):
    layer = nn.Linear(*shape, gain=2.0, rng=0)
    np.testing.assert_allclose(np.linalg.svd(layer.weight, compute_uv=False), 2.0, rtol=1e-5)
    assert not layer.bias.any()


def test_adam_with_clipping_matches_torch():
    rng = np.random.default_rng(0)
    layer = nn.Linear(7, 5, rng=rng, dtype=np.float64)
    twin = torch.tensor(layer.parameters, requires_grad=True)
    ours, theirs = nn.Adam(layer, 0.01, epsilon=1e-5), torch.optim.Adam([twin], 0.01, eps=1e-5)
    for scale in [0.01, 1.0] * 10:
        layer.gradients[:] = rng.standard_normal(40) * scale
        twin.grad = torch.tensor(layer.gradients)
        assert ours.step(0.5) == pytest.approx(torch.nn.utils.clip_grad_norm_(twin, 0.5).item())
        theirs.step()
    assert relative_error(layer.parameters, twin) <= 1e-12
    layer.gradients[3] = np.nan
    with pytest.raises(FloatingPointError):
        ours.step()
    assert relative_error(layer.parameters, twin) <= 1e-12


@pytest.mark.parametrize("module", [nn.Linear(3, 3), nn.Tanh(), nn.ReLU()])
def test_misuse_is_refused(module):
    with pytest.raises(RuntimeError, match="forward"):
        module.backward(np.ones((2, 3)))
    module.forward(np.ones((2, 3)))
    with pytest.raises(ValueError, match="shape"):
        module.backward(np.ones((1, 3)))


@pytest.mark.slow
def test_the_kernels_are_right_without_avx_512():
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("on this processor, every other test runs without it")
    tests = [
        TESTS / "nn/test_nn.py",
        TESTS / "losses/test_losses.py",
        TESTS / "backends/test_convolution.py",
    ]
    chosen = "networks_match or (features_and and uint8) or (numpy and (every_loss or bad_input))"
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    assert "passed" in output_of(sys.executable, "-m", "pytest", *tests, "-k", chosen, **features)


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "gelu"])
def test_the_other_activations_match_autograd(activation):
    network, rng = randomised(nn.MLP([5, 300, 37, 3], activation)), np.random.default_rng(0)
    x, grad = 3 * rng.standard_normal((101, 5)), rng.standard_normal((101, 3))
    twin = torch_twin(network)
    (expected := twin(torch.tensor(x))).backward(torch.tensor(grad))
    assert relative_error(network.forward(x), expected) <= 1e-5
    network.backward(grad)
    assert relative_error(network.gradients, flat_gradients(twin)) <= 1e-5


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("sizes", [[1, 1], [3, 70, 9, 2], [17, 130, 64, 65]])
def test_the_kernels_stay_inside_their_arrays(sizes, before):
    network, rng = randomised(nn.MLP(sizes, "gelu")), np.random.default_rng(0)
    inside = copy.deepcopy(network)
    inside.parameters, inside.gradients = (guarded(network.parameters, before) for _ in "pg")
    optimizers = nn.Adam(network), nn.Adam(inside)
    optimizers[1].mean, optimizers[1].square = (guarded(optimizers[0].mean, before) for _ in "ms")
    for n_rows in 1, 5, 97:
        x, grad = (rng.standard_normal((n_rows, n), np.float32) for n in (sizes[0], sizes[-1]))
        expected = network.forward(x), network.backward(grad)
        inside._hidden, inside._workspace = (
            guarded(each, before) for each in (network._hidden, network._workspace)
        )
        found = inside.forward(guarded(x, before)), inside.backward(guarded(grad, before))
        np.testing.assert_equal(found, expected)
        assert optimizers[0].step() == optimizers[1].step()


def test_a_layer_shared_by_two_networks_is_trained_by_both():
    body, x = nn.Linear(3, 4, rng=0), np.ones((2, 3))
    networks = [nn.Sequential(body, nn.Tanh(), nn.Linear(4, n, rng=n)) for n in (1, 2)]
    optimizers = [nn.Adam(network, 0.01) for network in networks]
    for network, optimizer in zip(networks, optimizers, strict=True):
        before = body.parameters.copy()
        network.backward(network.forward(x))
        expected = before - 0.01 * np.sign(body.gradients)  # Adam's first step
        optimizer.step()
        np.testing.assert_allclose(body.parameters, expected, atol=1e-5)


@pytest.mark.parametrize("inner", [False, True])
def test_assigned_parameters_take_effect_or_are_refused(inner):
    network = nn.Sequential(nn.Sequential(layer := nn.Linear(2, 1)), nn.ReLU())
    target = layer if inner else network
    target.parameters = np.array([1.0, 2.0, 3.0])
    assert network.forward([[1, 1]]) == 6
    assert network.parameters.tolist() == layer.parameters.tolist() == [1, 2, 3]
    for name in "parameters", "gradients":
        with pytest.raises(ValueError, match=r"must have shape \(3,\)"):
            setattr(target, name, np.zeros(2, np.float32))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("fused", [False, True])
def test_a_copy_made_between_the_passes_trains_as_the_original(fused, duplicate):
    network = nn.MLP([3, 4, 2]) if fused else as_layers([3, 4, 2], "tanh", np.float32)
    grad, original = network.forward(np.ones((2, 3))), (network, nn.Adam(network))
    copied = duplicate(original)
    for module, optimizer in original, copied:
        module.backward(grad)
        optimizer.step()
    np.testing.assert_array_equal(*(m.forward(np.ones((1, 3))) for m, _ in (original, copied)))
    assert not np.shares_memory(network.parameters, copied[0].parameters)


def test_without_ortho_init_weights_start_as_torchs_do():
    weight, bias = tc.PPO("CartPole-v1", tc.PPOConfig(ortho_init=False)).core.policy.actor.layers()[
        1
    ]
    theirs = torch.nn.Linear(64, 64).weight.detach().numpy()
    assert (weight.max(), weight.std()) == pytest.approx((theirs.max(), theirs.std()), rel=0.05)
    assert 0.1 < np.abs(bias).max() <= 1 / 8
