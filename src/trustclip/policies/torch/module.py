"""A user's torch module, with the heads that make it an actor and a critic."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import nn

from trustclip.errors import UsageError
from trustclip.policies.architecture import Architect
from trustclip.policies.base import Policy
from trustclip.policies.layers.base import TorchBatch
from trustclip.policies.torch.network import ActorCritic, Past, precision
from trustclip.settings.config import PPOConfig


class ModuleActorCritic(ActorCritic):
    """Its `body` is the user's module, which gives features, or outputs and values.

    A recurrent body has a `memory_size`, and maps (observations, memory) to (result, memory) for
    one step. If it has `encode`, that is applied first, to all steps' observations at once.
    """

    def __init__(
        self, body: nn.Module, example: torch.Tensor, policy: Policy, architect: Architect
    ) -> None:
        super().__init__(body)
        self.input_type = next(body.parameters(), torch.zeros(0)).dtype
        self.memory_size = policy.memory_size = getattr(body, "memory_size", 0)
        # A layer that the user put in evaluation mode, inside a training module, stays so.
        self._frozen = [each for each in body.modules() if body.training and not each.training]
        self._recurrent = [each for each in body.modules() if isinstance(each, nn.RNNBase)]
        with torch.no_grad():
            body.eval()
            empty = Past(torch.zeros(len(example), self.memory_size, device=example.device))
            found, _ = self._run_body(self.as_input(example), empty)
        self._gives_features = isinstance(found, torch.Tensor)
        if self._gives_features:
            self.build(policy, architect.on_features(found[0].numel()))
        else:
            _check_pair(found, len(example), policy.layout.n_outputs, policy.config)
            self.build(policy, architect.on_outputs_and_values())
        for ours in self.hidden, self.heads:
            ours.to(found if self._gives_features else found[1])
        self.log_std = nn.Parameter(self.log_std.detach().to(example.device))
        policy.stays_in_eval_mode = self._changes_in_training(self.as_input(example), empty)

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

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def as_input(self, observations: torch.Tensor) -> torch.Tensor:
        floats = observations.to(self.input_type)
        return floats / 255 if observations.dtype == torch.uint8 else floats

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

    def _before_heads(
        self, batch: TorchBatch, inputs: torch.Tensor, bfloat16: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        past = None if batch.memory is None else Past(batch.memory, batch.starts)
        # cuDNN refuses to go back through a recurrent layer that ran in evaluation mode, as one
        # does when it is explained or frozen.
        avoids_cudnn = torch.is_grad_enabled() and not all(rnn.training for rnn in self._recurrent)
        with precision(inputs, bfloat16), _without_cudnn() if avoids_cudnn else nullcontext():
            found, memory = self._run_body(self.as_input(inputs), past)
        if memory is not None:
            batch.next_memory.append(memory)
        if self._gives_features:
            for_actor = for_critic = (found.to(self.input_type) if bfloat16 else found).flatten(1)
        else:
            for_actor, for_critic = found
            if self._critic.head:
                for_critic = for_critic.reshape(-1, 1).to(self.input_type)
        has_own_view = self._critic.view == "states"
        return for_actor, batch.states.to(for_critic) if has_own_view else for_critic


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
