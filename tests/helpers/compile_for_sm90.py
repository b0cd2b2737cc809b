"""Compiles each kernel for an H100, exactly as the backend would launch it. Needs no GPU."""

import itertools
import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from trustclip.backends.cuda import backend, kernels
from trustclip.backends.ops import ALL_MEANS, K3_RATIO, OPERANDS, SAPO, RowExtras, RowOp, RowOptions
from trustclip.torch.language.output_layer import CHUNKING

TARGET = GPUTarget("cuda", 90, 32)
BACKEND = make_backend(TARGET)
binaries = {}


class CompileInsteadOfLaunch:
    def __init__(self, kernel):
        self.kernel = kernel
        # A launch looks its binary up by what this function makes of the arguments.
        self.bind = create_function_from_signature(kernel.signature, kernel.params, BACKEND)

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps=4, **constants):
        _, specialization, _ = self.bind(*arguments, **constants)
        key = self.kernel.__name__, tuple(specialization), num_warps
        if key in binaries:
            return
        given = dict(zip(self.kernel.arg_names, specialization, strict=True))
        signature = {name: kind for name, (kind, _) in given.items()}
        constants = {name: value for name, (kind, value) in given.items() if kind == "constexpr"}
        # These say which pointers and strides are aligned. Without them, no load is a vector.
        hints = {
            (place,): BACKEND.parse_attr(value)
            for place, (_, value) in enumerate(specialization)
            if isinstance(value, str)
        }
        source = ASTSource(self.kernel, signature, constants, hints)
        compiled = triton.compile(source, target=TARGET, options={"num_warps": num_warps})
        assert compiled.asm["cubin"]
        assert "sm_90" in compiled.asm["ptx"]
        assert "atom." not in compiled.asm["ptx"]
        binaries[key] = compiled.asm["ptx"]
        print(self.kernel.__name__)


def launch(op, dtype, width, options, extras, padding=0):
    values = torch.zeros(2, width + padding, dtype=dtype)[:, :width]
    values = values[:, 0].contiguous() if op is RowOp.PpoClipGrad else values
    rest = [torch.zeros(2)] * (len(OPERANDS[op]) - 1)
    stats = torch.zeros((ALL_MEANS, 2), dtype=torch.float64)
    backend._launch(op, values, rest, values, stats, stats, options, extras)


def moves_vectors():
    """Whether the last binary reads and writes its logits 16 bytes at a time."""
    ptx = [*binaries.values()][-1]
    return all(re.search(rf"{move}\.global\S*\.v4\.b32", ptx) for move in ("ld", "st"))


for name in "softmax_rows", "ppo_clip_rows", "squared_error_rows":
    setattr(kernels, name, CompileInsteadOfLaunch(getattr(kernels, name)))

CASES = [(torch.bfloat16, 151_936), (torch.float16, 1000), (torch.float32, 4), (torch.float64, 18)]
for op, case in itertools.product(RowOp, CASES):
    launch(op, *case, RowOptions(), RowExtras())

compiled_so_far, rows = dict(binaries), torch.ones(2)
extras = RowExtras(rows, rows, rows, 0.04, True, 16.0, SAPO, 2.0, 3.0, K3_RATIO, is_slice=True)
for op in RowOp.PpoGrad, RowOp.PpoClipGrad:
    scheduled = RowOptions(clip_low=0.0, dual_clip=3.0, entropy_coef=0.01, temperature=0.7)
    launch(op, *CASES[0], scheduled, extras)
assert binaries == compiled_so_far, "an option's value asked for another binary"

# GPT-2's odd vocabulary, in rows that are packed, and in rows as the output layer pads them.
launch(RowOp.LogProbsGrad, torch.bfloat16, 50_257, RowOptions(), RowExtras())
assert not moves_vectors()
padding = -50_257 % CHUNKING["cuda"].alignment
launch(RowOp.LogProbsGrad, torch.bfloat16, 50_257, RowOptions(), RowExtras(softcap=30.0), padding)
assert moves_vectors()
