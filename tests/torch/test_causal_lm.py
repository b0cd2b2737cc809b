"""CausalLMLoss against each model's own logits."""

import re
from functools import partial

import pytest
import torch
from language_models import (
    FAMILIES,
    OTHER_FAMILIES,
    VOCABULARY,
    StandIn,
    batch_for,
    gradients_of,
    hugging_face,
    own_loss,
    own_rows,
    scaled_and_capped,
    tokenizer,
)
from oracle import relative_error
from processes import ROOT
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.profiler import profile

from trustclip.torch import CausalLMLoss


def assert_matches_its_own_logits(model, tolerance=1e-5):
    batch, fused = batch_for(model) | {"temperature": 0.8}, CausalLMLoss(model)
    losses, gradients = [], []
    for loss_of in fused, lambda **batch: own_loss(model, **batch):
        torch.manual_seed(2)
        losses.append(loss_of(**batch))
        losses[-1].backward()
        gradients.append(gradients_of(model))
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=tolerance)
    assert relative_error(*gradients) <= tolerance

    del batch["old_log_probs"], batch["advantages"]
    model.eval()
    for found, expected in zip(fused(**batch), own_rows(model, **batch), strict=False):
        assert relative_error(found, expected) <= tolerance
        gradients = []
        for rows in found, expected:
            rows.sin().sum().backward(retain_graph=True)
            gradients.append(gradients_of(model))
        assert relative_error(*gradients) <= tolerance


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y / 3, scaled_and_capped])
def test_a_scale_and_a_cap_are_found_by_what_they_do(finish, tied):
    assert_matches_its_own_logits(StandIn(finish, tied))


def test_a_head_that_is_padded_beyond_the_vocabulary():
    model = StandIn(lambda y: scaled_and_capped(y[..., :VOCABULARY]))
    model.head = torch.nn.Linear(model.head.in_features, VOCABULARY + 7)
    assert_matches_its_own_logits(model)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter runs on NumPy
def test_on_each_backend(torch_target):
    model = StandIn(scaled_and_capped, tied=True)
    batch = batch_for(model)
    own_loss(model, **batch).backward()
    expected, fused = gradients_of(model), CausalLMLoss(model).to(torch_target.device)
    fused(**{name: each.to(torch_target.device) for name, each in batch.items()}).backward()
    assert relative_error(gradients_of(model), expected) <= 1e-5


def test_a_cap_is_found_while_the_logits_are_still_too_small_to_show_it():
    model = StandIn(lambda y: 30 * (y / 30).tanh())
    batch, fused = batch_for(model), CausalLMLoss(model)
    with torch.inference_mode():
        fused(**batch)
        assert not torch.is_grad_enabled()
    model.head.weight.data *= 100
    del batch["old_log_probs"], batch["advantages"]
    assert relative_error(fused(**batch)[0], own_rows(model, **batch)[0]) <= 1e-5


def test_half_precision_and_autocast():
    assert_matches_its_own_logits(StandIn(scaled_and_capped).bfloat16(), tolerance=2**-5)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_its_own_logits(StandIn(scaled_and_capped), tolerance=2**-5)


@pytest.fixture
def mesh(monkeypatch):
    """One rank, in this process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize("output_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("around_the_loss", [True, False])
def test_fsdp2s_mixed_precision_rounds_no_argument_or_result(mesh, around_the_loss, output_dtype):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=output_dtype)
    shard = partial(fully_shard, mesh=mesh, mp_policy=policy)
    model, unwrapped = StandIn(), CausalLMLoss(StandIn().bfloat16())
    batch = batch_for(model)
    input_ids, off_policy, advantages = map(batch.pop, ["input_ids", "old_log_probs", "advantages"])
    shard(model.layer)
    fused = shard(CausalLMLoss(model)) if around_the_loss else CausalLMLoss(shard(model))
    with torch.no_grad():
        old, _ = fused(input_ids, **batch)
        _, stats = fused(input_ids, old, advantages, **batch, return_stats="all")
    assert old.dtype == torch.float32
    assert torch.equal(stats.log_probs, old)
    assert stats.approx_kl == 0

    batch |= {
        "ref_log_probs": off_policy - 0.1, "kl_coef": 0.3, "weights": advantages.cos(),
        "denominator": torch.tensor(257.0),  # bfloat16 has no 257
    }  # fmt: skip
    found, expected = (
        each(input_ids, off_policy, advantages=advantages, **batch) for each in (fused, unwrapped)
    )
    assert torch.equal(found, expected)
    (found + expected).backward()
    assert torch.equal(gradients_of(fused), gradients_of(unwrapped).float())


@pytest.mark.parametrize("name", ["old_log_probs", "ref_log_probs"])
def test_log_probabilities_that_a_wrapper_further_out_has_rounded_are_refused(mesh, name):
    model = StandIn()
    batch = batch_for(model)
    batch[name] = batch.pop("old_log_probs")
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fused = fully_shard(Outer(CausalLMLoss(model)), mesh=mesh, mp_policy=policy)
    with pytest.raises(ValueError, match=f"{name} arrived as torch.bfloat16.*wrap the model alone"):
        fused(**batch)


class Outer(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**batch)


def test_the_logits_are_never_whole_and_the_model_is_left_as_it_was():
    model, calls = StandIn(), []
    batch, fused = batch_for(model), CausalLMLoss(model)
    model.layer.eval()
    model.layer.register_forward_hook(lambda *_: calls.append(1))
    fused(**batch)
    with profile(record_shapes=True) as run:
        fused(**batch, chunk_rows=5).backward()
    shapes = [shape for event in run.events() for shape in event.input_shapes]
    assert max(torch.Size(s[:-1]).numel() for s in shapes if s[-1:] == [VOCABULARY]) == 16  # H
    assert len(calls) == 3  # one check, and two calls
    assert (model.training, model.layer.training) == (True, False)
    assert not model.head._forward_hooks
    assert not model.head._forward_pre_hooks


def test_micro_batches_sum_to_the_whole():
    model = StandIn()
    batch, fused = batch_for(model), CausalLMLoss(model)
    own_loss(model, **batch).backward()
    expected, n_tokens = gradients_of(model), own_rows(model, **batch)[2].sum()
    for rows in slice(1), slice(1, 4):
        fused(**{name: each[rows] for name, each in batch.items()}, denominator=n_tokens).backward()
    assert relative_error(gradients_of(model), expected) <= 1e-5


@pytest.mark.slow
def test_a_compiled_model_stays_compiled_and_is_right_on_every_call():
    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    model, graphs, runs = StandIn(scaled_and_capped), [], []
    batch, compiled = batch_for(model), torch.compile(model, backend=backend)
    compiled(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
    with pytest.raises(ValueError, match=r"torch\.compiler\.reset"):
        CausalLMLoss(compiled)(**batch)
    torch.compiler.reset()
    fused = CausalLMLoss(compiled)
    fused(**batch)
    n_graphs, n_runs = len(graphs), len(runs)
    batch["advantages"] = batch["advantages"].roll(1)
    assert fused(**batch).item() == pytest.approx(own_loss(model, **batch).item(), 1e-5)
    assert len(graphs) == n_graphs
    assert len(runs) > n_runs
    assert torch.compile(CausalLMLoss(model), backend="eager")(**batch).item() == pytest.approx(
        own_loss(model, **batch).item(), 1e-5
    )


class Adapted(torch.nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden)


def with_head(change):
    model = StandIn()
    change(model)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.nn.Linear(2, 2), "a Linear has none"),
        (with_head(lambda m: setattr(m, "head", Adapted(16, 61))), "Adapted, not a"),
        (with_head(lambda m: setattr(m.head, "forward", lambda x: x @ m.head.weight.T)), "differ"),
        (with_head(lambda m: m.head.register_forward_hook(lambda *a: a[2].relu())), "differ by"),
        (StandIn(lambda y: y.clamp(-20, 20)), "differ by"),
        (StandIn(lambda y: y + torch.arange(VOCABULARY) / 100), "differ by"),
        (StandIn(lambda y: y.index_fill(-1, torch.tensor(7), -torch.inf)), "differ by"),
        (StandIn(torch.nn.PReLU(init=1.0)), "trained weights after it"),
        (StandIn(lambda y: -y), "by a positive number"),
        (StandIn(lambda y: y[..., 11:]), "differ by"),
        (StandIn(lambda y: y.repeat(1, 1, 2)), "changes the shape"),
    ],
)  # fmt: skip
def test_a_model_that_it_does_not_match_is_refused(model, message):
    with pytest.raises(ValueError, match=f"cannot be fused: .*{message}.*ppo_clipped_loss"):
        CausalLMLoss(model)(**batch_for(StandIn()))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", torch.zeros(9), r"input_ids must have shape \(B, T\)"),
        ("old_log_probs", torch.zeros(4, 9), "one column fewer than input_ids"),
        ("attention_mask", torch.ones(4, 8), r"attention_mask must have shape \(4, 9\)"),
        ("advantages", None, "old_log_probs needs advantages"),
        ("mask", torch.full((4, 8), 0.5), "must be 0 or 1"),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    model = StandIn()
    with pytest.raises(ValueError, match=message):
        CausalLMLoss(model)(**batch_for(model) | {name: value})
    assert not model.head._forward_hooks


@pytest.mark.parametrize("family", FAMILIES | OTHER_FAMILIES)
def test_hugging_face_families(family):
    pytest.importorskip("transformers")
    assert_matches_its_own_logits(hugging_face(family))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    pytest.importorskip("transformers")
    model = hugging_face("gemma2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = batch_for(model)
    CausalLMLoss(model.train())(**batch).backward()
    found = gradients_of(model)
    own_loss(model, **batch).backward()
    assert relative_error(found, gradients_of(model)) <= 1e-5


def with_lora(family, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    return peft.get_peft_model(hugging_face(family), config)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "lm_head"]}),
        ("gemma2", {"target_modules": ["lm_head"], "use_rslora": True}),
        ("phi", {"target_modules": ["lm_head"], "lora_bias": True}),
        ("cohere", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_lora_on_the_head(family, options):
    model = with_lora(family, **options)
    for each in model.parameters():
        each.data += 0.1 * torch.randn_like(each) * each.requires_grad
    assert_matches_its_own_logits(model)
    batch, fused = batch_for(model), CausalLMLoss(model)
    adapted = fused(**batch).item()
    with model.disable_adapter():
        assert fused(**batch).item() == pytest.approx(own_loss(model, **batch).item(), abs=1e-5)
        assert fused(**batch).item() != pytest.approx(adapted, abs=1e-3)
    if family == "llama":
        model.merge_adapter()
        assert fused(**batch).item() == pytest.approx(adapted, abs=1e-5)


def test_loras_dropout_acts_in_training_alone_and_dora_is_refused():
    model = with_lora("llama", target_modules=["lm_head"], lora_dropout=0.5)
    batch, fused = batch_for(model), CausalLMLoss(model.train())
    assert fused(**batch) != fused(**batch)
    assert fused.eval()(**batch).item() == pytest.approx(own_loss(model, **batch).item(), abs=1e-5)
    with pytest.raises(ValueError, match="such as DoRA"):
        CausalLMLoss(with_lora("llama", target_modules=["lm_head"], use_dora=True))


def test_the_first_example_of_the_docs_runs(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    for each in hugging_face("llama"), tokenizer("<|endoftext|>"):
        each.save_pretrained("distilbert/distilgpt2")  # a folder of that name comes before the hub
    page, names = (ROOT / "docs" / "language-models.md").read_text(), {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert (names["stats"].log_probs < 0).sum(1).tolist() == [2, 3]
