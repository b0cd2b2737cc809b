"""trustclip.torch, on the CPU backend and on the Triton kernels."""

import math

import numpy as np
import oracle
import pytest
import torch
from conftest import Target
from oracle import ppo_inputs, relative_error
from torch.fx.experimental.proxy_tensor import make_fx

import trustclip as tc
from trustclip.torch import log_probs_and_entropy, operators, ppo_clipped_loss

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter runs on NumPy


@pytest.fixture(params=["torch", "cuda"])
def target(request, monkeypatch):
    target = Target(request.param)
    monkeypatch.setattr(operators, "backend_for", lambda tensor: target.backend)
    return target


def tensors(n_rows, width, dtype=np.float64, device="cpu"):
    logits, *rows = (torch.tensor(x, device=device) for x in ppo_inputs(n_rows, width, dtype))
    return logits.requires_grad_(), *rows


def gradient(value, logits):
    return torch.autograd.grad(value, logits, retain_graph=True)[0]


def test_defaults_equal_the_class_which_also_trains_a_network(target):
    logits, *rows = tensors(20, 7, device=target.device)
    loss = tc.PPOClippedLoss(target.backend)
    value = ppo_clipped_loss(logits, *rows)
    assert value.item() == pytest.approx(loss.forward(logits, *rows, 0.2), abs=1e-14)
    (logits * 1).backward(loss.backward())
    assert relative_error(logits.grad, gradient(value, logits)) <= 1e-14


@pytest.mark.parametrize("width", [6, 130])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option_matches_autograd(target, width, dtype, reduction):
    logits, actions, old, advantages = tensors(48, width, dtype, target.device)
    mask = torch.arange(48, device=target.device) % 5 != 0
    weights = torch.linspace(0.1, 2, 48, device=target.device)
    found = ppo_clipped_loss(
        logits.view(2, 3, 8, width),
        *(rows.view(2, 3, 8) for rows in (actions, old, advantages)),
        0.1,
        clip_epsilon_high=0.3,
        dual_clip=1.5,
        entropy_coef=0.05,
        temperature=0.9,
        mask=mask.view(2, 3, 8).long(),
        weights=weights.view(2, 3, 8),
        reduction=reduction,
    )
    exact = logits.detach().double().requires_grad_()
    log_probs, entropy = oracle.log_probs_and_entropy(exact, actions, 0.9)
    terms = oracle.clipped_terms(log_probs, old.double(), advantages.double(), 0.1, 0.3, 1.5)
    terms = (terms - 0.05 * entropy) * weights * mask
    expected = {"none": terms.view(2, 3, 8), "sum": terms.sum(), "mean": terms.sum() / mask.sum()}
    assert found.dtype == logits.dtype
    assert relative_error(found, expected[reduction]) <= oracle.TOLERANCE[dtype]
    gradients = (
        gradient(found.sin().sum(), logits),
        gradient(expected[reduction].sin().sum(), exact),
    )
    assert relative_error(*gradients) <= oracle.TOLERANCE[dtype]


@pytest.mark.parametrize("width", [4, 70])
def test_gradcheck(width):
    logits, actions, old, advantages = tensors(12, width)
    assert torch.autograd.gradcheck(lambda x: log_probs_and_entropy(x, actions, 0.7), logits)
    assert torch.autograd.gradcheck(
        lambda x: ppo_clipped_loss(x, actions, old, advantages, entropy_coef=0.1), logits
    )


def test_opcheck():
    logits, actions, old, advantages = tensors(8, 5, np.float32)
    options = torch.tensor([0.2, 0.3, 3.0, 0.01, 0.7], dtype=torch.float64)
    table = operators.log_probs_and_entropy(logits, actions, options)[2]
    for operator, arguments in [
        (operators.log_probs_and_entropy, (logits, actions, options)),
        (operators.ppo_terms, (logits, actions, old, advantages, None, None, options)),
        (operators.ppo_terms, (logits, actions, old, advantages, old < -1, advantages, options)),
        (operators.logits_gradient, (logits.detach(), actions, old, advantages, table, options)),
    ]:
        assert set(torch.library.opcheck(operator.registered, arguments).values()) == {"SUCCESS"}


def test_compiles_as_one_graph_and_not_again_for_each_scheduled_value():
    logits, actions, old, advantages = tensors(16, 9, np.float32)

    def objective(x, epsilon, coef):
        loss = ppo_clipped_loss(
            x, actions, old, advantages, epsilon, entropy_coef=coef, mask=old < -2
        )
        return loss + log_probs_and_entropy(x, actions, temperature=0.5)[1].mean()

    compiled = torch.compile(objective, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=3):
        for epsilon in np.linspace(0.3, 0.05, 6).tolist():
            found, expected = (f(logits, epsilon, epsilon / 7) for f in (compiled, objective))
            assert relative_error(found, expected) <= 1e-6
            assert relative_error(gradient(found, logits), gradient(expected, logits)) <= 1e-6


def test_a_tracer_sees_the_operators_and_a_second_derivative_is_refused():
    logits, *rows = tensors(8, 5)
    graph = make_fx(lambda x: gradient(ppo_clipped_loss(x, *rows), x))(logits)
    assert (
        relative_error(graph(logits * 2), gradient(ppo_clipped_loss(y := logits * 2, *rows), y))
        == 0
    )
    (first,) = torch.autograd.grad(ppo_clipped_loss(logits, *rows), logits, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.square().sum().backward()


def test_autocast():
    features, actions, old, advantages = tensors(16, 9, np.float32)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = features @ torch.eye(9)
        loss = ppo_clipped_loss(logits, actions, old, advantages)
    assert (logits.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    expected = oracle.ppo(logits.double(), actions, old, advantages, 0.2)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-6)
    assert relative_error(gradient(loss, features), gradient(expected, features)) <= 2**-8


def test_the_same_bfloat16_logits_give_ratio_one_and_carry_the_temperature(target):
    logits, actions, _, advantages = tensors(2, 151_936, np.float32, target.device)
    halves = (logits.detach() * 4).bfloat16().requires_grad_()
    old, entropy = log_probs_and_entropy(halves, actions, temperature=0.6)
    assert old.dtype == entropy.dtype == torch.float32
    terms = ppo_clipped_loss(halves, actions, old, advantages, temperature=0.6, reduction="none")
    assert terms.tolist() == (-advantages).tolist()
    exact = halves.detach().double().requires_grad_()
    expected = -(oracle.log_probs_and_entropy(exact, actions, 0.6)[0] * advantages).sum()
    assert relative_error(gradient(terms.sum(), halves), gradient(expected, exact)) <= 2**-7


@pytest.mark.parametrize("width", [5, 100])
def test_shifted_logits_are_read_in_place_and_shared_with_a_second_loss(target, width):
    whole, actions, old, advantages = tensors(3 * 21, width, device=target.device)
    before = whole.detach().clone()
    logits = whole.view(3, 21, width)[:, :-1]
    rows = [each.view(3, 21)[:, :-1] for each in (actions, old, advantages)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = ppo_clipped_loss(logits, *rows)
    wide = [x for x in saved if x.shape[-1:] == (width,) and x.ndim > 1]
    assert [x.data_ptr() for x in wide] == [whole.data_ptr()]
    assert sum(x.numel() for x in saved) - logits.numel() <= 11 * 60
    second = logits.square().mean()
    expected = oracle.ppo(logits, *rows, 0.2) + second
    assert relative_error(gradient(found + second, whole), gradient(expected, whole)) <= 1e-12
    assert torch.equal(whole, before)


def test_offsets_are_64_bit(target):
    """Two rows that lie 2**31 elements apart. The pages between them are never touched."""
    if target.name == "cuda" and target.device == "cpu":
        pytest.skip("the interpreter copies whole storages")
    storage = torch.empty(2**31 + 100, dtype=torch.bfloat16, device=target.device)
    logits = storage.as_strided((2, 100), (2**31, 1))
    logits.copy_(torch.arange(200).view(2, 100).sin())
    actions = torch.tensor([3, 99], device=target.device)
    expected = oracle.log_probs_and_entropy(logits.double(), actions)[0]
    assert relative_error(log_probs_and_entropy(logits, actions)[0], expected) <= 1e-6


@pytest.mark.parametrize("width", [5, 100])
def test_a_dropped_row_adds_nothing_whatever_it_holds(target, width):
    logits, actions, old, advantages = tensors(8, width, device=target.device)
    expected = ppo_clipped_loss(logits[:5], actions[:5], old[:5], advantages[:5], entropy_coef=0.1)
    dirty, weights = logits.detach().clone(), torch.ones_like(old)
    actions, old, advantages = actions.clone(), old.clone(), advantages.clone()
    dirty[5], actions[6] = math.nan, -100
    old[7] = advantages[7] = weights[7] = math.nan
    mask = torch.arange(8, device=target.device) < 5
    arguments = (dirty.requires_grad_(), actions, old, advantages)
    found = ppo_clipped_loss(*arguments, entropy_coef=0.1, mask=mask, weights=weights)
    assert found.item() == pytest.approx(expected.item(), abs=1e-14)
    assert relative_error(gradient(found, dirty), gradient(expected, logits)) <= 1e-14
    assert (gradient(found, dirty)[5:] == 0).all()
    nothing = ppo_clipped_loss(*arguments, mask=mask & False)
    assert nothing.item() == 0.0
    assert (gradient(nothing, dirty) == 0).all()


def test_micro_batches_sum_to_the_whole():
    def part(n_rows, term):
        rows = torch.zeros(n_rows)
        return ppo_clipped_loss(rows[:, None], rows.long(), rows, rows - term, denominator=1000)

    assert (part(100, 2.0) + part(900, 0.5)).item() == pytest.approx(0.65)


def test_a_bad_action_is_an_error_on_cpu_and_nan_in_its_row_on_cuda(target):
    logits, actions, old, advantages = tensors(4, 5, device=target.device)
    actions[2] = 2**40
    if target.name == "torch":
        with pytest.raises(ValueError, match=r"actions, row 2: .* is outside"):
            ppo_clipped_loss(logits, actions, old, advantages)
        return
    terms = ppo_clipped_loss(logits, actions, old, advantages, reduction="none")
    assert terms.isnan().tolist() == [False, False, True, False]
    assert gradient(terms.sum(), logits).isnan().any(dim=1).tolist() == terms.isnan().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"clip_epsilon": 1.0},
        {"clip_epsilon_high": -0.1},
        {"dual_clip": 1.0},
        {"temperature": 0.0},
        {"entropy_coef": math.nan},
        {"reduction": "average"},
        {"denominator": 0},
        {"denominator": 4, "reduction": "sum"},
        {"mask": torch.ones(1)},
        {"mask": torch.full((4,), 0.5)},
        {"weights": torch.full((4,), math.inf)},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ppo_clipped_loss(*tensors(4, 5), **options)
