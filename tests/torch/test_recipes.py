"""The surrogates, KL estimators and statistics of language-model recipes, in both forms."""

import math

import oracle
import pytest
import torch
from oracle import ppo_inputs, relative_error

from trustclip.torch import (
    linear_log_probs_and_entropy,
    linear_ppo_clipped_loss,
    log_probs_and_entropy,
    ppo_clipped_loss,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter runs on NumPy

SURROGATES = {
    "clip": lambda *rows: oracle.clipped_terms(*rows, 0.2, 0.3),
    "cispo": lambda *rows: oracle.cispo_terms(*rows, 0.2, 0.3),
    "sapo": lambda *rows: oracle.sapo_terms(*rows, 0.7, 2.5),
}
ESTIMATORS = {
    "k3": lambda new, old, ref: oracle.kl_estimate(new, ref),
    "k3_ratio": lambda new, old, ref: oracle.kl_estimate(new, ref) * (new - old).exp(),
    "k3_clamped": lambda new, old, ref: oracle.clamped_kl_estimate(new, ref),
}


def through_a_layer(logits, *arguments, **options):
    identity = torch.eye(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    return linear_ppo_clipped_loss(logits, identity, *arguments, chunk_rows=20, **options)


@pytest.fixture(params=[ppo_clipped_loss, through_a_layer], ids=["logits", "linear"])
def form(request):
    return request.param


@pytest.mark.parametrize(
    ("surrogate", "estimator", "width", "on_policy"),
    [
        ("clip", "k3_ratio", 6, False),
        ("clip", "k3_ratio", 70, True),
        ("cispo", "k3_clamped", 70, False),
        ("cispo", "k3", 6, True),
        ("sapo", "k3_clamped", 6, False),
        ("sapo", "k3_ratio", 70, False),
    ],
)
def test_each_recipe_matches_autograd(torch_target, form, surrogate, estimator, width, on_policy):
    inputs = torch_target.put(*ppo_inputs(32, width, float))
    logits, actions, old, advantages = inputs
    advantages[6] = 0  # past the upper bound, and so outside, but neither low nor high
    numbers = torch.arange(32, device=logits.device)
    reference, mask = old + 3.5 * numbers.cos(), numbers % 5 != 0
    options = {
        "clip_epsilon_high": 0.3, "surrogate": surrogate, "sapo_temperatures": (0.7, 2.5),
        "ref_log_probs": reference, "kl_coef": 0.1, "kl_estimator": estimator, "mask": mask,
        "entropy_coef": 0.05,
    }  # fmt: skip
    arguments = logits.requires_grad_(), actions, None if on_policy else old, advantages
    found, stats = form(*arguments, return_stats="all", **options)

    new, entropy = oracle.log_probs_and_entropy(logits, actions)
    old = new.detach() if on_policy else old
    kl, ratio = ESTIMATORS[estimator](new, old, reference), (new - old).exp()
    assert estimator != "k3_clamped" or 0 < (kl[mask] == 10).sum() < 10
    expected = (SURROGATES[surrogate](new, old, advantages) + 0.1 * kl - 0.05 * entropy)[mask]
    (wanted,) = torch.autograd.grad(expected.mean(), logits)
    for loss in found, form(*arguments, **options):
        assert relative_error(loss, expected.mean()) <= 1e-12
        assert relative_error(torch.autograd.grad(loss, logits)[0], wanted) <= 1e-12

    assert not any(each.requires_grad for each in stats)
    assert relative_error(stats.log_probs, new * mask) <= 1e-12
    assert relative_error(stats.entropies, entropy * mask) <= 1e-12
    assert relative_error(stats.ref_kl, kl[mask].mean()) <= 1e-12
    low, high = (ratio < 0.8) & (advantages < 0), (ratio > 1.3) & (advantages > 0)
    assert stats.clip_fraction_low.item() == pytest.approx(low[mask].double().mean().item())
    assert stats.clip_fraction_high.item() == pytest.approx(high[mask].double().mean().item())
    assert on_policy or 0 < stats.clip_fraction_high < stats.clip_fraction_low


def one_row(target, old, advantage, **options):
    """The value and its derivative by log p, where p is 1/2."""
    logits, *rows = target.put([[0.0, 0.0]], [0], [old], [advantage])
    options = {k: target.put([v])[0] if k == "ref_log_probs" else v for k, v in options.items()}
    loss = ppo_clipped_loss(logits.requires_grad_(), *rows, **options)
    return loss.item(), 2 * torch.autograd.grad(loss, logits)[0][0, 0].item()


def test_values_worked_by_hand(torch_target):
    def check(expected, *arguments, **options):
        assert one_row(torch_target, *arguments, **options) == pytest.approx(expected)

    half, quarter = math.log(0.5), math.log(0.25)
    check((-1.2 * 3 * half, -1.2 * 3), quarter, 3.0, surrogate="cispo")
    check((0.8 * half, 0.8), 0.0, -1.0, surrogate="cispo")
    check((-2, -1), half, 1.0, surrogate="sapo")
    check((2 / 1.05, 1), half, -1.0, surrogate="sapo")
    kl = {"ref_log_probs": 0.0, "kl_coef": 1.0, "kl_estimator": "k3_ratio"}
    check((2 * (1 + half), 2 * half), quarter, 0.0, **kl)
    # Ratios and distances that overflow: each of these rules bounds its term.
    check((4 / 1.05, 0), -2000.0, -1.0, surrogate="sapo")
    check((1.2 * half, 1.2), -2000.0, -1.0, surrogate="cispo")
    for reference in 2000.0, -2000.0:
        check((10, 0), half, 0.0, ref_log_probs=reference, kl_coef=1.0, kl_estimator="k3_clamped")


def test_a_clip_epsilon_of_one_is_no_lower_bound(torch_target):
    options = {"clip_epsilon": 1.0, "clip_epsilon_high": 0.2}
    expected = math.exp(-5) / 2
    assert one_row(torch_target, 5.0, -1.0, **options) == pytest.approx((expected, expected))


@pytest.mark.parametrize("surrogate", ["cispo", "sapo"])
def test_no_surrogate_hides_a_bad_old_log_probability(torch_target, surrogate):
    if torch_target.name == "torch":
        with pytest.raises(ValueError, match="old_log_probs, row 0: found inf"):
            one_row(torch_target, math.inf, 1.0, surrogate=surrogate)
    else:
        assert math.isnan(one_row(torch_target, math.inf, 1.0, surrogate=surrogate)[0])


def test_cispo_names_an_illegal_action():
    logits, rows = torch.tensor([[0.0, -math.inf]]), torch.ones(1)
    with pytest.raises(ValueError, match="actions, row 0: 1 is illegal"):
        ppo_clipped_loss(logits, rows.long(), -rows, rows, surrogate="cispo")


@pytest.mark.parametrize("leading", [(0,), (3, 0)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_zero_rows_give_a_loss_of_zero(torch_target, leading, reduction):
    hidden = torch.zeros(*leading, 4, device=torch_target.device, requires_grad=True)
    weight, rows = hidden.new_ones(5, 4).requires_grad_(), hidden.new_zeros(leading)
    actions, options = rows.long(), {"reduction": reduction, "mask": rows.bool()}
    loss, stats = ppo_clipped_loss(hidden, actions, rows, rows, return_stats="all", **options)
    assert (stats.entropy, stats.log_probs.shape) == (0, leading)
    results = [
        loss,
        ppo_clipped_loss(hidden, actions, rows, rows, **options),
        linear_ppo_clipped_loss(hidden, weight, actions, rows, rows, **options),
        *log_probs_and_entropy(hidden, actions),
        *linear_log_probs_and_entropy(hidden, weight, actions),
    ]
    total = sum(each.sum() for each in results)
    total.backward()
    assert total == 0
    assert hidden.grad.shape == hidden.shape
    assert (weight.grad == 0).all()
