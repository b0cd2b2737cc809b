"""Runs a language model with one of the linear functions in the place of its output layer.

The model is called as it always is, so DDP, FSDP2 and adapters all do their work. Two hooks on the
head take its input away, leave it no rows to project, and hand the model one row of zeros as its
output. The results are tied to that row in autograd's graph, since FSDP2 gathers weights for
backward, and DDP finds the ones in use, by following the model's output.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trustclip.torch.arguments import result_type
from trustclip.torch.language.heads import Projection, heads_of, projection_of, refuse, unwrapped

# What a model makes of these outputs of its head shows its scale and its cap.
_SMALL, _LARGE, _LARGER, _RAMP_END = 2.0**-12, 2.0**20, 2.0**21, 60.0
_TF32_ERROR = 2e-3
_uncompiled: Any = torch.compiler.disable


class Finish(NamedTuple):
    """What a model does to its head's output y: softcap * tanh(scale * y[:width] / softcap)."""

    width: int  # a head may be padded beyond the vocabulary
    scale: float
    softcap: float | None

    def of(self, y: Tensor) -> Tensor:
        y = y[..., : self.width] * self.scale
        return y if self.softcap is None else self.softcap * (y / self.softcap).tanh()


class FusedHead:
    """Stands in for one model's output layer, which it checks at its first call."""

    def __init__(self, in_float32: bool = False) -> None:
        """`in_float32` keeps the head's products in float32, even under autocast."""
        self._in_float32 = in_float32
        self._finish: Finish | None = None

    # Hooks cannot be added inside a graph. A model that is compiled itself still runs compiled.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(
        self,
        model: nn.Module,
        inputs: Mapping[str, Any],
        function: Callable[..., Any],
        tokens: Tensor,
        *,
        temperature: float = 1.0,
        **options: Any,
    ) -> tuple[Any, Any]:
        """`function`'s results for `tokens`, which end the input, and the model's own output."""
        if self._finish is None:
            self._finish = _check(unwrapped(model), inputs["input_ids"][:1, -2:])
        width, scale, softcap = self._finish
        results = []
        options |= {"temperature": temperature / scale, "softcap": softcap and softcap / scale}

        def score(head: nn.Module, hidden: Tensor, no_rows: Tensor) -> Tensor:
            hidden, weight, bias = projection_of(head, hidden[:, -tokens.shape[1] - 1 : -1])
            if width < len(weight):  # a slice's backward makes a second gradient of the whole head
                weight = weight[:width]
                bias = None if bias is None else bias[:width]
            # A model that is spread over devices may have its head on any of them.
            hidden, actions, moved = _to(weight.device, (hidden, tokens, options))
            with contextlib.ExitStack() as stack:
                if self._in_float32:
                    stack.enter_context(torch.autocast(weight.device.type, enabled=False))
                    hidden = hidden.float()
                results.append(function(hidden, weight, actions, bias=bias, **moved))
            return _zero_from(tree_leaves(results)[0]).repeat(1, 1, no_rows.shape[-1])

        with _intercepted(model, score, projects=False):
            output = model(**inputs, use_cache=False)
        zero = _zero_from(output.logits).to(tokens.device)
        found = _to(tokens.device, results[0])
        return tree_map_only(Tensor, lambda x: x + zero if x.requires_grad else x, found), output


def _to(device: torch.device, tensors: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(device), tensors)


def _zero_from(tensor: Tensor) -> Tensor:
    """An exact 0 that autograd takes to depend on `tensor`, whatever that holds."""
    return tensor.flatten()[:0].sum()


@contextlib.contextmanager
def _intercepted(
    model: nn.Module, replace: Callable[[nn.Module, Tensor, Tensor], Tensor], projects: bool
) -> Iterator[None]:
    """In here the head gives `replace(head, its input, its own output)`. It must run once."""
    inputs: list[Tensor] = []

    def before(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        if inputs or len(arguments) != 1 or arguments[0].ndim != 3:
            refuse("the model does not call it just once, on (batch, position, H) hidden states")
        inputs.append(arguments[0])
        return inputs[0] if projects else inputs[0][:, :0]

    def after(head: nn.Module, _: Any, output: Tensor) -> Tensor:
        return replace(head, inputs[0], output)

    with contextlib.ExitStack() as stack:
        # These are the innermost hooks, so they run while FSDP2's have the weights gathered.
        for head in heads_of(model):
            stack.enter_context(head.register_forward_pre_hook(_uncompiled(before)))
            stack.enter_context(head.register_forward_hook(_uncompiled(after), prepend=True))
        yield
    if not inputs:
        refuse(
            "the model did not call it. If it has already run under torch.compile, which then "
            "misses new hooks, call torch.compiler.reset()"
        )


def _check(model: nn.Module, input_ids: Tensor) -> Finish:
    """Measure the model's scale and cap, and refuse it unless they give its own logits.

    Its real logits may be too small to show a cap, so made-up ones follow them out of the head.
    """
    seen: list[tuple[Tensor, Tensor, torch.dtype]] = []

    def with_probes(head: nn.Module, hidden: Tensor, output: Tensor) -> Tensor:
        dtype, width = result_type(output.dtype), output.shape[-1]
        probes = output.new_tensor([_SMALL, _LARGE, _LARGER, 0], dtype=dtype)[:, None]
        probes = probes.repeat(1, width)
        probes[-1] = torch.linspace(-_RAMP_END, _RAMP_END, width)
        seen.append((_project(projection_of(head, hidden))[0].to(dtype), probes, output.dtype))
        torch.set_grad_enabled(True)  # from here on, a weight that acts on the logits shows
        return torch.cat([output.to(dtype), probes[None]], dim=1)

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        _evaluating(model),
        _intercepted(model, with_probes, projects=True),
    ):
        logits = model(input_ids=input_ids, use_cache=False).logits[0]
    ((projected, probes, head_dtype),) = seen
    if logits.requires_grad:
        refuse("the model has trained weights after it")
    width = logits.shape[-1]
    if logits.shape[:-1] != (len(projected) + len(probes),) or width > probes.shape[1]:
        refuse("the model changes the shape of its output")
    real, probed = logits.to(probes).split([len(projected), len(probes)])
    small, large, larger = probed[:-1, 0].tolist()
    finish = Finish(width, small / _SMALL, None)
    if 0 < small < large == larger < math.inf:
        finish = Finish(width, large * math.atanh(small / large) / _SMALL, large)
    if not finish.scale > 0:
        refuse("the model does not scale its output by a positive number")
    _compare(finish.of(projected), real, max(_TF32_ERROR, 2 * torch.finfo(head_dtype).eps))
    _compare(finish.of(probes[-1]), probed[-1], max(1e-5, 2 * torch.finfo(logits.dtype).eps))
    return finish


def _compare(ours: Tensor, own: Tensor, tolerance: float) -> None:
    error = (ours - own).norm()
    if not error <= tolerance * own.norm() < math.inf:
        refuse(
            "the model's own logits are not a linear layer's, even with a scale and a soft cap: "
            f"they differ by {error / own.norm():.1e} of their size"
        )


def _project(projection: Projection) -> Tensor:
    hidden, weight, bias = projection
    logits = hidden.to(weight) @ weight.T
    return logits if bias is None else logits + bias


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout would upset the comparison, and use up the caller's random numbers."""
    training = [each for each in model.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True
