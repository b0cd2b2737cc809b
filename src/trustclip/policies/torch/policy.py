"""The torch engine's policy: a user's module or a built-in network, on its own device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.on_device import widest_float
from trustclip.backends.tensors import Array, to_numpy
from trustclip.errors import UsageError, users_code
from trustclip.policies.architecture import Architect
from trustclip.policies.base import Policy, PolicySpec, Runner
from trustclip.policies.distribution import Distribution
from trustclip.policies.layers.base import Batch
from trustclip.policies.torch.module import ModuleActorCritic
from trustclip.policies.torch.network import ActorCritic, Outputs, Past


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch's random numbers follow `seed` in here, and the host's carry on afterwards."""
    seed %= 2**64  # torch takes no more bits
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


class TorchPolicy(Policy):
    """The network runs on its device. Actions are chosen from its outputs where the envs are."""

    def __init__(
        self,
        spec: PolicySpec,
        make_body: Callable[[tuple[int, ...], int], Any] | None,
        device: str | None,
        seed: int | None,
    ) -> None:
        """With no `make_body`, the network is a built-in one.

        `device=None` leaves the module where it is. No `seed` means that weights are to come.
        """
        super().__init__(spec)
        encoder, architect = spec.encoder, Architect(self, seed)
        self.input_shape = encoder.shape if self.n_frames == 1 else (self.n_frames, *encoder.shape)
        with seeded(seed or 0, torch.device("cpu")), users_code():
            if make_body is None:
                self.network = self._built_in(architect)
                self.device = self.network.to(_available(device or "auto")).log_std.device
            else:
                body = make_body(self.input_shape, self.layout.n_outputs)
                self.network = self._around(body, device, architect)
        self.network.eval()

    def _built_in(self, architect: Architect) -> ActorCritic:
        network = ActorCritic(nn.Module())
        network.build(self, architect.built_in())
        return network

    def _around(self, body: Any, device: str | None, architect: Architect) -> ActorCritic:
        if not isinstance(body, nn.Module):
            raise UsageError(f"the policy must be a torch.nn.Module, not {type(body).__name__}")
        body = body if device is None else body.to(_available(device))
        self.device = next(body.parameters(), torch.zeros(0)).device
        example = self.as_tensor(np.zeros((2, self.input_size), self.encoder.dtype))
        return ModuleActorCritic(body, example, self, architect)

    def as_tensor(self, inputs: Array) -> torch.Tensor:
        """A copy, since the module may work in place."""
        return torch.tensor(inputs, device=self.device).view(-1, *self.input_shape)

    def _infer(self, batch: Batch) -> Outputs:
        if self.network.training or self.network.body.training:
            self.network.eval()
        inputs, memory, states = (
            each[: batch.n_rows] for each in (batch.inputs, batch.memory, batch.states)
        )
        past = Past(torch.tensor(memory, device=self.device)) if self.memory_size else None
        shown = torch.tensor(states, device=self.device) if self.state_size else None
        with torch.no_grad():
            found: Outputs = self.network(self.as_tensor(inputs), self.config.bfloat16, past, shown)
        return found

    def distribution(self, n_rows: int) -> Distribution:
        """On the host, for `copy_to_host` to fill."""
        widths = self.layout.n_outputs, self.n_noise_features
        outputs, features = (np.zeros((n_rows, width), np.float32) for width in widths)
        log_std = np.zeros(self.network.log_std.shape, np.float32)
        return Distribution(self.layout, outputs, features, log_std)

    def copy_to_host(self, found: Outputs, distribution: Distribution) -> None:
        arrays, n_rows = distribution.arrays, len(found.outputs)
        arrays.outputs[:n_rows] = to_numpy(found.outputs)
        if arrays.log_std.size:
            arrays.log_std[...] = to_numpy(self.network.log_std)
        if self.n_noise_features:
            arrays.features[:n_rows] = to_numpy(found.features)

    def runner(self, n_rows: int, team: Team | None = None) -> Runner:
        batch, values = Batch(self, n_rows), np.zeros(n_rows, np.float32)
        distribution = self.distribution(n_rows)

        def run() -> None:
            found = self._infer(batch)
            self.copy_to_host(found, distribution)
            values[...] = to_numpy(found.values)
            if self.memory_size:
                batch.next_memory[...] = to_numpy(found.memory)

        def run_critic() -> None:
            values[: batch.n_rows] = to_numpy(self._infer(batch).values)

        return Runner(batch, run, run_critic, distribution, values)

    def weights(self) -> dict[str, Array]:
        tensors = self.network.state_dict()
        return self.names.to_stored({name: to_numpy(each) for name, each in tensors.items()})

    def raise_log_std(self, lowest: float) -> None:
        self.network.log_std.detach().clamp_(min=lowest)

    def weight_norm(self) -> float:
        trained = [each.detach() for each in self.network.parameters() if each.requires_grad]
        norms = [each.to(widest_float(each)).norm().to(self.device) for each in trained]
        return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0

    def load_weights(self, weights: dict[str, Any]) -> None:
        arrays = self.names.from_stored(weights)
        tensors = {name: torch.tensor(each) for name, each in arrays.items()}
        try:
            with users_code():
                self.network.load_state_dict(tensors)
        except RuntimeError as error:
            raise UsageError(f"the policy does not fit the checkpoint: {error}") from error


def _available(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    wanted = torch.device(device)
    if torch.get_device_module(wanted).device_count() <= (wanted.index or 0):
        raise UsageError(f"torch finds no device {device}: use device 'cpu'")
    return device
