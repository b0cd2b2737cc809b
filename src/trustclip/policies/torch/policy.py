"""Any `torch.nn.Module` as the policy, on its own device."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.on_device import widest_float
from trustclip.backends.tensors import Array, to_numpy
from trustclip.errors import UsageError, users_code
from trustclip.policies.base import Policy, PolicySpec, Runner
from trustclip.policies.distribution import Distribution
from trustclip.policies.layers.base import Batch
from trustclip.policies.torch.cnn import ImageFeatures
from trustclip.policies.torch.network import ActorCritic, Outputs, Past

_LOADED = ctypes.CDLL(None) if sys.platform == "linux" else None
_pause_openmp, _SOFT_PAUSE = getattr(_LOADED, "omp_pause_resource_all", None), 1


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
        make_body: Callable[[tuple[int, ...], int], Any],
        device: str | None,
        seed: int | None,
    ) -> None:
        """`device=None` leaves the module where it is. No `seed` means that weights are to come."""
        super().__init__(spec)
        encoder, config = spec.encoder, spec.config
        self.input_shape = encoder.shape if self.n_frames == 1 else (self.n_frames, *encoder.shape)
        with seeded(seed or 0, torch.device("cpu")), users_code():
            body = make_body(self.input_shape, self.layout.n_outputs)
            if not isinstance(body, nn.Module):
                raise UsageError(f"the policy must be a torch.nn.Module, not {type(body).__name__}")
            body = body if device is None else body.to(_available(device))
            self.device = next(body.parameters(), torch.zeros(0)).device
            example = self.as_tensor(np.zeros((2, self.input_size), encoder.dtype))
            ortho_init = config.ortho_init and seed is not None
            critic = self.state_size, self.critic_encoder is not None
            self.network = ActorCritic(
                body, example, self.layout, config, ortho_init, *critic
            ).eval()
        self.memory_size = self.network.memory_size
        self.n_noise_features = self.network.log_std.shape[1] if config.use_sde else 0
        self.stays_in_eval_mode = self.network.changes_in_training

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
            if self.config.n_workers or self.config.async_envs:
                _release_cores()

        def run_critic() -> None:
            values[: batch.n_rows] = to_numpy(self._infer(batch).values)

        return Runner(batch, run, run_critic, distribution, values)

    def weights(self) -> dict[str, Array]:
        return {name: to_numpy(tensor) for name, tensor in self.network.state_dict().items()}

    def _divide_images_by(self, divisors: list[int]) -> None:
        cnns = [each for each in self.network.modules() if isinstance(each, ImageFeatures)]
        for cnn, divisor in zip(cnns, divisors, strict=True):
            cnn.gain = 255 / divisor

    def weight_norm(self) -> float:
        trained = [each.detach() for each in self.network.parameters() if each.requires_grad]
        norms = [each.to(widest_float(each)).norm().to(self.device) for each in trained]
        return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0

    def load_weights(self, weights: dict[str, Any]) -> None:
        tensors = {name: torch.tensor(each) for name, each in weights.items()}
        try:
            with users_code():
                self.network.load_state_dict(tensors)
        except RuntimeError as error:
            raise UsageError(f"the policy does not fit the checkpoint: {error}") from error


def _release_cores() -> None:
    """Torch's threads spin for milliseconds after their work, on cores that env workers need."""
    if _pause_openmp is not None:
        _pause_openmp(_SOFT_PAUSE)


def _available(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    wanted = torch.device(device)
    if torch.get_device_module(wanted).device_count() <= (wanted.index or 0):
        raise UsageError(f"torch finds no device {device}: use device 'cpu'")
    return device
