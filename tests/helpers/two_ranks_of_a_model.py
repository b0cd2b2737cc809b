"""Run by torchrun: a language model's gradients on two ranks, against one process's."""

import copy
import sys
from pathlib import Path

import oracle
import pytest
import torch
from language_models import (
    StandIn,
    batch_for,
    gradients_of,
    hugging_face,
    own_rows,
    scaled_and_capped,
)
from oracle import relative_error
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

import trustclip as tc
from trustclip.torch import (
    CausalLMLoss,
    kernels,
    linear_log_probs_and_entropy,
    linear_ppo_clipped_loss,
)

errors = {}


def agree(name, found, expected):
    errors[name] = max(errors.get(name, 0), relative_error(found, expected))
    assert errors[name] <= 2e-5, (name, errors[name])


def data_parallel(name, model, wrap, reduction="sum"):
    """Each rank has two sequences, one at a time. Weights move between two such steps."""
    whole, batch = copy.deepcopy(model), batch_for(model)
    fused = wrap(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.02) for each in (model, whole)]
    with torch.no_grad():
        log_probs, _ = fused(**batch | {"old_log_probs": None, "advantages": None})
        agree(name, log_probs, own_rows(whole, **batch)[0])
    for _ in range(2):
        for row in 2 * RANK, 2 * RANK + 1:
            rows = {name: each[row, None] for name, each in batch.items()}
            fused(**rows, reduction=reduction).sum().backward()
        log_probs, _, kept = own_rows(whole, **batch)
        terms = oracle.clipped_terms(log_probs, batch["old_log_probs"], batch["advantages"])
        (terms[kept].sum() / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
        agree(name, gradients_of(model), gradients_of(whole))


def sharded(*parts, around_the_loss):
    def wrap(model):
        for part in parts:
            fully_shard(part(model))
        if around_the_loss:
            return fully_shard(CausalLMLoss(model))
        return CausalLMLoss(fully_shard(model))

    return wrap


def check_wrappers(model_of, layer, head):
    for reduction in "sum", "none":
        for wrap in (
            lambda model: DistributedDataParallel(CausalLMLoss(model)),
            lambda model: CausalLMLoss(DistributedDataParallel(model, find_unused_parameters=True)),
        ):
            data_parallel("DDP", model_of(tied=True), wrap, reduction)
        for outer in False, True:
            data_parallel(
                "FSDP2", model_of(tied=True), sharded(layer, around_the_loss=outer), reduction
            )
            wrap = sharded(layer, head, around_the_loss=outer)
            data_parallel("FSDP2", model_of(tied=False), wrap, reduction)


def check_mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    model, unwrapped = StandIn(), CausalLMLoss(StandIn().bfloat16())
    batch = batch_for(model)
    for part in model.layer, model.head:
        fully_shard(part, mp_policy=policy)
    fused = fully_shard(CausalLMLoss(model), mp_policy=policy)
    for each in fused, unwrapped:
        with torch.no_grad():
            old, _ = each(**batch | {"old_log_probs": None, "advantages": None})
        loss, stats = each(**batch | {"old_log_probs": old}, return_stats="all")
        assert torch.equal(stats.log_probs, old)
        assert stats.approx_kl == 0
        loss.backward()
    agree("FSDP2 in bfloat16", gradients_of(fused), gradients_of(unwrapped).float())


def check_the_advice_for_a_sharded_head():
    torch.manual_seed(0)
    head, hidden, tokens = torch.nn.Linear(8, 21), torch.randn(2, 5, 8), torch.randint(21, (2, 5))
    oracle.log_probs_and_entropy(head(hidden), tokens)[0].mean().backward()
    expected = gradients_of(head)
    placements = [Partial("avg")] * fully_shard(head).weight.device_mesh.ndim
    weight, bias = (each.full_tensor(grad_placements=placements) for each in head.parameters())
    rows = linear_log_probs_and_entropy(hidden[RANK], weight, tokens[RANK], bias=bias)
    rows[0].mean().backward()
    agree("a gathered head", gradients_of(head), expected)


def check_a_split_vocabulary(widths, reduction, softcap):
    torch.manual_seed(0)
    shapes = (3, 10, 8), (sum(widths), 8), (sum(widths),)
    exact = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    own = [exact[0], *(each.split(widths)[RANK] for each in exact[1:])]
    hidden, weight, bias = own = [each.detach().float().requires_grad_() for each in own]
    tokens, advantages = torch.randint(sum(widths), (3, 10)), torch.randn(3, 1)
    tokens[0, :4] = torch.tensor([0, widths[0] - 1, widths[0], sum(widths) - 1])
    logits = torch.nn.functional.linear(*exact)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    log_probs, entropy = oracle.log_probs_and_entropy(logits, tokens, 0.9)
    old, mask = log_probs.detach() + 0.3 * torch.randn(3, 10), torch.arange(30).view(3, 10) % 7 < 6
    terms = oracle.clipped_terms(log_probs, old, advantages) - 0.05 * entropy
    terms = (terms + 0.1 * oracle.kl_estimate(log_probs, old))[mask]
    layer = {
        "bias": bias, "softcap": softcap, "temperature": 0.9, "mask": mask, "chunk_rows": 16,
        "vocabulary_group": distributed.group.WORLD,
    }  # fmt: skip
    with profile(record_shapes=True) as run:
        loss, stats = linear_ppo_clipped_loss(
            hidden, weight, tokens, old, advantages, entropy_coef=0.05, ref_log_probs=old,
            kl_coef=0.1, reduction=reduction, return_stats="all", **layer,
        )  # fmt: skip
    sent = [e.input_shapes[0] for e in run.events() if e.name.startswith("gloo:")]
    assert sent == [[1], [5, 16], [5, 10], *[[30, 8]] * (reduction == "sum")], sent
    rows = linear_log_probs_and_entropy(hidden, weight, tokens, **layer)
    agree("a split vocabulary", torch.stack(stats[-2:]), torch.stack([log_probs, entropy]) * mask)
    for found, expected in (
        (loss.sum(), terms.sum()),
        (sum(rows).sum(), (log_probs + entropy)[mask].sum()),
    ):
        wanted = torch.autograd.grad(expected, exact, retain_graph=True)
        wanted = [wanted[0], *(each.split(widths)[RANK] for each in wanted[1:])]
        for one, other in zip(
            [found, *torch.autograd.grad(found, own)], [expected, *wanted], strict=True
        ):
            agree("a split vocabulary", one, other)


def check_that_both_ranks_refuse_bad_rows():
    hidden, weight, tokens = torch.ones(3, 2), torch.ones(4, 2), torch.tensor([7, 8, 0])
    group = {"vocabulary_group": distributed.group.WORLD}
    with pytest.raises(ValueError, match=r"row 1: action 8 is not one of \[0, 8\)"):
        linear_log_probs_and_entropy(hidden, weight, tokens, **group)
    weight[1] = torch.nan if RANK else 1
    with pytest.raises(ValueError, match="row 0: the loss is not finite"):
        linear_log_probs_and_entropy(hidden, weight, tokens * 0, **group)


def check_hugging_face(folder):
    """Gemma 2 ties its head and caps its logits. TRL's trainer wraps it in DDP by itself."""
    import grpo

    def checkpointed():
        model = hugging_face("gemma2")
        model.activation_checkpointing_enable()
        return model

    data_parallel("DDP", checkpointed(), lambda model: DistributedDataParallel(CausalLMLoss(model)))
    for outer in False, True:
        wrap = sharded(lambda model: model.model.layers[0], around_the_loss=outer)
        data_parallel("FSDP2", checkpointed(), wrap)
    for loss_type in "dapo", "vespo":
        error, ours, theirs = grpo.compare(
            "gemma2", folder, loss_type=loss_type, beta=0.1, use_cpu=True, ddp_backend="gloo"
        )
        errors[f"TRL, {loss_type}"] = error
        assert error <= 2e-5
        assert ours[1] == pytest.approx(theirs[1], rel=1e-4, abs=1e-4)


def check_stand_ins(backends):
    check_wrappers(
        lambda tied: StandIn(scaled_and_capped, tied), lambda m: m.layer, lambda m: m.head
    )
    check_mixed_precision()
    check_the_advice_for_a_sharded_head()
    check_that_both_ranks_refuse_bad_rows()
    for name in backends:
        kernels.backend_for = lambda _, name=name: tc.get_backend(name)
        check_a_split_vocabulary([70, 5], "sum", softcap=None)
        check_a_split_vocabulary([3, 90], "none", softcap=3.0)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    RANK = distributed.get_rank()
    if sys.argv[1] == "hugging_face":
        check_hugging_face(Path(sys.argv[2]))
    else:
        check_stand_ins(sys.argv[1:])
    print(f"rank {RANK} agrees:", {name: f"{error:.1e}" for name, error in errors.items()})
    distributed.destroy_process_group()
