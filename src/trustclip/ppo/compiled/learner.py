"""The built-in policy's update: every epoch in one compiled call, on two cores.

The actor and the critic share no weights, so they meet only at the norm of the whole gradient.
"""

import math
from typing import Any

import numpy as np

from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import Task
from trustclip.backends.cpu.heartbeat import Heartbeat
from trustclip.backends.cpu.partner import Pair, Partner
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.policies.compiled import MlpPolicy
from trustclip.ppo.compiled.losses import ActorObjective, CriticObjective
from trustclip.ppo.compiled.minibatch import Descent, Minibatch, passes_of
from trustclip.ppo.learner import ADAM_BETAS, ADAM_EPSILON, KL_MARGIN, Learner, Losses, Rates
from trustclip.ppo.order import Order
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Rollout


class Epochs(Bundle):
    batch: Minibatch
    actor: ActorObjective
    critic: CriticObjective
    differentiate: Pair
    descend: Pair
    is_shared: bool
    share: Task
    most_kl: float
    history: Array
    n_minibatches: int
    heartbeat: Heartbeat

    @compiled
    def run(self) -> None:
        batch, actor, critic = self.batch, self.actor, self.critic
        self.n_minibatches = 0
        for epoch in range(len(batch.bounds)):
            for number in range(batch.bounds.shape[1] - 1):
                batch.epoch, batch.number = epoch, number
                batch.start, batch.stop = (
                    batch.bounds[epoch, number],
                    batch.bounds[epoch, number + 1],
                )
                if batch.start == batch.stop:  # its chunks hold only idle steps
                    continue
                self.differentiate.run()

                losses = self.history[self.n_minibatches]
                losses[0], losses[1], losses[2] = actor.loss, critic.loss, actor.entropy
                losses[3], losses[4] = actor.approx_kl, actor.clip_fraction
                self.n_minibatches += 1
                if self.is_shared:
                    self.share()
                if actor.approx_kl > self.most_kl:
                    return

                batch.adam_step += 1
                batch.norm = math.sqrt(actor.descent.squares + critic.descent.squares)
                self.descend.run()
                self.heartbeat.tick()


class CompiledLearner(Learner):
    def __init__(self, policy: MlpPolicy, partner: Partner) -> None:
        self.policy, self.config, self._partner = policy, policy.config, partner
        self.mean = aligned_zeros(policy.parameters.size, np.float32)
        self.square = aligned_zeros(policy.parameters.size, np.float32)
        self.steps = 0
        self._rollout: Rollout | None = None

    def _bind(self, rollout: Rollout) -> None:
        policy, config, epochs = self.policy, self.config, Epochs()
        batch = epochs.batch = Minibatch(rollout.rows)
        flat = (policy.parameters, policy.gradients, self.mean, self.square)
        actor = Descent([each[: policy.critic_start] for each in flat], batch)
        critic = Descent([each[policy.critic_start :] for each in flat], batch)
        epochs.actor = ActorObjective(
            policy, passes_of(policy, policy.actor, rollout, batch), actor
        )
        epochs.critic = CriticObjective(
            config, passes_of(policy, policy.critic, rollout, batch), critic
        )
        epochs.differentiate = Pair(
            self._partner, epochs.actor.differentiate, epochs.critic.differentiate
        )
        epochs.descend = Pair(self._partner, actor.step, critic.step)
        epochs.most_kl = KL_MARGIN * config.target_kl if config.target_kl else math.inf
        epochs.n_minibatches, epochs.heartbeat = 0, Heartbeat()
        self._epochs, self._rollout, self._capacity = epochs, rollout, len(epochs.actor.log_probs)

    def _run_epochs(
        self, rollout: Rollout, order: Order, advantages: Array, rates: Rates, ranks: Ranks
    ) -> Array:
        if rollout is not self._rollout:
            self._bind(rollout)
        epochs, batch = self._epochs, self._epochs.batch
        if np.diff(order.bounds).max(initial=0) > self._capacity:
            raise ValueError("a minibatch is larger than the arrays that were made for it")
        batch.follow(order, advantages)
        batch.adam_step = self.steps
        batch.adam_settings = (
            rates.learning_rate,
            *ADAM_BETAS,
            ADAM_EPSILON,
            self.config.max_grad_norm,
        )
        epochs.actor.set_options(rates.loss_options())
        epochs.is_shared, epochs.share = ranks.size > 1, lambda: self._share(ranks)
        epochs.history = np.empty((order.bounds.size, len(Losses._fields)))
        with self._partner.awake(self.policy.is_worth_two_cores(self._capacity)):
            epochs.run()
        self.steps = batch.adam_step
        return epochs.history[: epochs.n_minibatches]

    def _share(self, ranks: Ranks) -> None:
        actor, critic = self._epochs.actor, self._epochs.critic
        if self.config.target_kl:
            actor.approx_kl = ranks.mean(actor.approx_kl)
        ranks.average(self.policy.gradients)
        actor.descent.measure()
        critic.descent.measure()

    def _weights_are_finite(self) -> bool:
        return bool(np.isfinite(self.policy.parameters).all())

    def _snapshot(self) -> Any:
        return self.policy.parameters.copy(), self.mean.copy(), self.square.copy(), self.steps

    def _restore(self, snapshot: Any) -> None:
        self.policy.parameters[:], self.mean[:], self.square[:], self.steps = snapshot

    def save_state(self) -> dict[str, Any]:
        named = self.policy.named
        return {"steps": self.steps, "mean": named(self.mean), "square": named(self.square)}

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps = int(state["steps"])
        self.policy.fill(self.mean, state["mean"])
        self.policy.fill(self.square, state["square"])
