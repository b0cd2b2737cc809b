"""Makes a function a custom operator, with routes for plain eager calls and for `torch.func`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

Save = Callable[[Any, tuple[Any, ...], Any], None]
Backward = Callable[..., tuple[Tensor | None, ...]]


def under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_plain(tensor: Tensor) -> bool:
    """Whether this tensor holds real values, and nothing is tracing or transforming the call."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or is_in_torch_dispatch_mode()
        or under_torch_func()
    )


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("trustclip's gradients have no autograd formula: no second derivative")


class Operator:
    """Compilers, tracers and tensor subclasses get `registered`, in `torch.ops.trustclip`.

    Otherwise the same functions run without the dispatcher's Python layers, which cost as much as
    a third of a kernel once it has emptied the caches.

    `autograd` is what to save, and the backward. That gets None for an output that was not used,
    and gives the gradients of the first inputs. Without it, the operator is itself a gradient.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        autograd: tuple[Save, Backward] | None = None,
    ) -> None:
        save, gradients = autograd or (lambda *_: None, refuse_second_derivative)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.set_materialize_grads(False)
            save(ctx, inputs, output)

        def backward(ctx: Any, *by_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
            found = gradients(ctx, *by_outputs)
            return found + (None,) * (len(ctx.needs_input_grad) - len(found))

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            setup_context(ctx, inputs, output)
            return output

        name = function.__name__.lstrip("_")
        # Options are read on the host, so a CUDA graph would replay the values that it captured.
        self.registered = torch.library.custom_op(
            f"trustclip::{name}", function, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
        )
        self.registered.register_fake(fake)
        self.registered.register_autograd(backward, setup_context=setup_context)
        self._function, self._is_gradient = function, autograd is None
        self._direct = _apply(name, forward=forward, backward=backward)
        # `torch.func` needs this form, which inspects a signature at each call.
        self._transformable = _apply(
            name,
            forward=lambda *inputs: self(*inputs),
            setup_context=setup_context,
            backward=backward,
            vmap=self._loop,
        )

    def __call__(self, first: Tensor, *rest: Any) -> Any:
        if is_plain(first):
            needs_no_graph = self._is_gradient and not torch.is_grad_enabled()
            return (self._function if needs_no_graph else self._direct)(first, *rest)
        if not torch.compiler.is_compiling() and under_torch_func():
            return self._transformable(first, *rest)
        return self.registered(first, *rest)

    def _loop(self, info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Any, int]:
        """The rule for `vmap`: one call for each member of the batch."""
        pairs = list(zip(inputs, axes, strict=True))
        results = [
            self(*(each if axis is None else each.select(axis, index) for each, axis in pairs))
            for index in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0


def _apply(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd function with these static methods."""
    members = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(name, (torch.autograd.Function,), members)
    return function.apply  # type: ignore[no-any-return]
