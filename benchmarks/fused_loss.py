"""Times the loss fused with the output layer beside torch eager, TRL, Liger and its three products.

python benchmarks/fused_loss.py [--write]
"""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's best set-up; it reads this only once

import argparse
import importlib.util
from typing import NamedTuple

import torch
from measuring import (
    EPSILON,
    check_agreement,
    clipped,
    hardware,
    median_seconds,
    peak_bytes,
)
from reporting import publish, table

from trustclip.torch import linear_log_probs_and_entropy, linear_ppo_clipped_loss

TRL_TILE_WIDTH = 32_768  # what TRL's trainers use
SEQUENCES = 8


class Size(NamedTuple):
    n_rows: int
    hidden: int
    width: int
    dtype: torch.dtype

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.n_rows:,} rows, {self.hidden:,} wide, {self.width:,} tokens, {dtype}"


SIZES = {
    "cpu": Size(2_048, 896, 50_257, torch.float32),
    "cuda": Size(8_192, 4_096, 151_936, torch.bfloat16),
}


def ours(hidden, weight, actions, old, advantages, mask, chunk_rows=None):
    return linear_ppo_clipped_loss(
        hidden, weight, actions, old, advantages, EPSILON, mask=mask, chunk_rows=chunk_rows
    )


def eager(hidden, weight, actions, old, advantages, mask):
    """The usual code: it projects every row, and masks the terms."""
    log_probs = (hidden @ weight.T).float().log_softmax(-1).gather(-1, actions[..., None])[..., 0]
    return clipped(log_probs[mask], old[mask], advantages.expand_as(mask)[mask])


def trl(hidden, weight, actions, old, advantages, mask):
    """It gets only the rows kept, and is asked for nothing but log-probabilities."""
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    log_probs, *_ = ChunkedLogProbFunction.apply(
        hidden[mask], weight, None, actions[mask], 1.0, TRL_TILE_WIDTH, None, 1.0, ()
    )
    return clipped(log_probs, old[mask], advantages.expand_as(mask)[mask])


def liger(hidden, weight, actions, old, advantages, mask):
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")
    return loss(hidden, weight, actions, mask, advantages[:, 0], old_per_token_logps=old)[0]


PEERS = {"TRL": ("trl", trl), "Liger": ("liger_kernel", liger)}


def make_inputs(size, device, share_kept=1.0):
    """On policy, so no row is clipped: the fused loss's worst case."""
    torch.manual_seed(0)
    shape, like = (SEQUENCES, size.n_rows // SEQUENCES), {"dtype": size.dtype, "device": device}
    hidden = torch.randn(*shape, size.hidden, **like).requires_grad_()
    weight = (torch.randn(size.width, size.hidden, **like) / size.hidden**0.5).requires_grad_()
    actions = torch.randint(size.width, shape, device=device)
    with torch.no_grad():
        old, _ = linear_log_probs_and_entropy(hidden, weight, actions)
    mask = (torch.arange(shape[1], device=device) < share_kept * shape[1]).repeat(SEQUENCES, 1)
    return hidden, weight, actions, old, torch.randn(SEQUENCES, 1, device=device), mask


def side(function, inputs):
    return lambda: torch.autograd.grad(function(*inputs), inputs[:2])


def three_products(hidden, weight, *_):
    """The whole products, into ready buffers, and nothing else."""
    hidden, weight = hidden.detach().flatten(0, 1), weight.detach()
    logits = hidden.new_zeros(len(hidden), len(weight))
    by_hidden, by_weight = torch.zeros_like(hidden), torch.zeros_like(weight)

    def run():
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=by_hidden)
        torch.mm(logits.T, hidden, out=by_weight)

    return run


def extra_memory(run, size, device):
    """Beyond the two gradients, as a share of the logits."""
    peak, gradients = peak_bytes(run, device)
    return (peak - gradients) / (size.n_rows * size.width * size.dtype.itemsize)


def measure(device, size, peers, rounds):
    functions = {"trustclip": ours, "torch eager": eager}
    absent = [name for name in peers if not importlib.util.find_spec(PEERS[name][0])]
    functions |= {name: PEERS[name][1] for name in peers if name not in absent}
    columns = {}
    for title, share_kept in ("every row", 1.0), ("half masked", 0.5):
        inputs = make_inputs(size, device, share_kept)
        sides = {name: side(function, inputs) for name, function in functions.items()}
        check_agreement(sides, size.dtype)
        if share_kept == 1:
            memory = {name: f"{extra_memory(run, size, device):.2f}" for name, run in sides.items()}
            sides["three products alone"] = three_products(*inputs)
        seconds = median_seconds(sides, device, rounds)
        columns[f"ms, {title}"] = {name: f"{t * 1e3:,.0f}" for name, t in seconds.items()}
        leads = {name: f"{t / seconds['trustclip']:.2f}x" for name, t in seconds.items()}
        columns[f"/ trustclip, {title}"] = leads
    columns["extra memory, in logits"] = memory

    doubled = size._replace(n_rows=2 * size.n_rows)
    twice = extra_memory(side(ours, make_inputs(doubled, device)), size, device)
    names = columns["ms, every row"]
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    notes = f"With twice the rows, trustclip's extra memory is {twice:.2f} of the same logits."
    notes += "".join(f" {name} is not installed." for name in absent)
    return f"{size}:\n\n{table(['side', *columns], rows)}\n\n{notes}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    text = measure("cpu", SIZES["cpu"], ["TRL"], options.rounds)
    publish("fused-loss", f"On {hardware('cpu')}. {text}", options.write)


if __name__ == "__main__":
    main()
