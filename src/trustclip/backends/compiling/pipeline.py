"""Numba's compiler, less the work that our kernels do not need.

Numba treats every function as a program of its own: it optimises it three times and makes machine
code for it, and then does so again inside each caller. Here a helper is only translated to LLVM's
language, and a kernel is optimised once, together with its helpers.
"""

import copy
import gc
from functools import partial
from typing import Any

import llvmlite.binding as llvm
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.runtime import rtsys

from trustclip.backends.compiling.shortcuts import Lower, resolve_call

_UNUSED_PASSES = (
    # These serve `with` blocks and expressions of whole arrays. Kernels have none.
    untyped_passes.WithLifting,
    typed_passes.NopythonRewrites,
    typed_passes.IRLegalization,  # it marks where to drop references, and kernels count none
    typed_passes.AnnotateTypes,  # it serves `inspect_types`
)


class _KernelLibrary(JITCodeLibrary):
    """A kernel's LLVM code, which is optimised once, after its helpers are linked in."""

    _level = 3

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:  # it counts references
            super().add_linking_library(library)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=self._level)
        options.loop_vectorization, options.loop_unrolling = True, self._level > 2
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _MethodLibrary(_KernelLibrary):
    """A method's LLVM code, which gets less optimisation."""

    _level = 2  # unrolling a method's short loops would only take time to compile


class _HelperLibrary(_KernelLibrary):
    """A helper's LLVM code, which never becomes machine code by itself."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    """Numba's pass that writes LLVM code, with our shortcuts."""

    _name, lowering_class = "trustclip_lowering", Lower


class _Passes(PassManager):
    """Runs Numba's passes in order."""

    def _runPass(self, index: int, step: Any, state: Any) -> None:
        """Without the timers and events, which take as long as a small function's pass."""
        step.analysis = self._analysis
        step.run_pass(state)


class KernelCompiler(compiler.CompilerBase):
    """Compiles a function that Python and other kernels can call."""

    _library: Any = _KernelLibrary

    def define_pipelines(self) -> Any:
        state, typing = self.state, self.state.typingctx
        state.typingctx = copy.copy(typing)
        state.typingctx.resolve_function_type = partial(resolve_call, typing)
        state.library = self._library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = _Passes("nopython")
        pipeline.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, description)
            for step, description in compiler.DefaultPassBuilder.define_nopython_pipeline(
                state
            ).passes
            if step not in _UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        """Compiling makes millions of objects, which the garbage collector would keep searching."""
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class MethodCompiler(KernelCompiler):
    """Compiles a bundle's method."""

    _library = _MethodLibrary


class HelperCompiler(KernelCompiler):
    """Translates a helper for its callers to link."""

    _library = _HelperLibrary

    def define_pipelines(self) -> Any:
        self.state.flags.no_compile = True
        return super().define_pipelines()
