"""What the PPO loop needs of a policy. It sees NumPy arrays, whatever the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from trustclip.backends.tensors import Array, Tensor
from trustclip.policies.heads import ActionHead

ADAM_EPSILON = 1e-5


class Policy(ABC):
    """An actor, a critic, an action head and their optimiser."""

    head: ActionHead

    @abstractmethod
    def act(self, observations: Array) -> Array:
        """The actor's outputs alone, with nothing kept for `backward`."""

    @abstractmethod
    def forward(self, observations: Array, training: bool = False) -> tuple[Array, Array]:
        """(N, n_outputs) outputs and (N,) values. `backward` may follow only if `training`."""

    @abstractmethod
    def backward(self, grad_outputs: Array, grad_values: Array) -> None: ...

    @abstractmethod
    def average_gradients(self, average: Callable[[Tensor], None]) -> None:
        """Pass the gradients through `average`, which replaces a flat tensor in place."""

    @abstractmethod
    def step(self, learning_rate: float, max_grad_norm: float) -> None: ...

    @abstractmethod
    def save_state(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None: ...
