"""Any `torch.nn.Module` as the policy, on its own device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from trustclip.backends.tensors import Array, Tensor, to_numpy
from trustclip.errors import UsageError
from trustclip.policies.base import ADAM_EPSILON, Policy
from trustclip.policies.heads import ActionHead


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch's random numbers follow `seed` in here, and the host's carry on afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = 2**0.5) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class ActorCritic(nn.Module):
    """Encoded observations to (outputs, values). A module that gives features gets linear heads."""

    def __init__(self, body: nn.Module, example: torch.Tensor, n_outputs: int) -> None:
        super().__init__()
        self.body, self.heads = body, nn.ModuleList()
        self.input_type = next(body.parameters(), torch.zeros(0)).dtype
        # A layer that the user put in evaluation mode, inside a training module, stays so.
        self._frozen = [each for each in body.modules() if body.training and not each.training]
        with torch.no_grad():
            found = body.eval()(self.as_input(example))
        if isinstance(found, torch.Tensor):
            for size, gain in (n_outputs, 0.01), (1, 1.0):
                self.heads.append(orthogonal(nn.Linear(found[0].numel(), size), gain).to(found))
        elif not isinstance(found, tuple | list):
            raise UsageError(f"the policy must give a tensor or a pair, not {type(found).__name__}")
        elif [tuple(each.shape[1:]) for each in found] not in (
            [(n_outputs,), ()],
            [(n_outputs,), (1,)],
        ):
            raise UsageError(
                f"the policy must give features, or (N, {n_outputs}) outputs and (N,) values; "
                f"for N = {len(example)} it gave {[tuple(each.shape) for each in found]}"
            )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def as_input(self, observations: torch.Tensor) -> torch.Tensor:
        floats = observations.to(self.input_type)
        return floats / 255 if observations.dtype == torch.uint8 else floats

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.body(self.as_input(observations))
        outputs, values = [head(found.flatten(1)) for head in self.heads] or found
        return outputs.float(), values.float().reshape(-1)


class TorchPolicy(Policy):
    """The network runs on its device. The head and the loss see its small outputs on the host."""

    def __init__(
        self,
        make_module: Callable[[], nn.Module],
        example: Array,
        head: ActionHead,
        device: str | None,
        seed: int,
        rank: int = 0,
    ) -> None:
        """`device=None` leaves the module where it is."""
        self.head, self._seed, self._updates = head, seed + (rank << 40), 0
        with seeded(seed, torch.device("cpu")):
            body = make_module()
            if not isinstance(body, nn.Module):
                raise UsageError(f"the policy must be a torch.nn.Module, not {type(body).__name__}")
            body = body if device is None else body.to(_available(device))
            self.device = next(body.parameters(), torch.zeros(0)).device
            self.network = ActorCritic(body, self._tensor(example), head.n_outputs)
        # The head writes its own gradients: torch sees both of its arrays without a copy.
        own = torch.from_numpy(head.parameters)
        own.grad = torch.from_numpy(head.gradients)
        self._trained = [own, *(each for each in self.network.parameters() if each.requires_grad)]
        self.optimizer = torch.optim.Adam(self._trained, eps=ADAM_EPSILON)

    def _tensor(self, array: Array) -> torch.Tensor:
        return torch.tensor(array, device=self.device)  # a copy: the module may work in place

    def act(self, observations: Array) -> Array:
        return self.forward(observations)[0]

    def forward(self, observations: Array, training: bool = False) -> tuple[Array, Array]:
        mode = training and len(observations) > 1  # batch normalisation needs two rows
        if mode or self.network.training:
            self.network.train(mode)
        # Dropout is seeded by the update's number, so a resumed run draws the same numbers.
        dropout = (
            seeded(self._seed + self._updates, self.device)
            if training
            else contextlib.nullcontext()
        )
        with torch.set_grad_enabled(training), dropout:
            self._results = outputs, values = self.network(self._tensor(observations))
        return np.ascontiguousarray(to_numpy(outputs)), np.ascontiguousarray(to_numpy(values))

    def backward(self, grad_outputs: Array, grad_values: Array) -> None:
        self.network.zero_grad()
        pairs = zip(self._results, (grad_outputs, grad_values), strict=True)
        learning = [
            (result, self._tensor(grad).float()) for result, grad in pairs if result.requires_grad
        ]
        torch.autograd.backward(*zip(*learning, strict=True))

    def average_gradients(self, average: Callable[[Tensor], None]) -> None:
        # Running statistics, such as batch normalisation's, are averaged along with them.
        shared = [each.grad for each in self._trained if each.grad is not None]
        shared += [each for name, each in self.network.named_buffers() if "running_" in name]
        flat = torch.cat([each.to(self.device).flatten() for each in shared])
        average(flat)
        for each, values in zip(shared, flat.split([each.numel() for each in shared]), strict=True):
            each.copy_(values.view(each.shape))

    def step(self, learning_rate: float, max_grad_norm: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        if not nn.utils.clip_grad_norm_(self._trained, max_grad_norm).isfinite():
            raise FloatingPointError("the gradient is not finite; the parameters were left alone")
        self.optimizer.step()
        self._updates += 1

    def save_state(self) -> dict[str, Any]:
        def arrays(tensors: dict[str, Any]) -> dict[str, Array]:
            return {name: to_numpy(tensor) for name, tensor in tensors.items()}

        moments = self.optimizer.state_dict()["state"]
        return {
            "network": arrays(self.network.state_dict()),
            "head": self.head.parameters,
            "adam": {str(index): arrays(each) for index, each in moments.items()},
            "updates": self._updates,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        def tensors(arrays: dict[str, Array]) -> dict[str, torch.Tensor]:
            return {name: torch.tensor(array) for name, array in arrays.items()}

        try:
            self.network.load_state_dict(tensors(state["network"]))
        except RuntimeError as error:
            raise UsageError(f"the policy does not fit the checkpoint: {error}") from error
        moments = {int(index): tensors(each) for index, each in state["adam"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self._trained[0].copy_(torch.tensor(state["head"]))
        self._updates = state["updates"]


def _available(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and torch.cuda.device_count() <= (torch.device(device).index or 0):
        raise UsageError(f"torch finds no device {device}: use device 'cpu'")
    return device
