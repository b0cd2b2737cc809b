"""Times PPO's loss and its gradient beside torch, torch.compile, jax.jit, Liger and a plain copy.

python benchmarks/loss.py [--device cuda] [--write]
"""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's best set-up; it reads this only once

import argparse
import importlib.util

import torch
from measuring import (
    EPSILON,
    check_agreement,
    clipped,
    hardware,
    median_seconds,
    peak_bytes,
    plain_loss,
)
from reporting import publish, table

import trustclip as tc
from trustclip.torch import log_probs_and_entropy, ppo_clipped_loss

SHAPES = [(64, 2), (256, 18), (65_536, 4), (65_536, 18), (4_096, 1_024), (1_024, 50_257)]
CASES = {"cpu": [(*shape, torch.float32) for shape in SHAPES]}
CASES["cuda"] = [*CASES["cpu"], (8_192, 151_936, torch.bfloat16)]
PEERS = {"cpu": ("torch.compile", "jax.jit"), "cuda": ("torch.compile", "Liger")}


def make_inputs(n_rows, width, dtype, device):
    torch.manual_seed(0)
    logits = torch.randn(n_rows, width, dtype=dtype, device=device)
    actions = torch.randint(width, (n_rows,), device=device)
    advantages = torch.randn(n_rows, device=device)
    old = log_probs_and_entropy(logits, actions)[0] + 0.1 * torch.randn_like(advantages)
    return logits, actions, old, advantages


def through_autograd(function, logits, *rows):
    leaf = logits.detach().requires_grad_()
    return lambda: torch.autograd.grad(function(leaf, *rows), leaf)


def liger_side(logits, *rows):
    from liger_kernel.transformers import LigerCrossEntropyLoss

    cross_entropy = LigerCrossEntropyLoss(reduction="none", loss_dtype=torch.float32, in_place=True)

    def loss(logits, actions, old, advantages):
        return clipped(-cross_entropy(logits, actions), old, advantages)

    # Liger writes the gradient over its input, so it gets logits of its own. Only its first result
    # is checked: later calls do the same work on other numbers.
    return through_autograd(loss, logits.clone(), *rows)


def jax_side(arrays):
    import jax
    import jax.numpy as jnp

    def loss(logits, actions, old, advantages):
        taken = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[:, None], axis=1)[:, 0]
        ratio = jnp.exp(taken - old)
        held = jnp.clip(ratio, 1 - EPSILON, 1 + EPSILON)
        return -jnp.minimum(ratio * advantages, held * advantages).mean()

    step, arrays = jax.jit(jax.value_and_grad(loss)), [jnp.asarray(each) for each in arrays]
    return lambda: jax.block_until_ready(step(*arrays))[1:]


def make_sides(tensors, peers):
    logits, loss = tensors[0], tc.PPOClippedLoss()
    arrays = tensors if logits.is_cuda else [each.numpy().copy() for each in tensors]

    def through_class():
        loss.forward(*arrays, EPSILON)
        return (loss.backward(),)

    sides = {
        "function": through_autograd(ppo_clipped_loss, *tensors),
        "class": through_class,
        "torch eager": through_autograd(plain_loss, *tensors),
    }
    if "torch.compile" in peers:
        torch.compiler.reset()
        compiled = torch.compile(plain_loss, dynamic=False)
        sides["torch.compile"] = through_autograd(compiled, *tensors)
    if "jax.jit" in peers:
        sides["jax.jit"] = jax_side(arrays)
    if "Liger" in peers and importlib.util.find_spec("liger_kernel"):
        sides["Liger"] = liger_side(*tensors)
    check_agreement(sides, logits.dtype)
    ready = torch.empty_like(logits)
    return sides | {"copy": lambda: ready.copy_(logits)}


def measure(device, cases, peers, rounds):
    """A table of times and of leads, and notes on the last case."""
    rows = []
    for n_rows, width, dtype in cases:
        sides = make_sides(make_inputs(n_rows, width, dtype, device), peers)
        seconds = median_seconds(sides, device, rounds)
        rival = "torch.compile" if "torch.compile" in sides else "torch eager"
        fastest = min(t for name, t in seconds.items() if name not in ("function", "class", "copy"))
        shape = f"{n_rows:,} x {width:,}" + (" bfloat16" if dtype == torch.bfloat16 else "")
        leads = seconds[rival] / seconds["function"], fastest / seconds["class"]
        times = [f"{t * 1e6:,.0f}" for t in seconds.values()]
        rows.append([shape, *times, *(f"{lead:.1f}x" for lead in leads)])

    size = n_rows * width * dtype.itemsize
    peaks = ", ".join(
        f"{name} {peak_bytes(side, device)[0] / size:.2f}x"
        for name, side in sides.items()
        if name not in ("class", "jax.jit", "copy")
    )
    notes = f"Peak extra memory at {shape}, as a multiple of the logits: {peaks}."
    if device == "cuda":
        # A copy moves the logits twice. Forward reads them, and backward reads and writes them.
        share = 1.5 * seconds["copy"] / seconds["function"]
        notes += f" The function moves them at {share:.0%} of the copy's bandwidth."
    header = ["N x K, µs", *seconds, f"{rival} / function", "fastest peer / class"]
    return f"{table(header, rows)}\n\n{notes}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    device = options.device
    text = measure(device, CASES[device], PEERS[device], options.rounds)
    publish(f"loss-{device}", f"On {hardware(device)}.\n\n{text}", options.write)


if __name__ == "__main__":
    main()
