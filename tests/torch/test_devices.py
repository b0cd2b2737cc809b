"""What a device would be asked to do, found without one: its types, its waits and its bytes."""

import contextlib
from collections import Counter
from types import SimpleNamespace

import oracle
import pytest
import torch
from oracle import ppo_inputs, relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy_envs import FindTheSquare

import trustclip as tc
from trustclip import backends
from trustclip.backends import on_device
from trustclip.backends.ops import ELEMENTWISE_OPS, EXTRAS_OPS, OPERANDS, RowExtras
from trustclip.torch import linear_log_probs_and_entropy, linear_ppo_clipped_loss, ppo_clipped_loss
from trustclip.torch.arguments import Options

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def operators_run_in_the_open(monkeypatch):
    """Under a dispatch mode they would be registered operators, whose insides it cannot see."""
    monkeypatch.setattr("trustclip.torch.registration.is_in_torch_dispatch_mode", lambda: False)


@pytest.mark.parametrize(
    ("device", "has_triton", "expected"),
    [
        ("cpu", True, "cpu"),
        ("cuda", False, "plain"),
        ("mps", True, "plain"),
        ("xpu", True, "plain"),
    ],
)
def test_a_device_without_kernels_gets_the_plain_backend(monkeypatch, device, has_triton, expected):
    monkeypatch.setattr(backends, "_has_triton", lambda: has_triton)
    tensor = SimpleNamespace(is_cpu=device == "cpu", is_cuda=device == "cuda")
    assert backends.backend_for(tensor).name == expected


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        results = function(*arguments, **options or {})
        for each in tree_leaves(results):
            # The options are packed on the host, whatever the device.
            if torch.is_tensor(each) and each.shape != (len(Options._fields),):
                assert each.dtype != torch.float64, function
        return results


@pytest.fixture
def like_mps(monkeypatch):
    """A context in which CPU tensors go to the plain backend, and cannot be float64."""
    monkeypatch.setattr(on_device, "WITHOUT_FLOAT64", {"cpu"})
    for module in "torch.kernels", "losses.base", "ppo.torch.learner":
        monkeypatch.setattr(f"trustclip.{module}.backend_for", lambda _: tc.get_backend("plain"))
    return NoFloat64()


@pytest.mark.parametrize("width", [2, 65, 262_144])
@pytest.mark.parametrize("spread", [0.01, 30.0, 1e4])
def test_without_float64_the_losses_keep_their_accuracy(like_mps, width, spread):
    inputs = ppo_inputs(3 if width > 1000 else 33, width, spread=spread)
    logits, actions, old, advantages = map(torch.tensor, inputs)
    for loss, reference, arguments in [
        (tc.PPOClippedLoss(), oracle.ppo, (logits, actions.float(), old, advantages, 0.2)),
        (tc.PolicyGradientLoss(), oracle.policy_gradient, (logits, actions, advantages)),
        (tc.CrossEntropyLoss(), oracle.cross_entropy, (logits, actions)),
        (tc.DQNLoss(), oracle.dqn, (logits, actions, advantages)),
        (tc.MSELoss(), oracle.mse, (old, advantages)),
    ]:
        with like_mps:
            value = loss.forward(*arguments)
        arrays = [each if type(each) is float else each.numpy() for each in arguments]
        expected_value, expected_gradient = oracle.differentiate(reference, *arrays)
        assert value == pytest.approx(expected_value, rel=1e-5, abs=1e-5)
        assert relative_error(loss.backward(), expected_gradient) <= 1e-5


def test_without_float64_ratios_of_one_are_exact_and_those_on_a_bound_are_kept(like_mps):
    logits, actions, _, advantages = map(torch.tensor, ppo_inputs(40, 300, spread=50.0))
    on_bounds = torch.tensor([0.5 / 1.25, 0.5 / 0.75], dtype=torch.float64).log().float()
    loss = tc.PPOClippedLoss()
    with like_mps:
        loss.forward(logits, actions, tc.log_probs(logits, actions), advantages, 0.2)
        assert loss.stats.approx_kl == 0
        loss.forward(torch.zeros(2, 2), actions[:2] * 0, on_bounds, torch.tensor([1.0, -1]), 0.25)
        assert loss.backward()[:, 1].tolist() == pytest.approx([1.25 / 4, -0.75 / 4])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_without_float64_the_torch_functions_match_autograd(like_mps, reduction):
    logits, actions, old, advantages = map(torch.tensor, ppo_inputs(32, 70))
    mask, exact = torch.arange(32) % 5 != 0, logits.double().requires_grad_()
    options = {
        "mask": mask, "ref_log_probs": old, "kl_coef": 0.1, "entropy_coef": 0.05,
        "temperature": 0.9, "reduction": reduction, "return_stats": "all",
    }  # fmt: skip
    new, entropy = oracle.log_probs_and_entropy(exact, actions, 0.9)
    terms = oracle.clipped_terms(new, old, advantages) + 0.1 * oracle.kl_estimate(new, old)
    total = (terms - 0.05 * entropy)[mask].sum() / (mask.sum() if reduction == "mean" else 1)
    (expected,) = torch.autograd.grad(total, exact)
    logits.requires_grad_()
    for function, layer in (ppo_clipped_loss, ()), (linear_ppo_clipped_loss, (torch.eye(70),)):
        with like_mps:
            loss, _ = function(logits, *layer, actions, old, advantages, **options)
            (found,) = torch.autograd.grad(loss.sum(), logits)
        assert relative_error(found, expected) <= 1e-5


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", FindTheSquare])
def test_without_float64_a_torch_policy_takes_the_same_steps(request, env):
    def weights_after_training(context):
        torch.manual_seed(0)
        size = {"CartPole-v1": 4, "Pendulum-v1": 3}.get(env)
        module = size and torch.nn.Sequential(torch.nn.Linear(size, 8), torch.nn.Tanh())
        module = module or torch.nn.Sequential(torch.nn.LazyConv2d(2, 3, 3), torch.nn.Flatten())
        agent = tc.PPO(env, tc.PPOConfig(n_steps=32, batch_size=16, n_epochs=2), policy=module)
        before = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
        with context:
            agent.learn(64)
        return torch.nn.utils.parameters_to_vector(module.parameters()).detach() - before

    expected = weights_after_training(contextlib.nullcontext())
    found = weights_after_training(request.getfixturevalue("like_mps"))
    assert relative_error(found, expected) <= 1e-3


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has it")
def test_mps_is_a_setting_and_its_absence_is_named():
    with pytest.raises(ValueError, match="torch finds no device mps"):
        tc.PPO(FindTheSquare, tc.PPOConfig(device="mps"), policy=torch.nn.Flatten())


N_ROWS, HIDDEN, WIDTH = 8192, 4096, 151_937


class Card(TorchDispatchMode):
    """Meta tensors hold no values, so asking for one raises, unless it is counted here."""

    def __init__(self):
        super().__init__()
        self.waits, self.traffic, self.launches, self.buffers = 0, Counter(), [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, first = options or {}, arguments[0]
        if (
            function is aten._to_copy.default
            and options.get("device", first.device) != first.device
        ):
            # MPS reads the source of a non-blocking copy late, when it may have been freed.
            assert not options.get("non_blocking")
            self.waits += 1
            if first.is_meta:
                return torch.ones(first.shape, dtype=first.dtype)
        if function is aten.nonzero.default and first.is_meta:
            self.waits += 1
            return first.new_empty(len(first), 1, dtype=torch.int64)
        if function is aten.addmm.dtype_out:
            result = options["out"]
        else:
            result = function(*arguments, **options)
        if torch.is_tensor(result) and result.ndim == 2 and not function.is_view:
            self._count(function, result, options)
        return result

    def _count(self, function, result, options):
        kind = "weight" if result.shape == (WIDTH, HIDDEN) else "logits"
        if kind == "logits" and result.shape[1] < WIDTH:
            return
        if "empty" in function.__name__:
            self.buffers.append(kind)
        else:
            is_read = "addmm" in function.__name__ and options.get("beta", 1) != 0
            self.traffic[kind] += result.nbytes * (1 + is_read)


@pytest.fixture
def card(monkeypatch):
    pytest.importorskip("triton")
    card = Card()
    monkeypatch.setattr("trustclip.torch.kernels.backend_for", lambda _: tc.get_backend("cuda"))
    monkeypatch.setattr("trustclip.backends.cuda.backend._is_in_reach", lambda _: True)
    monkeypatch.setattr(
        "trustclip.backends.cuda.backend._launch", lambda *launch: card.launches.append(launch)
    )
    for module in "registration", "one_pass":
        monkeypatch.setattr(f"trustclip.torch.{module}.is_plain", lambda _: True)
    return card


def layer_on_the_card(n_rows):
    hidden = torch.empty(n_rows, HIDDEN, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight = hidden.new_empty(WIDTH, HIDDEN).requires_grad_()
    return hidden, weight, hidden.new_empty(n_rows, dtype=torch.int64)


@pytest.mark.parametrize("masked", [False, True])
def test_on_cuda_only_the_mask_is_waited_for_and_only_once(card, masked):
    hidden, weight, actions = layer_on_the_card(5 * N_ROWS)
    rows, mask = actions.float(), actions.bool() if masked else None
    with card:
        loss, _ = linear_ppo_clipped_loss(
            hidden, weight, actions, rows, rows, mask=mask, return_stats="all"
        )
        loss.backward()
        assert (len(card.launches), card.waits) == (2 * 5, masked)
        linear_log_probs_and_entropy(hidden, weight, actions, mask=mask)[0].sum().backward()
    assert card.waits == 2 * masked + 1  # that backward asks which rows have a gradient


@pytest.mark.parametrize(("n_chunks", "bytes_a_weight"), [(1, 2), (2, 4 + 8), (4, 4 + 3 * 8)])
def test_on_cuda_the_bytes_are_those_that_the_docs_give(card, n_chunks, bytes_a_weight):
    hidden, weight, actions = layer_on_the_card(n_chunks * N_ROWS)
    advantages = actions.float()
    with card:
        linear_ppo_clipped_loss(hidden, weight, actions, None, advantages, softcap=30.0)
    assert card.traffic["weight"] == bytes_a_weight * WIDTH * HIDDEN
    # Outside the kernels, only the product touches the logits: the cap has no pass of its own.
    assert card.traffic["logits"] == n_chunks * N_ROWS * WIDTH * 2
    assert sorted(card.buffers) == ["logits", "weight"]
    for _, logits, _, gradient, *_, extras in card.launches:
        assert (logits.stride(0) % 16, extras.softcap) == (0, 30)
        assert gradient is None or gradient is logits


def test_the_plain_backend_never_waits():
    logits = torch.empty(2, 5, 70, device="meta")[:, :-1]
    rows, backend = logits.new_empty(8), tc.get_backend("plain")
    table = backend.rl_rows(tc.RowOp.LogProbs, logits, rows).table
    with Card() as card:
        for op, names in OPERANDS.items():
            operands = [rows if op in ELEMENTWISE_OPS else logits, *[rows] * (len(names) - 1)]
            extras = RowExtras(rows, rows, rows, softcap=3.0) if op in EXTRAS_OPS else None
            assert backend.rl_rows(op, *operands, table=table, extras=extras).means.is_meta
    assert card.waits == 0
