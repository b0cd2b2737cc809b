"""The conformance suite: docs/losses.md, on NumPy arrays, CPU tensors and the Triton kernels."""

import math

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import TOLERANCE, differentiate, ppo_inputs, relative_error

import trustclip as tc
from trustclip.backends.ops import LOG_PROB, OPERANDS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter runs on NumPy
LN2 = math.log(2)
DTYPES = [np.float32, np.float64]


def cases(logits, actions, old, advantages):
    return [
        (tc.PPOClippedLoss, oracle.ppo, (logits, actions, old, advantages, 0.2)),
        (tc.PolicyGradientLoss, oracle.policy_gradient, (logits, actions, advantages)),
        (tc.CrossEntropyLoss, oracle.cross_entropy, (logits, actions)),
        (tc.DQNLoss, oracle.dqn, (logits, actions, advantages)),
        (tc.MSELoss, oracle.mse, (logits, np.cos(logits))),
    ]


def assert_matches(target, loss_class, reference, arguments, **options):
    value, gradient = target.run(loss_class, *arguments, **options)
    expected_value, expected_gradient = differentiate(reference, *arguments, **options)
    tolerance = TOLERANCE[arguments[0].dtype.type]
    # Terms of both signs cancel in the value, so its error is measured against a term of 1.
    assert value == pytest.approx(expected_value, rel=tolerance, abs=tolerance)
    assert relative_error(gradient, expected_gradient) <= tolerance
    return gradient


def test_worked_example(target):
    logits = [[0, 0, 0], [LN2, 0, 0], [LN2, 0, 0], [0, LN2, 0], [0, LN2, 0]]
    old = np.log([1 / 3, 1 / 4, 1 / 4, 1 / 2, 1 / 2])
    loss = tc.PPOClippedLoss(target.backend)
    value = loss.forward(*target.put(logits, [0, 0, 0, 2, 2], old, [1.5, 1, -1, -2, 2]), 0.2)
    gradient = np.array(loss.backward().tolist())
    expected = [[-0.2, 0.1, 0.1], [0, 0, 0], [0.2, -0.1, -0.1], [0, 0, 0], [0.05, 0.1, -0.15]]
    assert value == pytest.approx(-0.02, abs=1e-14)
    np.testing.assert_allclose(gradient, expected, atol=1e-15)
    assert (gradient[[1, 3]] == 0.0).all()
    assert loss.stats.clip_fraction == pytest.approx(0.8)
    assert loss.stats.approx_kl == pytest.approx((2 * (1 - LN2) + 2 * (LN2 - 0.5)) / 5)
    assert loss.stats.entropy == pytest.approx((math.log(3) + 4 * 1.5 * LN2) / 5)


@given(
    n_rows=st.integers(1, 70),
    width=st.integers(2, 150),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 2**31),
)
def test_every_loss_matches_autograd(target, n_rows, width, dtype, seed):
    inputs = ppo_inputs(n_rows, width, dtype, seed)
    for case in cases(*inputs):
        assert_matches(target, *case)
    assert_matches(target, tc.PPOClippedLoss, oracle.ppo, (*inputs, 0.2), entropy_coef=0.3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 17, 64, 65, 1000, 262_144])
@pytest.mark.parametrize("spread", [0.01, 30.0, 1e4])
def test_accuracy_over_widths_and_sizes(target, dtype, width, spread):
    inputs = ppo_inputs(3 if width > 1000 else 33, width, dtype, spread=spread)
    assert_matches(target, tc.PPOClippedLoss, oracle.ppo, (*inputs, 0.2))


@pytest.mark.parametrize("width", [3, 200])
def test_a_confident_policy_keeps_its_small_gradient(target, width):
    logits = np.zeros((2, width), np.float32)
    logits[:, 1] = 18.0
    value, gradient = target.run(tc.CrossEntropyLoss, logits, [1, 1])
    others = (width - 1) * math.exp(-18)
    assert value == pytest.approx(math.log1p(others), rel=1e-5)
    assert gradient[0, 1] == pytest.approx(-others / (1 + others) / 2, rel=1e-5)


@pytest.mark.parametrize("width", [5, 100])
def test_the_clip_is_one_sided_and_exact(target, width):
    _, gradient = target.run(tc.PPOClippedLoss, *ppo_inputs(16, width), 0.2)
    helped_past_a_bound = [6, 7, 10, 11]
    assert (gradient[helped_past_a_bound] == 0.0).all()
    assert (np.delete(gradient, helped_past_a_bound, axis=0) != 0.0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ratio", "advantage"), [(1.25, 1.0), (0.75, -1.0)])
def test_a_ratio_on_the_bound_is_kept(target, dtype, ratio, advantage):
    old = np.array([math.log(0.5 / ratio)], dtype)
    _, gradient = target.run(
        tc.PPOClippedLoss, np.zeros((1, 2), dtype), [0], old, [advantage], 0.25
    )
    assert gradient[0, 1] == pytest.approx(advantage * ratio / 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [4, 300])
def test_ratio_one_is_exact_and_gives_the_policy_gradient(target, dtype, width):
    logits, actions, _, advantages = ppo_inputs(40, width, dtype, spread=50.0)
    table = target.backend.rl_rows(tc.RowOp.LogProbs, *target.put(logits, actions)).table
    old = np.array(table[LOG_PROB].tolist(), dtype)
    loss = tc.PPOClippedLoss(target.backend)
    value = loss.forward(*target.put(logits, actions, old, advantages), 0.2)
    assert loss.stats.approx_kl == 0.0
    assert value == pytest.approx(-advantages.mean(dtype=float), abs=1e-15)
    _, expected = target.run(tc.PolicyGradientLoss, logits, actions, advantages)
    np.testing.assert_array_equal(loss.backward().tolist(), expected)


def test_the_clip_on_log_probs_matches_autograd(target):
    logits, actions, old, advantages = ppo_inputs(200, 4, np.float64)
    new = tc.log_probs(logits, actions)
    loss = tc.PPOClippedLoss(target.backend)
    value = loss.forward_log_probs(*target.put(new, old, advantages), 0.2)
    expected = differentiate(lambda *a: oracle.clipped_terms(*a).mean(), new, old, advantages)
    assert value == pytest.approx(expected[0], abs=1e-14)
    assert relative_error(loss.backward(), expected[1]) <= 1e-12
    assert loss.stats.clip_fraction == 0.5


def test_dqn_gradient_is_exactly_zero_off_the_action(target):
    value, gradient = target.run(tc.DQNLoss, [[1.0, 2.0], [3.0, -np.inf]], [1, 0], [0.0, 4.0])
    assert value == 2.5
    assert gradient.tolist() == [[0.0, 2.0], [-1.0, 0.0]]


@pytest.mark.parametrize("width", [6, 9000])
def test_illegal_actions_get_nothing(target, width):
    logits, actions, old, advantages = ppo_inputs(5, width)
    actions[:] = width - 1
    logits[:, :-3] = -np.inf
    old[:] = -1.0
    arguments = (logits, actions, old, advantages, 0.2)
    gradient = assert_matches(target, tc.PPOClippedLoss, oracle.ppo, arguments, entropy_coef=0.1)
    assert (gradient[:, :-3] == 0.0).all()


@pytest.mark.parametrize("index", range(5))
def test_forward_keeps_what_backward_needs(target, index):
    loss_class, _, arguments = cases(*ppo_inputs(20, 5))[index]
    loss = loss_class(target.backend)
    with pytest.raises(RuntimeError, match="forward"):
        loss.backward()
    inputs = [a if type(a) is float else target.put(a)[0] for a in arguments]
    loss.forward(*inputs)
    for given_input, original in zip(inputs, arguments, strict=True):
        assert type(original) is float or given_input.tolist() == original.tolist()
    first = loss.backward()
    expected = first.tolist()
    inputs[0] *= 3
    scratch = loss.backward()
    scratch *= 0
    assert loss.backward().tolist() == expected
    loss.forward(*inputs)
    assert first.tolist() == expected
    assert loss.backward().tolist() != expected
    with pytest.raises(ValueError, match="shape"):
        loss.forward(inputs[0][:3], *inputs[1:])
    with pytest.raises(RuntimeError, match="forward"):
        loss.backward()
    assert not hasattr(loss, "propagate_relevance")


@pytest.mark.parametrize("width", [5, 100])
def test_layouts_and_row_shapes_do_not_matter(target, width):
    logits, actions, old, advantages = ppo_inputs(20, width)
    expected = target.run(tc.PPOClippedLoss, logits, actions, old, advantages, 0.2)
    transposed, padded, doubled = target.put(
        logits.T.copy(), np.pad(logits, ((0, 0), (1, 2))), logits.repeat(2, axis=1)
    )
    nearly_whole = actions + np.resize([5e-5, -5e-5], 20)
    rows = target.put(nearly_whole[:, None], old.repeat(2), advantages[:, None].astype(float))
    for view in transposed.T, padded[:, 1:-2], doubled[:, ::2]:
        loss = tc.PPOClippedLoss(target.backend)
        value = loss.forward(view, rows[0], rows[1][::2], rows[2], 0.2)
        assert value == pytest.approx(expected[0], abs=1e-6)
        assert relative_error(loss.backward(), expected[1]) <= 1e-6


def spoiled(argument, row, value):
    inputs = [each.astype(np.float32) for each in ppo_inputs(20, 5)]
    inputs[argument][row] = inputs[argument][-1] = value
    return inputs


GOOD = ppo_inputs(20, 5)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((GOOD[0][0], *GOOD[1:]), r"new_logits must have shape \(N, K\)"),
        ((GOOD[0][None], *GOOD[1:]), r"new_logits must have shape \(N, K\)"),
        ((GOOD[0][:0], *(rows[:0] for rows in GOOD[1:])), "new_logits is empty"),
        ((GOOD[0][:, :0], *GOOD[1:]), "new_logits is empty"),
        ((*GOOD[:3], GOOD[3][:1]), r"advantages must have shape \(20,\)"),
        ((*GOOD[:2], GOOD[2][None], GOOD[3]), "old_log_probs must have shape"),
        (spoiled(1, 17, 5), r"actions, row 17: 5.0 is outside \[0, 5\)"),
        (spoiled(1, 2, -1), "actions, row 2: -1.0 is outside"),
        (spoiled(1, 2, 1e30), "actions, row 2: .* is outside"),
        (spoiled(1, 3, 1.5), "actions, row 3: 1.5 is not a whole number"),
        (spoiled(1, 3, np.nan), "actions, row 3: nan is not a whole number"),
        (spoiled(0, (4, 2), np.nan), "new_logits, row 4: found nan"),
        (spoiled(0, (4, 0), np.inf), "new_logits, row 4: found inf"),
        (spoiled(0, 6, -np.inf), "new_logits, row 6: no legal action"),
        (spoiled(2, 7, np.nan), "old_log_probs, row 7: found nan"),
        (spoiled(2, 7, np.inf), "old_log_probs, row 7: found inf"),
        (spoiled(3, 6, np.nan), "advantages, row 6: found nan"),
        (spoiled(3, 6, np.inf), "advantages, row 6: found inf"),
    ],
)
def test_bad_input_is_named(target, inputs, message):
    with pytest.raises(ValueError, match=message):
        target.run(tc.PPOClippedLoss, *inputs, 0.2)


@pytest.mark.parametrize("width", [5, 100])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("index", range(5))
def test_no_loss_passes_on_a_bad_entry(target, index, bad, width):
    loss_class, _, arguments = cases(*ppo_inputs(9, width))[index]
    arguments[0][7, -1] = bad
    with pytest.raises(ValueError, match="row 7: found"):
        target.run(loss_class, *arguments)


def test_other_refusals(target):
    with pytest.raises(ValueError, match="actions, row 0: 2 is outside"):
        target.run(tc.DQNLoss, [[1.0, 2.0]], [2], [0.0])
    with pytest.raises(ValueError, match="targets, row 0: 1 is illegal"):
        target.run(tc.CrossEntropyLoss, [[1.0, -np.inf]], [1])
    with pytest.raises(ValueError, match="targets must have the shape of predictions"):
        target.run(tc.MSELoss, np.ones((3, 2)), np.ones(2))
    assert target.run(tc.MSELoss, np.ones((3, 1)), np.zeros(3))[0] == pytest.approx(1.0)
    for epsilon in 0.0, 1.0, -0.1, math.nan:
        with pytest.raises(ValueError, match="clip_epsilon"):
            target.run(tc.PPOClippedLoss, *GOOD, epsilon)


@pytest.mark.parametrize("old", [-200.0, -2000.0])
def test_there_is_no_hidden_clamp(target, old):
    def run(advantage):
        logits = np.zeros((2, 2), np.float32)
        return target.run(tc.PPOClippedLoss, logits, [0, 0], [-0.7, old], [0.0, advantage], 0.2)

    for advantage, expected in (1.0, -0.6), (0.0, 0.0):
        value, gradient = run(advantage)
        assert value == pytest.approx(expected)
        assert (gradient == 0.0).all()
    with pytest.raises(ValueError, match=r"row 1: .*overflows float32"):
        run(-1.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [3, 7, 500])
def test_half_precision_accumulates_in_float32(target, dtype, width):
    if target.name == "numpy":
        pytest.skip("half precision comes through torch")
    logits, *rows = ppo_inputs(16, width)
    halves = torch.tensor(logits).to(target.device, dtype)
    for loss_class, reference, arguments in cases(halves.float().cpu().numpy(), *rows):
        loss = loss_class(target.backend)
        rest = [a if type(a) is float else target.put(a)[0] for a in arguments[1:]]
        expected_value, expected_gradient = differentiate(reference, *arguments)
        assert loss.forward(halves, *rest) == pytest.approx(expected_value, rel=1e-5, abs=1e-5)
        assert loss.backward().dtype == dtype
        assert relative_error(loss.backward(), expected_gradient) <= torch.finfo(dtype).eps


def test_a_plain_int_names_the_same_op(target):
    logits, actions, old, advantages = ppo_inputs(9, 100)
    run = target.backend.rl_rows
    table = run(tc.RowOp.LogProbs, *target.put(logits, actions)).table
    for op, names in OPERANDS.items():
        operands = {tc.RowOp.PpoClipGrad: (old, old, advantages), tc.RowOp.MseGrad: (old, old * 2)}
        operands = target.put(*operands.get(op, (logits, actions, old, advantages)[: len(names)]))
        expected, found = (run(each, *operands, table=table) for each in (op, int(op)))
        for ours, theirs in zip(found, expected, strict=True):
            assert ours is theirs is None or ours.tolist() == theirs.tolist()
    with pytest.raises(ValueError, match="needs the table"):
        run(int(tc.RowOp.LogProbsGrad), *target.put(logits, actions, old, advantages))
    with pytest.raises(ValueError, match="99 is not a valid RowOp"):
        run(99, *target.put(logits, actions))
