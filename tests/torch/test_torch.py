"""trustclip.torch, on the CPU backend and on the Triton kernels."""

import math

import numpy as np
import oracle
import pytest
import torch
from oracle import ppo_inputs, relative_error
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.distributed.fake_pg import FakeStore

import trustclip as tc
from trustclip.torch import (
    linear_log_probs_and_entropy,
    linear_ppo_clipped_loss,
    log_probs_and_entropy,
    operators,
    ppo_clipped_loss,
)
from trustclip.torch.arguments import Options, pack

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter runs on NumPy


@pytest.fixture
def target(torch_target):
    return torch_target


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
    options = pack(Options(0.2, 0.3, 3.0, 0.01, temperature=0.7))
    table = operators.log_probs_and_entropy(logits, actions, None, options)[2]
    for operator, arguments in [
        (operators.log_probs_and_entropy, (logits, actions, old < -1, options)),
        (operators.ppo_terms, (logits, actions, None, old, advantages, None, None, options)),
        (operators.ppo_terms, (logits, actions, old < -1, None, old, advantages, old, options)),
        (operators.logits_gradient, (logits.detach(), table, old, advantages, options)),
    ]:
        assert set(torch.library.opcheck(operator.registered, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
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
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_shifted_logits_are_read_in_place_and_shared_with_a_second_loss(target, width, reduction):
    whole, actions, old, advantages = tensors(3 * 21, width, device=target.device)
    before = whole.detach().clone()
    logits = whole.view(3, 21, width)[:, :-1]
    rows = [each.view(3, 21)[:, :-1] for each in (actions, old, advantages)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = ppo_clipped_loss(logits, *rows, reduction=reduction).mean()
    (wide,) = [x for x in saved if x.shape[-1:] == (width,) and x.ndim > 1]
    if (target.name, reduction) == ("torch", "mean"):
        assert torch.equal(wide, gradient(found, logits))
    else:
        assert wide.data_ptr() == whole.data_ptr()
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
        {"clip_epsilon": 1.01},
        {"surrogate": "ppo"},
        {"kl_estimator": "k1"},
        {"sapo_temperatures": 1.0},
        {"sapo_temperatures": (1.0, 0.0)},
        {"dual_clip": 3.0, "surrogate": "cispo"},
        {"return_stats": "tokens"},
        {"clip_epsilon_high": -0.1},
        {"dual_clip": 1.0},
        {"temperature": 0.0},
        {"entropy_coef": math.nan},
        {"kl_coef": 0.1},
        {"kl_coef": -0.1, "ref_log_probs": torch.zeros(4)},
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


def group_inputs(width, dtype=np.float64, device="cpu"):
    """4 sequences of 12 tokens, with reference log-probabilities and a mask."""
    logits, actions, old, advantages = tensors(48, width, dtype, device)
    reference = old + torch.arange(48, device=device).cos() / 2
    mask = torch.arange(12, device=device) < torch.tensor([[12], [7], [0], [9]], device=device)
    rows = [each.view(4, 12) for each in (actions, old, advantages, reference)]
    return logits.detach().view(4, 12, width).requires_grad_(), *rows, mask


@pytest.mark.parametrize("width", [6, 130])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("on_policy", [False, True])
def test_grpo_and_its_statistics_match_autograd(target, width, dtype, on_policy):
    logits, actions, old, advantages, reference, mask = group_inputs(width, dtype, target.device)
    advantages, lengths = advantages[:, :1], mask.sum(1, keepdim=True).double()
    found, stats = ppo_clipped_loss(
        logits, actions, None if on_policy else old, advantages, mask=mask, weights=1 / lengths,
        ref_log_probs=reference.masked_fill(~mask, math.nan), kl_coef=0.3, denominator=4,
        return_stats=True,
    )  # fmt: skip
    exact = logits.detach().double().requires_grad_()
    log_probs, entropy = oracle.log_probs_and_entropy(exact, actions)
    old = log_probs.detach() if on_policy else old
    ref_kl, ratio = oracle.kl_estimate(log_probs, reference), (log_probs - old).exp()
    terms = oracle.clipped_terms(log_probs, old, advantages) + 0.3 * ref_kl
    expected = ((terms * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()
    tolerance = oracle.TOLERANCE[dtype]
    assert relative_error(found, expected) <= tolerance
    assert relative_error(gradient(found, logits), gradient(expected, exact)) <= tolerance
    per_row = ratio - 1 - ratio.log(), ((ratio - 1).abs() > 0.2).double(), entropy, ref_kl
    assert stats._fields == ("approx_kl", "clip_fraction", "entropy", "ref_kl")
    for mean, rows in zip(stats, per_row, strict=True):
        assert not mean.requires_grad
        assert mean.item() == pytest.approx(rows[mask].mean().item(), rel=tolerance)


def test_one_value_for_each_sequence_needs_its_own_axis():
    logits, actions, old, advantages, *_ = group_inputs(5)
    square = logits[:, :4], actions[:, :4], old[:, :4]
    with pytest.raises(ValueError, match=r"advantages .* or \(4, 1\) for one value a sequence"):
        ppo_clipped_loss(*square, advantages[:, 0])
    with pytest.raises(ValueError, match="old_log_probs must have"):
        ppo_clipped_loss(logits, actions, old[:, :1], advantages)


def test_bad_logits_and_a_bad_reference_are_named():
    logits, actions, old, advantages = tensors(4, 5, np.float32)
    with pytest.raises(ValueError, match=r"^logits, row 0: found nan"):
        ppo_clipped_loss(logits * math.nan, actions, old, advantages)
    for value, message in (
        (math.nan, "ref_log_probs, row 2: found nan"),
        (200, "row 2: .*overflows"),
    ):
        reference = old.index_fill(0, torch.tensor(2), value)
        with pytest.raises(ValueError, match=message):
            ppo_clipped_loss(logits, actions, old, advantages, ref_log_probs=reference, kl_coef=1)


@pytest.mark.parametrize("width", [5, 100])
def test_a_mask_drops_labels_of_minus_100(target, width):
    logits, actions, *_, mask = group_inputs(width, device=target.device)
    dirty = logits.detach().masked_fill(~mask[..., None], math.nan).requires_grad_()
    found = log_probs_and_entropy(dirty, actions.masked_fill(~mask, -100), mask=mask)
    expected = [each * mask for each in oracle.log_probs_and_entropy(logits, actions)]
    assert relative_error(torch.stack(found), torch.stack(expected)) <= 1e-12
    totals = [(log_probs + entropy.exp()).sum() for log_probs, entropy in (found, expected)]
    assert relative_error(gradient(totals[0], dirty), gradient(totals[1], logits)) <= 1e-12


def test_an_empty_sequence_stays_silent_under_a_gradient_that_is_not_finite(target):
    logits, actions, old, advantages, _, mask = group_inputs(5, device=target.device)
    terms = ppo_clipped_loss(logits, actions, old, advantages, mask=mask, reduction="none")
    assert gradient((terms.sum(1) / mask.sum(1)).nansum(), logits).isfinite().all()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("inference", [False, True])
def test_backward_reads_no_per_row_input(target, reduction, inference):
    def objective(actions, old, advantages, reference, mask):
        options = {"mask": mask, "weights": advantages, "ref_log_probs": reference, "kl_coef": 0.1}
        loss = ppo_clipped_loss(logits, actions, old, advantages, reduction=reduction, **options)
        return loss.sum() + log_probs_and_entropy(logits, actions, mask=mask)[0].sum()

    logits, *rows = group_inputs(5, device=target.device)
    expected = gradient(objective(*rows), logits)
    with torch.inference_mode(inference):
        rows = [each.clone() for each in rows]
    found = objective(*rows)
    with torch.inference_mode(inference):
        for each in rows:
            each.zero_()
    assert torch.equal(gradient(found, logits), expected)


@pytest.mark.parametrize("width", [5, 100])
@pytest.mark.parametrize("factor", [1.0, 0.25])
def test_a_gradient_from_forward_is_scaled_once_for_each_backward(width, factor):
    logits, *rows = tensors(16, width)
    expected = gradient(oracle.ppo(logits, *rows, 0.2), logits) * factor
    loss = ppo_clipped_loss(logits, *rows)
    loss *= factor
    gradient(loss, logits).zero_()
    loss.backward(retain_graph=True)
    loss.backward()
    assert relative_error(logits.grad, 2 * expected) <= 1e-12
    assert not logits.grad.requires_grad


def test_loss_scaling_comes_before_a_float16_gradient_is_rounded(target):
    logits, *rows = tensors(16, 100, np.float32, target.device)
    halves = logits.detach().half().requires_grad_()
    exact = halves.detach().double().requires_grad_()
    found = ppo_clipped_loss(halves, *rows, denominator=2**20) * 2**16
    expected = gradient(oracle.ppo(exact, *rows, 0.2), exact)
    assert relative_error(torch.autograd.grad(found, halves)[0], expected) <= 2**-10


def test_torch_func_gives_gradients_for_each_sequence(target):
    def objective(x, actions, old, advantages):
        loss = ppo_clipped_loss(x, actions, old, advantages)
        return loss - 0.1 * log_probs_and_entropy(x, actions)[1].mean()

    logits, *rows, _, _ = group_inputs(5, device=target.device)
    expected = gradient(oracle.ppo(logits, *rows, 0.2, entropy_coef=0.1), logits)
    assert relative_error(torch.func.grad(objective)(logits, *rows), expected) <= 1e-12
    each = torch.vmap(torch.func.grad(objective))(logits, *rows)
    assert relative_error(each / 4, expected) <= 1e-12
    batched = torch.vmap(objective)(logits, *rows).mean()
    assert relative_error(gradient(batched, logits), expected) <= 1e-12
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(objective)(x, *rows).square().sum())(logits)


def test_a_dtensor_is_refused_with_the_cure():
    logits, actions, old, advantages = tensors(4, 5)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(logits, init_device_mesh("cpu", (1,)), [Shard(1)])
        with pytest.raises(ValueError, match=r"logits is a DTensor: pass its full_tensor\(\)"):
            ppo_clipped_loss(sharded, actions, old, advantages)
        with pytest.raises(ValueError, match=r"weight is a DTensor.*Partial\('avg'\)"):
            linear_log_probs_and_entropy(logits, sharded, actions)
    finally:
        torch.distributed.destroy_process_group()


def test_inductor_keeps_every_operator_out_of_cuda_graphs():
    """A graph would replay the options that it captured."""

    def gradients(x):
        losses = [
            ppo_clipped_loss(x, *rows),
            log_probs_and_entropy(x, rows[0])[0],
            linear_ppo_clipped_loss(x, x, *rows),
            linear_ppo_clipped_loss(x, x, *rows, reduction="none"),
            linear_log_probs_and_entropy(x, x, rows[0])[0],
        ]
        return gradient(sum(loss.sum() for loss in losses), x)

    logits, *rows = tensors(8, 5)
    ours = [
        node for node in make_fx(gradients)(logits).graph.nodes if "trustclip" in str(node.target)
    ]
    assert len({node.target for node in ours}) == 7
    assert all(map(is_cudagraph_unsafe_fx_node, ours))
