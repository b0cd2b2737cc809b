"""The built-in policy: separate actor and critic MLPs in one flat buffer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from trustclip.backends.cpu.partner import Partner
from trustclip.backends.cpu.threads import thread_count
from trustclip.backends.tensors import Array, Tensor
from trustclip.nn import MLP, Adam
from trustclip.nn.module import Composite
from trustclip.policies.base import ADAM_EPSILON, Policy
from trustclip.policies.heads import ActionHead

ALIGNMENT = 16
"""Actor, critic and head each start on a cache line. Checkpoints hold the buffer as it is."""

# From this many multiplications a pass, the critic is worth a core of its own.
_THREADED_WORK = 250_000
_FORWARD, _BACKWARD = range(2)


class MlpPolicy(Composite, Policy):
    def __init__(
        self,
        actor_sizes: Sequence[int],
        critic_sizes: Sequence[int],
        head: ActionHead,
        activation: Any,
        rng: np.random.Generator,
    ) -> None:
        network = partial(MLP, activation=activation, input_gradient=False, rng=rng)
        self.actor = network(actor_sizes, output_gain=0.01)
        self.critic = network(critic_sizes, output_gain=1.0)
        self.head = head
        super().__init__([self.actor, self.critic, head], ALIGNMENT)
        self.optimizer = Adam(self, epsilon=ADAM_EPSILON)
        self._partner: Partner | None = None
        self._partner_rows, self._shared_pass = 0, False

    def act(self, observations: Array) -> Array:
        return self.actor.forward(observations)

    def _partner_for(self, n_rows: int, training: bool) -> Partner | None:
        """The critic's thread. It serves the largest minibatch size, through arrays of its own."""
        if training and n_rows > self._partner_rows:
            self._partner_rows = n_rows
            work = n_rows * min(self.actor.parameters.size, self.critic.parameters.size)
            if work >= _THREADED_WORK and thread_count() > 1:
                self._inputs = np.empty((n_rows, self.critic.sizes[0]), np.float32)
                self._values, self._grad_values = np.empty((2, n_rows), np.float32)
                columns = self._values[:, None], self._grad_values[:, None]
                self._partner = Partner(*self.critic.bound_passes(self._inputs, *columns))
        return self._partner if n_rows == self._partner_rows else None

    def forward(self, observations: Array, training: bool = False) -> tuple[Array, Array]:
        partner = self._partner_for(len(observations), training)
        self._shared_pass = partner is not None
        if partner is None:
            return self.actor.forward(observations), self.critic.forward(observations).ravel()
        self._inputs[...] = observations
        partner.start(_FORWARD)
        outputs = self.actor.forward(observations)
        partner.finish(_FORWARD)
        return outputs, self._values.copy()

    def backward(self, grad_outputs: Array, grad_values: Array) -> None:
        if self._partner and self._shared_pass:
            self._grad_values[...] = grad_values
            self._partner.start(_BACKWARD)
            self.actor.backward(grad_outputs)
            self._partner.finish(_BACKWARD)
        else:
            self.actor.backward(grad_outputs)
            self.critic.backward(grad_values[:, None])

    def average_gradients(self, average: Callable[[Tensor], None]) -> None:
        average(self.gradients)

    def step(self, learning_rate: float, max_grad_norm: float) -> None:
        self.optimizer.learning_rate = learning_rate
        self.optimizer.step(max_grad_norm)

    def _arrays(self) -> dict[str, Array]:
        adam = self.optimizer
        return {"parameters": self.parameters, "adam_mean": adam.mean, "adam_square": adam.square}

    def save_state(self) -> dict[str, Any]:
        return {"adam_steps": self.optimizer.steps, **self._arrays()}

    def load_state(self, state: dict[str, Any]) -> None:
        self.optimizer.steps = state["adam_steps"]
        for name, array in self._arrays().items():
            array[:] = state[name].reshape(array.shape)
