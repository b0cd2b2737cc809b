"""The functions that include the output layer, on the CPU backend and on the Triton kernels."""

import math

import oracle
import pytest
import torch
from oracle import relative_error
from torch import distributed
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from trustclip.torch import linear_log_probs_and_entropy, linear_ppo_clipped_loss
from trustclip.torch.arguments import Options, pack
from trustclip.torch.language import linear_operators, output_layer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter runs on NumPy
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}
N_ROWS, WIDTH, HIDDEN = 48, 130, 16


def chunk(monkeypatch, rows):
    for name, chunking in output_layer.CHUNKING.items():
        small = chunking._replace(rows=rows, logits=0, columns=chunking.columns and 50)
        monkeypatch.setitem(output_layer.CHUNKING, name, small)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    chunk(monkeypatch, 20)


@pytest.fixture
def device(torch_target):
    """The interpreter's tensors are on the CPU, which lacks CUDA's sums of half products."""

    def addmm(total, left, right, out_dtype, *, out, beta=1, alpha=1):
        assert left.dtype == right.dtype != total.dtype == out_dtype == torch.float32
        return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        if torch_target.name == "cuda":
            library.impl("addmm.dtype_out", addmm, "CPU")
        yield torch_target.device


class Case:
    """A layer and (4, 12) tokens, whose ratios lie on both sides of both bounds."""

    def __init__(self, dtype=torch.float64, device="cpu", width=WIDTH, **head):
        generator = torch.Generator().manual_seed(0)
        shapes = (4, 12, HIDDEN), (width, HIDDEN), (width,)
        drawn = [torch.randn(shape, generator=generator) * 0.7 for shape in shapes]
        self.leaves = [each.to(device, dtype).requires_grad_() for each in drawn]
        self.exact = [each.detach().double().requires_grad_() for each in self.leaves]
        self.hidden, self.weight, self.bias = self.leaves
        self.actions = torch.randint(width, (4, 12), generator=generator).to(device)
        self.head = head
        ratios = torch.tensor([0.5, 0.9, 1.1, 2.0], device=device).repeat(4, 3)
        self.old = (self.expected_rows()[0].detach() - ratios.log()).float()
        self.advantages = torch.randn(4, 12, generator=generator).to(device)
        self.mask = (torch.arange(12) < torch.tensor([[12], [7], [0], [9]])).to(device)

    def expected_rows(self):
        logits = torch.nn.functional.linear(*self.exact)
        if softcap := self.head.get("softcap"):
            logits = softcap * (logits / softcap).tanh()
        return oracle.log_probs_and_entropy(logits, self.actions, self.head.get("temperature", 1))

    def expected_terms(self):
        return oracle.clipped_terms(self.expected_rows()[0], self.old, self.advantages)

    def rows(self, **options):
        arguments = self.hidden, self.weight, self.actions
        return linear_log_probs_and_entropy(*arguments, bias=self.bias, **self.head, **options)

    def loss(self, *epsilon, **options):
        arguments = self.hidden, self.weight, self.actions, self.old, self.advantages, *epsilon
        return linear_ppo_clipped_loss(*arguments, bias=self.bias, **self.head, **options)

    def check(self, found, expected, tolerance=None, **options):
        tolerance = tolerance or TOLERANCE[self.hidden.dtype]
        assert found.item() == pytest.approx(expected.item(), rel=tolerance, abs=tolerance)
        ours = torch.autograd.grad(found, self.leaves, **options)
        theirs = torch.autograd.grad(expected, self.exact, **options)
        for leaf, one, other in zip(self.leaves, ours, theirs, strict=True):
            assert one.dtype == leaf.dtype
            assert relative_error(one, other) <= tolerance


def test_values_worked_by_hand(device):
    hidden, weight = torch.ones(1, 3, device=device), torch.zeros(2, 3, device=device)
    first, second = torch.tensor([[0], [1]], device=device)
    bias = torch.tensor([0, math.log(3)], device=device, requires_grad=True)
    log_probs, _ = linear_log_probs_and_entropy(hidden, weight, second, bias=bias)
    log_probs.sum().backward()
    assert log_probs.item() == pytest.approx(-0.2877, abs=5e-5)
    assert bias.grad.tolist() == pytest.approx([-0.25, 0.25])
    bias = torch.tensor([0.0, 100.0], device=device)
    capped, _ = linear_log_probs_and_entropy(hidden, weight, first, bias=bias, softcap=2)
    assert capped.item() == pytest.approx(-2.1269, abs=5e-5)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, WIDTH), (torch.float64, 7)])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option_matches_autograd(device, dtype, width, softcap, reduction):
    case = Case(dtype, device, width, softcap=softcap, temperature=0.9)
    case.advantages, reference = case.advantages[:, :1], case.old + case.advantages / 2
    weights = torch.linspace(0.1, 2, N_ROWS, device=device).view(4, 12)
    found, stats = case.loss(
        0.15, clip_epsilon_high=0.3, dual_clip=1.5, entropy_coef=0.05, mask=case.mask.long(),
        weights=weights, ref_log_probs=reference, kl_coef=0.2, reduction=reduction,
        return_stats=True,
    )  # fmt: skip
    log_probs, entropy = case.expected_rows()
    ref_kl = oracle.kl_estimate(log_probs, reference)
    terms = oracle.clipped_terms(log_probs, case.old, case.advantages.double(), 0.15, 0.3, 1.5)
    terms = (terms - 0.05 * entropy + 0.2 * ref_kl) * weights * case.mask
    expected = {"none": terms, "sum": terms.sum(), "mean": terms.sum() / case.mask.sum()}[reduction]
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    factors = (
        torch.arange(found.numel(), device=device).view(found.shape) + (reduction != "none") / 4
    )
    case.check((found * factors).sum(), (expected * factors).sum())
    assert stats.clip_fraction.item() == pytest.approx(14 / 28)
    assert relative_error(stats.entropy, entropy[case.mask].mean()) <= TOLERANCE[dtype]
    assert relative_error(stats.ref_kl, ref_kl[case.mask].mean()) <= TOLERANCE[dtype]


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_log_probs_and_entropy_match_autograd_whatever_dropped_rows_hold(device, softcap):
    case = Case(torch.float32, device, softcap=softcap, temperature=0.7)
    expected = [each * case.mask for each in case.expected_rows()]
    case.actions = case.actions.masked_fill(~case.mask, -100)
    case.hidden = case.hidden + torch.where(case.mask, 0, math.nan)[..., None]
    found = case.rows(mask=case.mask)
    assert relative_error(torch.stack(found), torch.stack(expected)) <= 1e-6
    case.check(*((log_probs + entropy.sin()).sum() for log_probs, entropy in (found, expected)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [False, True])
def test_only_the_rows_that_count_are_multiplied(reduction, frozen):
    case = Case()
    terms = case.expected_terms()
    moving = torch.autograd.grad(terms.sum(), case.exact[0], retain_graph=True)[0].any(-1)
    n_kept, n_moving = int(case.mask.sum()), int((moving & case.mask).sum())
    assert 0 < n_moving < n_kept
    if frozen:
        case.weight = case.weight.detach()
        del case.leaves[1]
    with profile(record_shapes=True) as run:
        torch.autograd.grad(case.loss(mask=case.mask, reduction=reduction).sum(), case.leaves)
    factors = [event.input_shapes[1:3] for event in run.events() if "mm" in event.name]
    rows_multiplied = sum(m * k * n for (m, k), (_, n) in factors) / (WIDTH * HIDDEN)
    assert rows_multiplied == n_kept + n_moving * (2 - frozen + (reduction == "none"))
    case = Case()
    case.check(case.loss(mask=case.mask, reduction="sum"), case.expected_terms()[case.mask].sum())


def test_no_grad_multiplies_once_and_no_buffer_grows_with_the_rows():
    case = Case(torch.float32, width=2000)
    with torch.no_grad(), profile(record_shapes=True) as run:
        assert case.loss().item() == pytest.approx(case.expected_terms().mean().item(), abs=1e-5)
    assert sum(event.name == "aten::addmm" for event in run.events()) == 3 + 1
    with profile(profile_memory=True) as run:
        case.loss().backward()
    largest = max(event.self_cpu_memory_usage for event in run.events())
    assert largest == 20 * 2000 * 4


def test_with_no_row_kept_or_no_advantage_all_is_zero(device):
    case = Case(device=device)
    dropped, stats = case.loss(mask=case.mask & False, return_stats=True)
    assert torch.stack(stats).tolist() == [0, 0, 0, 0]
    case.advantages.zero_()
    for loss in dropped, case.loss(), case.loss(reduction="none").sum():
        assert loss.item() == 0
        assert not any(each.any() for each in torch.autograd.grad(loss, case.leaves))


def test_ratios_are_exactly_one_against_its_own_log_probs_or_none(device):
    case = Case(torch.float32, device)
    own = case.rows()[0].detach()
    for old in own, None:
        case.old = old
        loss, stats = case.loss(return_stats=True)
        assert stats.approx_kl == 0
        log_probs = case.expected_rows()[0]
        case.check(loss, -((log_probs - log_probs.detach()).exp() * case.advantages).mean())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_half_precision_and_autocast(device, reduction):
    for dtype in torch.bfloat16, torch.float32:
        case = Case(dtype, device)
        case.hidden = case.hidden.bfloat16()
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            loss = case.loss(reduction=reduction).mean()
        assert loss.dtype == torch.float32
        # On CUDA the logits are rounded to bfloat16, as torch's are. They reach 8.
        case.check(loss * 3, case.expected_terms().mean() * 3, tolerance=2**-6)


def test_a_narrower_weight_is_widened_a_tile_at_a_time():
    case = Case(torch.float32, softcap=3.0)
    case.hidden = case.hidden.double()
    with profile(record_shapes=True) as run:
        loss = case.loss()
    copied = [event.input_shapes[0] for event in run.events() if event.name == "aten::_to_copy"]
    assert [50, HIDDEN] in copied
    assert [WIDTH, HIDDEN] not in copied
    case.check(loss, case.expected_terms().mean(), tolerance=1e-7)


def test_loss_scaling_saves_a_float16_gradient(device):
    case = Case(torch.float16, device)
    loss = case.loss(weights=torch.full((4, 1), 2.0**-20, device=device)) * 2**20
    case.check(loss, case.expected_terms().mean(), tolerance=2**-9)


def test_sums_over_chunks_are_kept_in_float32(torch_target, device, monkeypatch):
    """In bfloat16 itself, 256 + 1 is 256."""
    chunk(monkeypatch, 1)
    # The interpreter is slow, so there the first chunk adds 1,016 at once.
    n_rows = 9 if (torch_target.name, device) == ("cuda", "cpu") else 1024
    advantages = torch.full((n_rows,), 2.0, device=device)
    advantages[0] = 2 * (1025 - n_rows)
    hidden = torch.ones(n_rows, 1, dtype=torch.bfloat16, device=device)
    weight = hidden.new_zeros(2, 1).requires_grad_()
    bias = hidden.new_zeros(2).requires_grad_()
    actions = torch.zeros(n_rows, dtype=torch.long, device=device)
    linear_ppo_clipped_loss(
        hidden, weight, actions, None, advantages, bias=bias, reduction="sum"
    ).backward()
    assert weight.grad.flatten().tolist() == bias.grad.tolist() == [-1024, 1024]


def test_a_weight_tied_to_the_embedding_gets_both_parts(device):
    case = Case(device=device)
    tokens = case.actions.roll(1)
    case.hidden = case.weight[tokens] * case.hidden
    exact = case.exact
    case.exact = [exact[1][tokens] * exact[0], *exact[1:]]
    expected, case.exact = case.expected_terms().mean(), exact
    case.check(case.loss(), expected)


def test_backward_can_run_again_and_reads_no_per_row_input():
    for reduction in "mean", "none":
        case = Case()
        expected = case.expected_terms().mean() / 3
        kept = case.actions
        with torch.inference_mode():
            case.actions, case.old = kept.clone(), case.old.clone()
        found = case.loss(reduction=reduction).mean() / 3
        with torch.inference_mode():
            case.actions.zero_(), case.old.zero_()
        case.check(found, expected, retain_graph=True)
        case.check(found, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_derivative_is_refused(reduction):
    case = Case()
    (first,) = torch.autograd.grad(
        case.loss(reduction=reduction).sum(), case.bias, create_graph=True
    )
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.square().sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradient_checkpointing(reentrant, reduction):
    def objective(hidden):
        case.hidden = hidden * 1
        return case.loss(reduction=reduction).mean() / 3

    case = Case()
    checkpoint(objective, case.hidden, use_reentrant=reentrant).backward()
    (case.expected_terms().mean() / 3).backward()
    for leaf, exact in zip(case.leaves, case.exact, strict=True):
        assert relative_error(leaf.grad, exact.grad) <= 1e-12


def test_torch_func_sees_every_gradient():
    def objective(hidden, weight, bias):
        def one(hidden, *rows):
            return linear_ppo_clipped_loss(hidden, weight, *rows, bias=bias)

        return torch.vmap(one)(hidden, case.actions, case.old, case.advantages).mean()

    case = Case()
    found = torch.func.grad(objective, argnums=(0, 1, 2))(*case.leaves)
    expected = torch.autograd.grad(case.expected_terms().mean(), case.exact)
    assert max(map(relative_error, found, expected)) <= 1e-12


@pytest.mark.slow
def test_compiles_as_one_graph_and_not_again_for_each_scheduled_value():
    def objective(epsilon):
        loss, stats = case.loss(epsilon, mask=case.mask, return_stats=True)
        return loss + stats.entropy - stats.entropy + case.rows()[1].mean()

    case = Case(torch.float32)
    compiled = torch.compile(objective, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for epsilon in 0.6, 0.3, 0.2, 0.05:
            log_probs, entropy = case.expected_rows()
            terms = oracle.clipped_terms(log_probs, case.old, case.advantages, epsilon)
            case.check(compiled(epsilon), terms[case.mask].mean() + entropy.mean())


@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e4])
def test_a_cap_of_any_size_keeps_its_digits(device, softcap):
    case = Case(torch.float32, device, softcap=softcap)
    assert relative_error(case.rows()[0], case.expected_rows()[0]) <= 2e-7


@pytest.mark.parametrize("chunk_rows", [7, 1000])
def test_chunk_rows_sets_the_one_buffer_and_not_the_result(chunk_rows):
    case = Case(torch.float32, width=2000)
    with profile(profile_memory=True) as run, torch.no_grad():
        case.loss(chunk_rows=chunk_rows)
    largest = max(event.self_cpu_memory_usage for event in run.events())
    assert largest == min(chunk_rows, N_ROWS) * 2000 * 4
    case.check(case.loss(chunk_rows=chunk_rows), case.expected_terms().mean())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_cpu_multiplies_in_float32_under_autocast(reduction):
    case = Case(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(case.rows()[0], case.expected_rows()[0]) <= 1e-6
        case.check(case.loss(reduction=reduction).mean(), case.expected_terms().mean())


def test_a_vocabulary_group_of_one_rank_changes_nothing(device, monkeypatch):
    """This puts the collectives on the device. tests/ppo/test_distributed.py has two ranks."""
    for library in "GLOO", "NCCL":
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        case = Case(device=device, softcap=3.0, vocabulary_group=distributed.group.WORLD)
        case.check(case.loss(), case.expected_terms().mean())
    finally:
        distributed.destroy_process_group()


def test_the_fakes_describe_the_operators():
    case = Case(torch.bfloat16)
    actions, mask, old = (each.flatten() for each in (case.actions, case.mask, case.old))
    layer = [each.detach() for each in (case.hidden.flatten(0, 1), case.weight, case.bias)]
    layer += torch.bfloat16, None, None, pack(Options(softcap=5.0))
    rows = actions, mask, old, old, None, None
    for operator, arguments in [
        (linear_operators.linear_log_probs_and_entropy, (actions, mask)),
        (linear_operators.linear_ppo_terms, rows),
        (linear_operators.linear_ppo_sum, (*rows, True, False, True)),
        (linear_operators.linear_gradients, (actions, old, old, False, True, False)),
    ]:
        checks = "test_schema", "test_faketensor"
        results = torch.library.opcheck(
            operator.registered, (*layer, *arguments), test_utils=checks
        )
        assert set(results.values()) == {"SUCCESS"}


def test_a_bad_row_is_named_on_the_cpu_and_nan_on_cuda(torch_target, device):
    case = Case(device=device)
    case.actions[3, 5] = WIDTH
    if torch_target.name == "torch":
        with pytest.raises(ValueError, match=r"actions, row 41: 130 is outside \[0, 130\)"):
            case.loss(mask=case.mask)
    else:
        assert case.loss(mask=case.mask).isnan()
        assert case.rows()[0].isnan().nonzero().tolist() == [[3, 5]]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight", torch.zeros(HIDDEN, WIDTH), r"weight must have shape \(K, 16\)"),
        ("weight", torch.zeros(0, HIDDEN), "bias must have shape"),
        ("weight", torch.nn.Linear(2, 2), "weight must be a torch tensor, not Linear"),
        ("weight", torch.zeros(WIDTH, HIDDEN, dtype=torch.int8), "weight must be a floating-point"),
        ("bias", torch.zeros(WIDTH, device="meta"), "mixed devices: bias is on meta"),
        ("head", {"chunk_rows": 0}, "chunk_rows must be a positive integer"),
        ("head", {"vocabulary_group": 2}, "vocabulary_group must be a ProcessGroup"),
        ("hidden", torch.zeros(4, 13, HIDDEN), "actions must have the leading shape of hidden"),
        ("head", {"softcap": 0.0}, "softcap must be above 0"),
        ("head", {"mask": torch.full((4, 12), 0.5)}, "mask, row 0: must be 0 or 1"),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    case = Case()
    setattr(case, name, value)
    for function in case.rows, case.loss:
        with pytest.raises(ValueError, match=message):
            function()
