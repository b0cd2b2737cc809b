"""What the loss benchmarks share: the plain formula, and how sides are checked and measured.

A side is a function that computes the loss and returns its gradients.
"""

import ctypes
import re
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from reporting import machine

EPSILON = 0.2


def clipped(log_probs, old, advantages):
    ratio = (log_probs - old).exp()
    held = ratio.clamp(1 - EPSILON, 1 + EPSILON)
    return -torch.minimum(ratio * advantages, held * advantages).mean()


def plain_loss(logits, actions, old, advantages):
    log_probs = logits.float().log_softmax(-1).gather(-1, actions[:, None])[:, 0]
    return clipped(log_probs, old, advantages)


def hardware(device):
    name = torch.cuda.get_device_name() if device == "cuda" else machine()
    return f"{name}, torch {torch.__version__}"


def check_agreement(sides, dtype):
    """Every side has to give torch eager's gradients, or its time means nothing."""

    def first_rows(side):
        parts = [part[:256] for part in side()]
        parts = [part if torch.is_tensor(part) else torch.tensor(np.array(part)) for part in parts]
        return [part.to("cpu", torch.float64) for part in parts]

    expected = first_rows(sides["torch eager"])
    for name, side in sides.items():
        if name == "torch eager":
            continue
        for found, wanted in zip(first_rows(side), expected, strict=True):
            error = (found - wanted).norm() / wanted.norm()
            assert error < (2e-5 if dtype == torch.float32 else 0.1), f"{name} is off by {error}"


def median_seconds(sides, device, rounds, window=0.1):
    """Sides take turns. In each, a side is called for `window` seconds, and at least once."""
    samples = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            time.sleep(0.3 * window)  # the last side's threads spin for a while before they sleep
            turn, deadline = [], time.perf_counter() + window
            while not turn or time.perf_counter() < deadline:
                start = time.perf_counter()
                side()
                if device == "cuda":
                    torch.cuda.synchronize()
                turn.append(time.perf_counter() - start)
            samples[name] += turn[1:] or turn  # the first call of a turn warms the caches
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(side, device):
    """How far memory rises during one call, and how much of that is the gradients it returns."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients = side()
        peak = torch.cuda.max_memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or a side could use freed pages without being charged
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _resident("VmRSS")
        gradients = side()
        peak = _resident("VmHWM")
    return peak - before, sum(gradient.nbytes for gradient in gradients)


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
