"""The built-in policy: separate actor and critic MLPs in one flat buffer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from trustclip.backends.cpu.threads import run_together, thread_count
from trustclip.backends.tensors import Array, Tensor
from trustclip.nn import MLP, Adam
from trustclip.nn.module import Parameterised, share_buffers
from trustclip.policies.base import ADAM_EPSILON, Policy
from trustclip.policies.heads import ActionHead

ALIGNMENT = 16
"""Actor, critic and head each start on a cache line. Checkpoints hold the buffer as it is."""

# From this many multiplications a pass, the critic is worth a thread of its own.
_THREADED_WORK = 4_000_000


class MlpPolicy(Policy, Parameterised):
    def __init__(
        self,
        actor_sizes: Sequence[int],
        critic_sizes: Sequence[int],
        head: ActionHead,
        activation: Literal["tanh", "relu"],
        rng: np.random.Generator,
    ) -> None:
        network = partial(MLP, activation=activation, input_gradient=False, rng=rng)
        self.actor = network(actor_sizes, output_gain=0.01)
        self.critic = network(critic_sizes, output_gain=1.0)
        self.head = head
        self.parameters, self.gradients = share_buffers([self.actor, self.critic, head], ALIGNMENT)
        self.optimizer = Adam(self, epsilon=ADAM_EPSILON)
        work = min(self.actor.parameters.size, self.critic.parameters.size)
        self._threaded_rows = _THREADED_WORK / work if thread_count() > 1 else np.inf

    def act(self, observations: Array) -> Array:
        return self.actor.forward(observations)

    def forward(self, observations: Array, training: bool = False) -> tuple[Array, Array]:
        if len(observations) < self._threaded_rows:
            return self.actor.forward(observations), self.critic.forward(observations).ravel()
        outputs, values = run_together(
            [partial(net.forward, observations) for net in (self.actor, self.critic)]
        )
        return outputs, values.ravel()

    def backward(self, grad_outputs: Array, grad_values: Array) -> None:
        if len(grad_outputs) < self._threaded_rows:
            self.actor.backward(grad_outputs)
            self.critic.backward(grad_values[:, None])
        else:
            critic = partial(self.critic.backward, grad_values[:, None])
            run_together([partial(self.actor.backward, grad_outputs), critic])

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
