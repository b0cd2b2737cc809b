"""A torch module with the layers that make it an actor and a critic."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from trustclip.errors import UsageError
from trustclip.policies.base import hidden_widths
from trustclip.policies.layout import ActionLayout
from trustclip.policies.limits import BYTES_PER_WEIGHT, refuse_if_too_large
from trustclip.settings.config import DEFAULT_WIDTHS, PPOConfig

_ACTIVATIONS = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
}


class Outputs(NamedTuple):
    outputs: torch.Tensor
    values: torch.Tensor
    features: torch.Tensor
    """What the actor's last layer was given. Only gSDE reads them."""
    memory: torch.Tensor | None = None
    """After the last step."""


class Past(NamedTuple):
    """What a recurrent body needs beside its (steps * rows, ...) observations."""

    memory: torch.Tensor
    starts: torch.Tensor | None = None
    """(steps, rows): where to clear the memory first. None stands for one step."""


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = 2**0.5) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class ActorCritic(nn.Module):
    """Encoded observations to `Outputs`. A body that gives features gets heads on top of them.

    A recurrent body has a `memory_size`, and maps (observations, memory) to (result, memory) for
    one step. If it has `encode`, that is applied first, to all steps' observations at once.
    """

    def __init__(
        self,
        body: nn.Module,
        example: torch.Tensor,
        layout: ActionLayout,
        config: PPOConfig,
        ortho_init: bool,
        state_size: int = 0,
        has_own_view: bool = False,
    ) -> None:
        """With `has_own_view`, the critic is an MLP on the states alone."""
        super().__init__()
        self._state_size, self._has_own_view = state_size, has_own_view
        self.body, self.hidden, self.heads = body, nn.ModuleList(), nn.ModuleList()
        self.input_type = next(body.parameters(), torch.zeros(0)).dtype
        self.memory_size: int = getattr(body, "memory_size", 0)
        self._n_feature_sets = 2 if getattr(body, "splits_features", False) else 1
        self._takes_bytes = getattr(body, "takes_bytes", False)
        # A layer that the user put in evaluation mode, inside a training module, stays so.
        self._frozen = [each for each in body.modules() if body.training and not each.training]
        self._recurrent = [each for each in body.modules() if isinstance(each, nn.RNNBase)]
        with torch.no_grad():
            body.eval()
            empty = Past(torch.zeros(len(example), self.memory_size, device=example.device))
            found, _ = self._run_body(self.as_input(example), empty)
        # The default net_arch is the MLP's. As in Stable-Baselines3, features go straight to heads.
        needs_hidden = getattr(body, "needs_hidden_layers", False)
        has_hidden = needs_hidden or config.net_arch != DEFAULT_WIDTHS
        hidden = hidden_widths(config) if has_hidden else ((), ())
        self._gives_features = isinstance(found, torch.Tensor)
        if self._gives_features:
            n_features = found[0].numel() // self._n_feature_sets
            actor = [n_features, *hidden[0], layout.n_outputs]
            self._add_head(actor, config.activation, 0.01, ortho_init)
            critic = [n_features + state_size, *hidden[1], 1]
            if has_own_view:
                critic = [state_size, *hidden_widths(config)[1], 1]
            self._add_head(critic, config.activation, 1.0, ortho_init)
            self.hidden.to(found)
            self.heads.to(found)
        else:
            _check_pair(found, len(example), layout.n_outputs, config)
            if state_size:  # the module never sees the states, so this critic is an MLP of ours
                critic = [state_size + (not has_own_view), *hidden_widths(config)[1], 1]
                self._add_head(critic, config.activation, 1.0, ortho_init)
                self.hidden.to(found[1])
                self.heads.to(found[1])
        n_columns = self.heads.get_parameter("0.weight").shape[1] if layout.state_dependent else 1
        start = torch.full((layout.n_reals, n_columns), config.log_std_init, device=example.device)
        self.log_std = nn.Parameter(start)
        self.changes_in_training = self._changes_in_training(self.as_input(example), empty)

    def _changes_in_training(self, inputs: torch.Tensor, past: Past) -> bool:
        """Whether a pass in training mode draws random numbers or updates a buffer.

        Dropout and batch normalisation do. The policy that learned would then not be the one
        that acted, and PPO's ratios would not start at 1.
        """
        device = inputs.device

        def state() -> list[torch.Tensor]:
            generators = [torch.get_rng_state()]
            if device.type in ("cuda", "mps"):
                generators.append(torch.get_device_module(device).get_rng_state(device))
            return [*(each.clone() for each in self.body.buffers()), *generators]

        with torch.no_grad():
            before = state()
            self.train()._run_body(inputs, past)
            has_changed = not all(map(torch.equal, before, state()))
            for buffer, saved in zip(self.body.buffers(), before, strict=False):
                if not torch.equal(buffer, saved):
                    buffer.copy_(saved)
        return has_changed

    def _add_head(
        self, widths: Sequence[int], activation: str, gain: float, ortho_init: bool
    ) -> None:
        n_weights = sum(n_in * n_out for n_in, n_out in pairwise(widths))
        refuse_if_too_large(BYTES_PER_WEIGHT * n_weights, "the networks", "net_arch")
        *layers, last = (nn.Linear(*pair) for pair in pairwise(widths))
        hidden = nn.Sequential()
        for layer in layers:
            hidden.extend([orthogonal(layer) if ortho_init else layer, _ACTIVATIONS[activation]()])
        self.hidden.append(hidden)
        self.heads.append(orthogonal(last, gain) if ortho_init else last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def as_input(self, observations: torch.Tensor) -> torch.Tensor:
        floats = observations.to(self.input_type)
        return floats / 255 if observations.dtype == torch.uint8 else floats

    def for_body(self, observations: torch.Tensor) -> torch.Tensor:
        return observations if self._takes_bytes else self.as_input(observations)

    def _run_body(self, inputs: torch.Tensor, past: Past | None) -> tuple[Any, Any]:
        if not self.memory_size or past is None:
            return self.body(inputs), None
        (memory, starts), results = past, []
        encoded = getattr(self.body, "encode", nn.Identity())(inputs)
        for step, rows in enumerate([encoded] if starts is None else encoded.chunk(len(starts))):
            memory = memory if starts is None else memory.masked_fill(starts[step, :, None], 0)
            found = self.body(rows, memory.to(self.input_type))
            if not isinstance(found, tuple) or getattr(found[-1], "shape", None) != memory.shape:
                raise UsageError(
                    "a module with a memory_size must give (result, memory), "
                    f"with a memory of shape (N, {self.memory_size})"
                )
            result, memory = found
            results.append(result)
        if isinstance(results[0], torch.Tensor):
            return torch.cat(results), memory.float()
        return tuple(map(torch.cat, zip(*results, strict=True))), memory.float()

    def forward(
        self,
        observations: torch.Tensor,
        bfloat16: bool = False,
        past: Past | None = None,
        states: torch.Tensor | None = None,
    ) -> Outputs:
        """`bfloat16` is for the body alone: ratios and values need the heads' full precision.

        A critic that reads `states` gives values that mean nothing without them.
        """
        inputs = self.for_body(observations)
        # cuDNN refuses to go back through a recurrent layer that ran in evaluation mode, as one
        # does when it is explained or frozen.
        avoids_cudnn = torch.is_grad_enabled() and not all(rnn.training for rnn in self._recurrent)
        with (
            torch.autocast(inputs.device.type, torch.bfloat16) if bfloat16 else nullcontext(),
            _without_cudnn() if avoids_cudnn else nullcontext(),
        ):
            found, memory = self._run_body(inputs, past)
        if self._gives_features:
            found = found.flatten(1).to(self.input_type) if bfloat16 else found.flatten(1)
            sets = found.chunk(self._n_feature_sets, dim=1)
            features = self.hidden[0](sets[0])
            outputs, values = self.heads[0](features), self._critic(sets[-1], states)
        else:
            outputs, values = found
            features = outputs[:, :0]
            if self._state_size:
                values = self._critic(values.reshape(-1, 1).to(self.input_type), states)
        return Outputs(outputs.float(), values.float().reshape(-1), features.detach(), memory)

    def _critic(self, features: torch.Tensor, states: torch.Tensor | None) -> torch.Tensor:
        if self._state_size:
            blank = features.new_zeros(features.shape[0], self._state_size)
            states = blank if states is None else states.to(features)
            features = states if self._has_own_view else torch.cat([features, states], 1)
        values: torch.Tensor = self.heads[-1](self.hidden[-1](features))
        return values


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """`cudnn.flags` would also reset every flag that it is not given."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _check_pair(found: object, n_rows: int, n_outputs: int, config: PPOConfig) -> None:
    if not isinstance(found, tuple | list):
        raise UsageError(f"the policy must give a tensor or a pair, not {type(found).__name__}")
    if [tuple(each.shape[1:]) for each in found] not in ([(n_outputs,), ()], [(n_outputs,), (1,)]):
        raise UsageError(
            f"the policy must give features, or (N, {n_outputs}) outputs and (N,) values; "
            f"for N = {n_rows} it gave {[tuple(each.shape) for each in found]}"
        )
    if config.use_sde:
        raise UsageError(
            "use_sde needs a module that gives features, not its own outputs and values: "
            "return the last hidden layer, or leave use_sde out"
        )
