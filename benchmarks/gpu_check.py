"""Tests, tunes and times the CUDA code in under ten minutes, and writes the docs' table.

make gpu-check
python benchmarks/gpu_check.py --rehearse    # no GPU: tiny sizes, in Triton's interpreter
"""

import argparse
import contextlib
import importlib.util
import itertools
import subprocess
import sys
import tempfile
from functools import partial
from typing import NamedTuple
from unittest import mock

import fused_loss
import loss
import psutil
import torch
from measuring import check_agreement, hardware, median_seconds, plain_loss
from reporting import ROOT, benchmark_environment, publish, table

import trustclip as tc
from trustclip.backends import RowExtras
from trustclip.torch import kernels, ppo_clipped_loss
from trustclip.torch.language import output_layer

SECONDS = {"tests": 210, "trl": 70, "tiles": 70, "bandwidth": 30, "logits": 90, "fused": 100}
TEST_FILES = [
    "tests/losses/test_losses.py",
    *(f"tests/torch/test_{name}.py" for name in ("torch", "linear", "recipes", "causal_lm")),
    "tests/policies/test_torch_policy.py",
]


class Plan(NamedTuple):
    device: str
    tests: str
    logits: list
    """(rows, width, dtype). Tiles are searched on the last."""
    layer: fused_loss.Size
    odd_width: int
    tile_sizes: list
    warps: list
    chunk_rows: list
    peers: tuple
    rounds: int


ON_A_GPU = Plan(
    device="cuda",
    tests="cuda or plain",
    logits=[(65_536, 18, torch.float32), *loss.CASES["cuda"][-2:]],
    layer=fused_loss.SIZES["cuda"],
    odd_width=50_257,
    tile_sizes=[2_048, 4_096, 8_192, 16_384, 32_768],
    warps=[4, 8, 16],
    chunk_rows=[2_048, 4_096, 8_192],
    peers=loss.PEERS["cuda"],
    rounds=3,
)
REHEARSAL = Plan(
    device="cpu",
    tests="cuda and (worked or cnn)",
    logits=[(4, 100, torch.float32)],
    layer=fused_loss.Size(16, 8, 100, torch.float32),
    odd_width=67,
    tile_sizes=[32, 64],
    warps=[4],
    chunk_rows=[8, 16],
    peers=(),
    rounds=1,
)


def pytest_command(plan):
    has_workers = plan is ON_A_GPU and importlib.util.find_spec("xdist")  # most time is compiling
    workers = ["-n", "auto", "--maxprocesses", "8"] if has_workers else []
    return [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        *workers,
        "-k",
        plan.tests,
        *TEST_FILES,
    ]


def run_tests(title, command):
    finished = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(finished.stdout, file=sys.stderr)
    if finished.returncode:
        sys.exit(finished.returncode)
    return f"Tests of {title}: {finished.stdout.splitlines()[-1]}."


def compare_with_trl(_):
    if not importlib.util.find_spec("trl"):
        return "TRL is not installed, so our trainer was not tested."
    tests = ["tests/torch/test_trl.py", "-k", "each_loss_type or never_runs"]
    return run_tests("our trainer against TRL's", [sys.executable, "-m", "pytest", "-q", *tests])


def bandwidth(plan):
    """The row kernel on one chunk, padded as the output layer pads it, beside a copy."""
    run, (n_rows, _, even_width, dtype) = tc.get_backend("cuda").rl_rows, plan.layer
    alignment, rows = output_layer.CHUNKING["cuda"].alignment, []
    for width, softcap in (even_width, 0.0), (even_width, 30.0), (plan.odd_width, 0.0):
        buffer = torch.randn(n_rows, width + -width % alignment, dtype=dtype, device=plan.device)
        logits, spare = buffer[:, :width], torch.empty_like(buffer)
        actions, extras = (
            torch.randint(width, (n_rows,)).to(plan.device),
            RowExtras(softcap=softcap),
        )
        forward = partial(run, tc.RowOp.LogProbs, logits, actions, extras=extras)
        backward = partial(
            run, tc.RowOp.LogProbsGrad, logits, actions, *torch.ones(2, n_rows).to(plan.device),
            table=forward().table, spare=logits, extras=extras,
        )  # fmt: skip
        sides = {"copy": partial(spare.copy_, buffer), "forward": forward, "backward": backward}
        copy, reads, rewrites = median_seconds(sides, plan.device, plan.rounds).values()
        rate = f"{2 * buffer.nbytes / copy / 1e9:,.0f}"
        shares = f"{copy / 2 / reads:.0%}", f"{copy / rewrites:.0%}"  # forward only reads
        rows.append([f"{n_rows:,} x {width:,}", softcap or "none", rate, *shares])
    return table(["logits", "softcap", "copy, GB/s", "forward, of that", "backward"], rows)


def search(plan, candidates, expected, dtype):
    """Candidate -> seconds. A candidate whose gradients are wrong stops the search."""
    check_agreement({"torch eager": expected, **candidates}, dtype)
    return median_seconds(candidates, plan.device, plan.rounds)


def search_tiles(plan):
    from trustclip.backends.cuda import backend

    # A patch that decorates a function holds during each of its calls.
    inputs = loss.make_inputs(*plan.logits[-1], plan.device)
    side = loss.through_autograd(ppo_clipped_loss, *inputs)
    tilings = itertools.starmap(backend.Tiling, itertools.product(plan.tile_sizes, plan.warps))
    sides = {each: mock.patch.object(backend, "TILING", each)(side) for each in tilings}
    tiles = search(plan, sides, loss.through_autograd(plain_loss, *inputs), inputs[0].dtype)

    inputs = fused_loss.make_inputs(plan.layer, plan.device)
    sides = {
        rows: fused_loss.side(partial(fused_loss.ours, chunk_rows=rows), inputs)
        for rows in plan.chunk_rows
    }
    chunks = search(plan, sides, fused_loss.side(fused_loss.eager, inputs), plan.layer.dtype)

    by_size = [
        [f"{size:,}", *(f"{tiles[size, warps] * 1e6:,.0f}" for warps in plan.warps)]
        for size in plan.tile_sizes
    ]
    by_rows = [[f"{rows:,}", f"{seconds * 1e3:,.1f}"] for rows, seconds in chunks.items()]
    return "\n\n".join(
        [
            table(["tile size, µs", *(f"{warps} warps" for warps in plan.warps)], by_size),
            f"The fastest is `{min(tiles, key=tiles.get)}`. The times below are for "
            f"`{backend.TILING}`, which is set in `backends/cuda/backend.py`.",
            table(["rows in a chunk of the fused loss", "ms"], by_rows),
        ]
    )


STEPS = {
    "tests": lambda plan: run_tests("the losses and of a torch policy", pytest_command(plan)),
    "trl": compare_with_trl,
    "tiles": search_tiles,
    "bandwidth": bandwidth,
    "logits": lambda plan: loss.measure(plan.device, plan.logits, plan.peers, plan.rounds),
    "fused": lambda plan: fused_loss.measure(
        plan.device, plan.layer, ["TRL", "Liger"], plan.rounds
    ),
}


def run_step(name, plan):
    with mock.patch.object(kernels, "backend_for", return_value=tc.get_backend("cuda")):
        return STEPS[name](plan)


def within(seconds, name, command, environment):
    """(whether it succeeded, its text). A step that hangs or crashes does not stop the next."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as result:
        process = psutil.Popen([*command, result.name], env=environment)
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
            return False, f"**The step `{name}` did not finish in {seconds} s.**"
        if status:
            return False, f"**The step `{name}` failed.**"
        return True, result.read()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="needs no GPU, and writes nothing")
    parser.add_argument(
        "--step", nargs=2, metavar=("NAME", "FILE"), help="run one, in this process"
    )
    options = parser.parse_args(arguments)
    plan = REHEARSAL if options.rehearse else ON_A_GPU
    if plan is ON_A_GPU and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, python benchmarks/gpu_check.py --rehearse runs.")
    if options.step:
        name, path = options.step
        with open(path, "w", encoding="utf-8") as file:
            file.write(run_step(name, plan))
        return

    environment = benchmark_environment(TRITON_INTERPRET=str(int(options.rehearse)))
    command = [sys.executable, __file__, *["--rehearse"] * options.rehearse, "--step"]
    results = [
        within(limit, name, [*command, name], environment) for name, limit in SECONDS.items()
    ]
    title = (
        "A rehearsal: its times mean nothing." if options.rehearse else f"On {hardware('cuda')}."
    )
    publish("loss-cuda", "\n\n".join([title, *(text for _, text in results)]), not options.rehearse)
    if not all(succeeded for succeeded, _ in results):
        sys.exit("a step failed: see above")


if __name__ == "__main__":
    main()
