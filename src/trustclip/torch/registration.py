"""Makes a function a custom operator, with a direct route for plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


class Operator:
    """Compilers, tracers and tensor subclasses get `registered`, in `torch.ops.trustclip`.

    Otherwise the same functions run without the dispatcher's Python layers, which cost as much as
    a third of a kernel once it has emptied the caches.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        autograd: tuple[Callable[..., None], Callable[..., Any]] | None = None,
    ) -> None:
        name = function.__name__.lstrip("_")
        self.registered = torch.library.custom_op(f"trustclip::{name}", function, mutates_args=())
        self.registered.register_fake(fake)
        self._direct, self._differentiable = function, autograd is not None
        if autograd:
            save, gradient = autograd
            self.registered.register_autograd(gradient, setup_context=save)

            class Direct(torch.autograd.Function):
                @staticmethod
                def forward(ctx: Any, *inputs: Any) -> Any:
                    output = function(*inputs)
                    save(ctx, inputs, output)
                    return output

                backward = staticmethod(gradient)

            self._direct = Direct.apply

    def __call__(self, first: torch.Tensor, *rest: Any) -> Any:
        traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
        # Only the registered operator refuses a derivative that it does not have.
        needs_refusal = not self._differentiable and torch.is_grad_enabled()
        if traced or needs_refusal or type(first) is not torch.Tensor or first.is_meta:
            return self.registered(first, *rest)
        return self._direct(first, *rest)
