"""Times PPO's loss and its gradient beside torch, torch.compile, jax.jit and a plain copy.

python benchmarks/loss.py [--device cuda] [--write]
"""

import argparse
import importlib.util
import re
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from reporting import machine, publish, table

import trustclip as tc
from trustclip.torch import log_probs_and_entropy, ppo_clipped_loss

SHAPES = [(64, 2), (256, 18), (65_536, 4), (65_536, 18), (4_096, 1_024), (1_024, 50_257)]
EPSILON = 0.2
OURS = ("class", "class, gradient held", "autograd")


def clipped(log_probs, old, advantages):
    ratio = (log_probs - old).exp()
    held = ratio.clamp(1 - EPSILON, 1 + EPSILON)
    return -torch.minimum(ratio * advantages, held * advantages).mean()


def plain_torch(logits, actions, old, advantages):
    log_probs = logits.float().log_softmax(-1).gather(-1, actions[:, None])[:, 0]
    return clipped(log_probs, old, advantages)


def liger(logits, actions, old, advantages):
    from liger_kernel.transformers import LigerCrossEntropyLoss

    # Liger writes the gradient over its input, so a fair run has to give it a copy.
    return clipped(
        -LigerCrossEntropyLoss(reduction="none")(logits.clone(), actions), old, advantages
    )


def jax_side(arrays):
    import jax
    import jax.numpy as jnp

    def loss(logits, actions, old, advantages):
        taken = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[:, None], axis=1)[:, 0]
        ratio = jnp.exp(taken - old)
        held = jnp.clip(ratio, 1 - EPSILON, 1 + EPSILON)
        return -jnp.minimum(ratio * advantages, held * advantages).mean()

    step, arrays = jax.jit(jax.value_and_grad(loss)), [jnp.asarray(each) for each in arrays]
    return lambda: jax.block_until_ready(step(*arrays))[1]


def make_sides(n_rows, width, dtype, device):
    """Name -> a function that computes the value and returns the gradient."""
    torch.manual_seed(0)
    logits = torch.randn(n_rows, width, dtype=dtype, device=device)
    actions = torch.randint(width, (n_rows,), device=device)
    advantages = torch.randn(n_rows, device=device)
    old = log_probs_and_entropy(logits, actions)[0] + 0.1 * torch.randn_like(advantages)
    tensors = (logits, actions, old, advantages)
    arrays = tensors if device == "cuda" else [each.numpy().copy() for each in tensors]

    def through_autograd(function):
        leaf = logits.detach().requires_grad_()
        return lambda: torch.autograd.grad(function(leaf, *tensors[1:]), leaf)[0]

    def through_class(hold):
        loss, held = tc.PPOClippedLoss(), [None]

        def run():
            loss.forward(*arrays, EPSILON)
            gradient = loss.backward()
            held[0] = gradient if hold else None
            return gradient

        return run

    torch.compiler.reset()
    sides = {
        "class": through_class(hold=False),
        "class, gradient held": through_class(hold=True),
        "autograd": through_autograd(ppo_clipped_loss),
        "torch eager": through_autograd(plain_torch),
        "torch.compile": through_autograd(torch.compile(plain_torch, dynamic=False)),
    }
    if device == "cpu":
        sides["jax.jit"] = jax_side(arrays)
    elif importlib.util.find_spec("liger_kernel"):
        sides["Liger-Kernel"] = through_autograd(liger)

    expected = sides["torch eager"]()[:256].float()
    for name, side in sides.items():
        found = side()[:256]
        found = found if torch.is_tensor(found) else torch.tensor(np.array(found))
        error = (found.float() - expected).norm() / expected.norm()
        assert error < 100 * torch.finfo(dtype).eps, f"{name} is off by {error}"

    source, ready = (torch.as_tensor(each) for each in (arrays[0], arrays[0] * 1))
    return sides | {"copy": lambda: ready.copy_(source)}


def median_seconds(sides, device, rounds):
    samples = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            time.sleep(0.03)  # the last side's threads spin for a while before they sleep
            side()
            deadline = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < deadline:
                side()
                if device == "cuda":
                    torch.cuda.synchronize()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_extra_bytes(side, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        side()
        return torch.cuda.max_memory_allocated() - before

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    side()
    return resident("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    cases = [(*shape, torch.float32) for shape in SHAPES]
    if options.device == "cuda":
        cases.append((8_192, 151_936, torch.bfloat16))

    times, ratios = [], []
    for n_rows, width, dtype in cases:
        sides = make_sides(n_rows, width, dtype, options.device)
        seconds = median_seconds(sides, options.device, options.rounds)
        fastest_peer = min(t for name, t in seconds.items() if name not in (*OURS, "copy"))
        shape = f"{n_rows:,} x {width:,}" + (" bfloat16" if dtype == torch.bfloat16 else "")
        times.append([shape, *(f"{t * 1e6:,.0f}" for t in seconds.values())])
        leads = [fastest_peer / seconds[name] for name in OURS[:2]]
        leads += [
            seconds["torch.compile"] / seconds["autograd"],
            seconds["class"] / seconds["copy"],
        ]
        ratios.append([shape, *(f"{lead:.1f}x" for lead in leads)])

    size = n_rows * width * dtype.itemsize
    peaks = ", ".join(
        f"{name} {peak_extra_bytes(sides[name], options.device) / size:.2f}x"
        for name in ("autograd", "torch eager", "torch.compile")
    )
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else machine()
    header = ["fastest peer / class", "the same, gradient held", "torch.compile / autograd"]
    parts = [
        f"Microseconds, on {hardware}, torch {torch.__version__}.",
        table(["N x K", *seconds], times),
        table(["N x K", *header, "class / copy"], ratios),
        f"Peak extra memory at {shape}, as a multiple of the logits: {peaks}.",
    ]
    if options.device == "cuda":
        # A copy moves the logits twice. Forward reads them, and backward reads and writes them.
        share = 1.5 * seconds["copy"] / seconds["autograd"]
        parts.append(f"Through autograd, {shape} runs at {share:.0%} of the copy's bandwidth.")
    publish(f"loss-{options.device}", "\n\n".join(parts), options.write)


if __name__ == "__main__":
    main()
