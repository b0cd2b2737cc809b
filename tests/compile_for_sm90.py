"""Compiles each kernel for an H100, exactly as the backend would launch it. Needs no GPU."""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from trustclip.backends.cuda import backend, kernels
from trustclip.backends.ops import OPERANDS, RowExtras, RowOp, RowOptions

TARGET = GPUTarget("cuda", 90, 32)
binaries = set()


class CompileInsteadOfLaunch:
    def __init__(self, kernel):
        self.kernel = kernel
        # A launch looks its binary up by what this function makes of the arguments.
        self.bind = create_function_from_signature(
            kernel.signature, kernel.params, make_backend(TARGET)
        )

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps=4, **constants):
        _, specialization, _ = self.bind(*arguments, **constants)
        key = self.kernel.__name__, tuple(specialization), num_warps
        if key in binaries:
            return
        binaries.add(key)
        given = dict(zip(self.kernel.arg_names, specialization, strict=True))
        signature = {name: kind for name, (kind, _) in given.items()}
        constants = {name: value for name, (kind, value) in given.items() if kind == "constexpr"}
        source = ASTSource(self.kernel, signature, constexprs=constants)
        compiled = triton.compile(source, target=TARGET, options={"num_warps": num_warps})
        assert compiled.asm["cubin"]
        assert "sm_90" in compiled.asm["ptx"]
        assert "atom." not in compiled.asm["ptx"]
        print(self.kernel.__name__)


def launch(op, dtype, width, options, extras):
    values = torch.zeros((2,) if op is RowOp.PpoClipGrad else (2, width), dtype=dtype)
    rest = [torch.zeros(2)] * (len(OPERANDS[op]) - 1)
    stats = torch.zeros((6, 2), dtype=torch.float64)
    backend._launch(op, values, rest, values, stats, stats, options, extras)


for name in "softmax_rows", "ppo_clip_rows", "squared_error_rows":
    setattr(kernels, name, CompileInsteadOfLaunch(getattr(kernels, name)))

CASES = [(torch.bfloat16, 151_936), (torch.float16, 1000), (torch.float32, 4), (torch.float64, 18)]
for op, case in itertools.product(RowOp, CASES):
    launch(op, *case, RowOptions(), RowExtras())

compiled_so_far, rows = set(binaries), torch.ones(2)
for op in RowOp.PpoGrad, RowOp.PpoClipGrad:
    scheduled = RowOptions(clip_low=0.0, dual_clip=3.0, entropy_coef=0.01, temperature=0.7)
    launch(op, *CASES[0], scheduled, RowExtras(rows, rows, rows, 0.04, True, 16.0))
assert binaries == compiled_so_far, "an option's value asked for another binary"
