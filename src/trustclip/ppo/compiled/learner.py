"""Every epoch of an update in one compiled call, on two cores.

The actor and the critic share no weights, so they meet only at the norm of the whole gradient.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numba.core import types

from trustclip.backends.cpu import adam
from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import FLAT, Routine, Task
from trustclip.backends.cpu.heartbeat import Heartbeat
from trustclip.backends.cpu.partner import Pair, Partner
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.layers.base import Batch
from trustclip.policies.layers.network import Passes
from trustclip.ppo.compiled.gathering import Gathering, Minibatch
from trustclip.ppo.compiled.losses import ActorLoss, CriticLoss
from trustclip.ppo.learner import ADAM_BETAS, ADAM_EPSILON, Learner
from trustclip.ppo.minibatches import Order, chunks_in_a_minibatch
from trustclip.ppo.objective import Losses
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Rollout

_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _APPROX_KL, _CLIP_FRACTION = range(len(Losses._fields))


class AdamSettings(Bundle):
    steps: int
    norm: float  # of the whole gradient
    rates: tuple[float, ...]  # as `adam_step` takes them


class NetworkUpdate(Bundle):
    """One network's share of a minibatch. Its arrays are its part of the flat buffers."""

    gather: Task
    passes: Passes
    loss: Task
    adam: AdamSettings
    parameters: Array
    gradients: Array
    mean: Array
    square: Array
    squares: float  # of its gradients
    squared_norm: Routine
    adam_step: Routine

    def __init__(
        self, gather: Task, passes: Passes, loss: Task, shared: AdamSettings, flat: Sequence[Array]
    ) -> None:
        self.gather, self.passes, self.loss, self.adam = gather, passes, loss, shared
        self.parameters, self.gradients, self.mean, self.square = flat
        self.squared_norm = Routine.of(adam.squared_norm, FLAT)
        numbers = types.int64, types.float64, types.UniTuple(types.float64, len(shared.rates))
        self.adam_step = Routine.of(adam.adam_step, FLAT, FLAT, FLAT, FLAT, *numbers)

    @compiled
    def differentiate(self) -> None:
        self.gather()
        self.passes.forward()
        self.loss()
        self.passes.backward()
        self.squares = self.squared_norm(self.gradients)

    @compiled
    def step(self) -> None:
        steps, norm, rates = self.adam.steps, self.adam.norm, self.adam.rates
        self.adam_step(self.parameters, self.gradients, self.mean, self.square, steps, norm, rates)


class Epochs(Bundle):
    minibatch: Minibatch
    actor_loss: ActorLoss
    critic_loss: CriticLoss
    actor: NetworkUpdate
    critic: NetworkUpdate
    differentiate: Pair
    step: Pair
    adam: AdamSettings
    has_other_ranks: bool
    average_over_ranks: Task
    most_kl: float
    history: Array
    n_minibatches: int
    heartbeat: Heartbeat

    @compiled
    def run(self) -> None:
        minibatch, bounds, actor_loss = self.minibatch, self.minibatch.bounds, self.actor_loss
        self.n_minibatches = 0
        for epoch in range(len(bounds)):
            for number in range(bounds.shape[1] - 1):
                minibatch.epoch, minibatch.number = epoch, number
                minibatch.start, minibatch.stop = bounds[epoch, number], bounds[epoch, number + 1]
                if minibatch.start == minibatch.stop:  # its chunks hold only idle steps
                    continue
                self.differentiate.run()

                losses = self.history[self.n_minibatches]
                losses[_POLICY_LOSS], losses[_VALUE_LOSS] = actor_loss.loss, self.critic_loss.loss
                losses[_ENTROPY], losses[_APPROX_KL] = actor_loss.entropy, actor_loss.approx_kl
                losses[_CLIP_FRACTION] = actor_loss.clip_fraction
                self.n_minibatches += 1
                if self.has_other_ranks:
                    self.average_over_ranks()
                if actor_loss.approx_kl > self.most_kl:
                    return

                self.adam.steps += 1
                self.adam.norm = math.sqrt(self.actor.squares + self.critic.squares)
                self.step.run()
                self.heartbeat.tick()


class CompiledLearner(Learner):
    def __init__(self, policy: CompiledPolicy, partner: Partner) -> None:
        self.policy, self.config, self._partner = policy, policy.config, partner
        self.gradients, self.mean, self.square = (
            aligned_zeros(policy.parameters.size, np.float32) for _ in range(3)
        )
        self.steps = 0
        self._rollout: Rollout | None = None

    def _bind(self, rollout: Rollout) -> None:
        policy, epochs = self.policy, Epochs()
        grid = chunks_in_a_minibatch(rollout, self.config), rollout.chunk_rows.shape[1]
        actor, critic = (
            Passes(network, Batch(policy, *grid), partial(policy.part_of, self.gradients))
            for network in (policy.actor_network, policy.critic_network)
        )
        minibatch = epochs.minibatch = Minibatch(rollout.rows)
        grad_log_std = policy.named(self.gradients)["log_std"]
        epochs.actor_loss = ActorLoss(policy, minibatch, actor, grad_log_std)
        epochs.critic_loss = CriticLoss(minibatch, critic)
        settings = AdamSettings()
        settings.rates = self._adam_rates()

        def update_of(passes: Passes, loss: Task, span: slice) -> NetworkUpdate:
            flat = [x[span] for x in (policy.parameters, self.gradients, self.mean, self.square)]
            gather = Gathering(minibatch, passes, rollout).run
            return NetworkUpdate(gather, passes, loss, settings, flat)

        epochs.actor = update_of(actor, epochs.actor_loss.run, slice(policy.critic_start))
        epochs.critic = update_of(critic, epochs.critic_loss.run, slice(policy.critic_start, None))
        both = epochs.actor, epochs.critic
        epochs.differentiate = Pair(self._partner, *(each.differentiate for each in both))
        epochs.step = Pair(self._partner, *(each.step for each in both))
        epochs.adam, epochs.heartbeat = settings, Heartbeat()
        self._epochs, self._rollout, self._capacity = epochs, rollout, math.prod(grid)

    def _adam_rates(self) -> tuple[float, ...]:
        return self.learning_rate, *ADAM_BETAS, ADAM_EPSILON, self.config.max_grad_norm

    def _run_epochs(self, rollout: Rollout, order: Order, advantages: Array, ranks: Ranks) -> Array:
        if rollout is not self._rollout:
            self._bind(rollout)
        if np.diff(order.bounds).max(initial=0) > self._capacity:
            raise ValueError("a minibatch is larger than the arrays that were made for it")
        epochs = self._epochs
        epochs.minibatch.follow(order, advantages)
        epochs.actor_loss.follow(self.objective)
        epochs.critic_loss.follow(self.objective)
        epochs.most_kl = self.objective.most_kl
        epochs.adam.steps, epochs.adam.rates = self.steps, self._adam_rates()
        epochs.has_other_ranks = ranks.size > 1
        epochs.average_over_ranks = partial(self._average_over, ranks)
        epochs.history = np.empty((order.bounds.size, len(Losses._fields)))
        with self._partner.awake(self.policy.is_worth_two_cores(self._capacity)):
            epochs.run()
        self.steps = epochs.adam.steps
        return epochs.history[: epochs.n_minibatches]

    def _average_over(self, ranks: Ranks) -> None:
        epochs = self._epochs
        if self.config.target_kl:
            epochs.actor_loss.approx_kl = ranks.mean(epochs.actor_loss.approx_kl)
        ranks.average(self.gradients)
        for network in epochs.actor, epochs.critic:
            network.squares = adam.squared_norm(network.gradients)

    def _weights_are_finite(self) -> bool:
        return bool(np.isfinite(self.policy.parameters).all())

    def snapshot(self) -> Any:
        return self.policy.parameters.copy(), self.mean.copy(), self.square.copy(), self.steps

    def restore(self, snapshot: Any) -> None:
        self.policy.parameters[:], self.mean[:], self.square[:], self.steps = snapshot

    def save_state(self) -> dict[str, Any]:
        named = self.policy.named
        return {"steps": self.steps, "mean": named(self.mean), "square": named(self.square)}

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps = int(state["steps"])
        self.policy.fill(self.mean, state["mean"])
        self.policy.fill(self.square, state["square"])
