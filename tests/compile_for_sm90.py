"""Compiles each kernel for an H100, exactly as the backend would launch it. Needs no GPU."""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from trustclip.backends.cuda import backend, kernels
from trustclip.backends.ops import OPERANDS, RowOp, RowOptions


class CompileInsteadOfLaunch:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps=4, **constants):
        given = dict(zip(self.kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        signature = {
            name: "constexpr" if name in constants else mangle_type(given[name])
            for name in self.kernel.arg_names
        }
        source = ASTSource(self.kernel, signature, constexprs=constants)
        target = GPUTarget("cuda", 90, 32)
        compiled = triton.compile(source, target=target, options={"num_warps": num_warps})
        assert compiled.asm["cubin"]
        assert "sm_90" in compiled.asm["ptx"]
        assert "atom." not in compiled.asm["ptx"]
        print(self.kernel.__name__)


for name in "softmax_rows", "ppo_clip_rows", "squared_error_rows":
    setattr(kernels, name, CompileInsteadOfLaunch(getattr(kernels, name)))

CASES = [(torch.bfloat16, 151_936), (torch.float16, 1000), (torch.float32, 4), (torch.float64, 18)]
for op, (dtype, width) in itertools.product(RowOp, CASES):
    values = torch.zeros((2,) if op is RowOp.PpoClipGrad else (2, width), dtype=dtype)
    rest = [torch.zeros(2)] * (len(OPERANDS[op]) - 1)
    stats = torch.zeros((4, 2), dtype=torch.float64)
    backend._launch(op, values, rest, values, stats, stats, RowOptions())
