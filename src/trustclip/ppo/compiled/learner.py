"""Every epoch of an update in one compiled call, on a team of threads.

`Epochs.run` is the update. A minibatch is three jobs: each network's passes over each shard, the
sum of the shards' gradients, and Adam's step. Shards are added in a fixed order, so the number of
threads changes no bit. `CompiledLearner._parts` lists the passes: gather, forward, loss, backward.
"""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task
from trustclip.backends.cpu.loops.heartbeat import Heartbeat
from trustclip.backends.cpu.loops.team import Job, Team, all_of, threads_for
from trustclip.backends.tensors import Array, aligned_zeros
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.layers.base import Batch, new_rows
from trustclip.policies.layers.network import Passes
from trustclip.policies.layers.trunk import TrunkPasses
from trustclip.ppo.adaptive_rate import adapted_rate
from trustclip.ppo.compiled.losses import KL_COLUMN, ActorLoss, CriticLoss, ShardDivergence
from trustclip.ppo.compiled.optimizer import Optimizer, even_pieces
from trustclip.ppo.compiled.shards import Gathering, Minibatch, Shard, ShardPasses
from trustclip.ppo.learner import Learner, Losses, Objective
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order, Rollout


class Epochs(Bundle):
    """The loop over an update's minibatches."""

    minibatch: Minibatch
    optimizer: Optimizer
    differentiate: Job
    add_up: Job
    step: Job
    has_other_ranks: bool
    average_over_ranks: Task
    # The minibatch's estimated KL and its exact one, over all ranks, and what each is held to.
    approx_kl: float
    most_kl: float
    kl: float
    desired_kl: float
    history: Array
    n_minibatches: int
    heartbeat: Heartbeat

    @compiled
    def run(self) -> None:
        minibatch, bounds, optimizer = self.minibatch, self.minibatch.bounds, self.optimizer
        self.n_minibatches = 0
        for epoch in range(len(bounds)):
            for number in range(bounds.shape[1] - 1):
                if bounds[epoch, number] == bounds[epoch, number + 1]:  # it has only idle steps
                    continue
                minibatch.move_to(epoch, number)
                self.differentiate.run()  # forward, loss and backward, on each shard
                self.add_up.run()  # the shards' gradients, and the squares for their norm

                losses, self.kl = self.history[self.n_minibatches], 0.0
                for shard in range(len(minibatch.shares)):
                    if minibatch.shares[shard]:
                        self.kl += minibatch.shares[shard] * minibatch.divergences[shard]
                        for at in range(len(losses)):
                            losses[at] += minibatch.shares[shard] * minibatch.losses[shard, at]
                self.n_minibatches += 1
                self.approx_kl = losses[KL_COLUMN]
                if self.has_other_ranks:
                    self.average_over_ranks()
                if self.approx_kl > self.most_kl:
                    return
                if self.desired_kl:
                    rate = adapted_rate(optimizer.learning_rate, self.kl, self.desired_kl)
                    optimizer.learning_rate = rate

                squares = 0.0
                for piece in range(len(optimizer.squares)):
                    squares += optimizer.squares[piece, 0]
                optimizer.steps, optimizer.norm = optimizer.steps + 1, math.sqrt(squares)
                self.step.run()  # clip the gradient to its norm, and take Adam's step
                self.heartbeat.tick()


class Differentiation(Bundle):
    """Computes the gradients. A ticket is one part, such as the actor, on one shard."""

    n_parts: int
    passes: list[Task]  # each thread's `ShardPasses`, for each part
    optimizer: Optimizer

    def __init__(self, passes: list[list[ShardPasses]], optimizer: Optimizer) -> None:
        self.n_parts, self.optimizer = len(passes[0]), optimizer
        self.passes = [part.run for parts in passes for part in parts]

    @compiled
    def run(self, ticket: int, thread: int) -> None:
        shard, part = ticket // self.n_parts, ticket % self.n_parts
        if len(self.optimizer.of_shards) or self.n_parts == 1:
            self.passes[thread * self.n_parts + part](shard)
        else:  # a lone shard's passes write the gradient itself, and each part is a piece of it
            self.passes[part](shard)
            self.optimizer.add_up(part, thread)


class CompiledLearner(Learner):
    """Updates a `CompiledPolicy`. Its gradients and Adam's moments are flat buffers."""

    def __init__(self, policy: CompiledPolicy, team: Team) -> None:
        self.policy: CompiledPolicy = policy
        self._team = team
        self.gradients, self.mean, self.square = (
            aligned_zeros(policy.parameters.size, np.float32) for _ in range(3)
        )
        self.steps = 0
        self._rollout: Rollout | None = None

    def _bind(self, rollout: Rollout) -> None:
        """Build `Epochs` and its jobs, for the shapes of this rollout."""
        policy, size, minibatch = self.policy, len(self.gradients), Minibatch(self.policy, rollout)
        self._rollout, self._losses = None, list[ActorLoss | CriticLoss]()
        self._losses_objective: Objective | None = None
        # Unless they share a trunk, the actor and the critic are each a part for a thread to take.
        n_shards = len(minibatch.shares)
        edges = [0, size] if policy.trunk else [0, policy.critic_start, size]
        spans = [slice(*each) for each in pairwise(edges)]
        self._n_threads = threads_for(minibatch.capacity * policy.work)
        if n_shards > 1 or not policy.trunk:  # a lone shard's trunk has jobs for any number
            self._n_threads = min(self._n_threads, n_shards * len(spans))
        parts_are_pieces = n_shards == 1 and not policy.trunk
        edges = edges if parts_are_pieces else even_pieces(size)
        if n_shards == 1:
            kept, homes = new_rows(0, size), [self.gradients]
        else:
            kept, homes = new_rows(n_shards, size), [*new_rows(self._n_threads, size)]
        passes = [self._parts(minibatch, rollout, home, kept, spans) for home in homes]

        flat = policy.parameters, self.gradients, self.mean, self.square
        optimizer = Optimizer(flat, edges, kept, minibatch.shares)
        differentiate = Differentiation(passes, optimizer)
        n_pieces = len(edges) - 1
        epochs = Epochs()
        epochs.minibatch, epochs.optimizer, epochs.heartbeat = minibatch, optimizer, Heartbeat()
        epochs.differentiate = Job(self._team, differentiate.run, n_shards * len(spans))
        epochs.add_up = Job(self._team, optimizer.add_up, 0 if parts_are_pieces else n_pieces)
        epochs.step = Job(self._team, optimizer.step, n_pieces)
        epochs.history, epochs.average_over_ranks = np.empty((0, 0)), self._average_over_ranks
        self._epochs, self._rollout = epochs, rollout

    def _parts(
        self, minibatch: Minibatch, rollout: Rollout, home: Array, kept: Array, spans: list[slice]
    ) -> list[ShardPasses]:
        """One thread's passes, whose gradients go to `home`."""
        policy, grid = self.policy, (minibatch.chunks_in_a_shard, rollout.chunk_rows.shape[1])
        shards, batches = [Shard(minibatch) for _ in spans], [Batch(policy, *grid) for _ in spans]
        gradients_of, trunk = partial(policy.part_of, home), None
        team = None if len(kept) else self._team  # a lone shard leaves the team free
        if policy.trunk:
            trunk = TrunkPasses(policy.trunk, batches[0], rollout.rows.inputs, gradients_of, team)
        actor = Passes(policy.actor_network, batches[0], gradients_of, trunk)
        critic = Passes(policy.critic_network, batches[-1], gradients_of, trunk)
        actor_loss = ActorLoss(policy, shards[0], actor, policy.log_std_of(home))
        critic_loss = CriticLoss(shards[-1], critic)
        self._losses += [actor_loss, critic_loss]

        gather = Gathering(shards[0], actor, rollout).run
        of_actor = [actor.forward, actor_loss.run, actor.backward]
        if self.config.desired_kl:
            of_actor.insert(-1, ShardDivergence(policy, actor_loss, rollout).run)
        of_critic = [critic.forward, critic_loss.run, critic.backward]
        if trunk:
            both = all_of([all_of(of_actor), all_of(of_critic)], team)
            parts = [[gather, trunk.forward, both, trunk.backward]]
        else:
            parts = [[gather, *of_actor], [Gathering(shards[1], critic, rollout).run, *of_critic]]
        return [
            ShardPasses(shard, steps, home, kept, span)
            for shard, steps, span in zip(shards, parts, spans, strict=True)
        ]

    def _run_epochs(self, rollout: Rollout, order: Order, advantages: Array, ranks: Ranks) -> Array:
        if rollout is not self._rollout:
            self._bind(rollout)
        epochs, optimizer = self._epochs, self._epochs.optimizer
        epochs.minibatch.set_order(order, advantages)
        if self.objective != self._losses_objective:
            for loss in self._losses:
                loss.set_objective(self.objective)
            self._losses_objective = self.objective
        epochs.most_kl, optimizer.max_norm = self.objective.most_kl, self.config.max_grad_norm
        optimizer.steps, optimizer.learning_rate = self.steps, self.learning_rate
        optimizer.n_held = self.policy.critic_start if self.holds_actor else 0
        epochs.desired_kl, epochs.has_other_ranks = self.objective.desired_kl, ranks.size > 1
        if len(epochs.history) < order.bounds.size:
            epochs.history = np.empty((order.bounds.size, len(Losses._fields)))
        epochs.history[...], self._ranks = 0, ranks
        with self._team.awake(self._n_threads):
            epochs.run()
        self.steps, self.learning_rate = optimizer.steps, optimizer.learning_rate
        return epochs.history[: epochs.n_minibatches].copy()

    def _average_over_ranks(self) -> None:
        ranks = self._ranks
        if self.config.target_kl:
            self._epochs.approx_kl = ranks.mean(self._epochs.approx_kl)
        if self.objective.desired_kl:
            self._epochs.kl = ranks.mean(self._epochs.kl)
        ranks.average(self.gradients)
        self._epochs.optimizer.measure_again()

    def _weights_are_finite(self) -> bool:
        return math.isfinite(self.policy.weight_norm())

    def snapshot(self) -> Any:
        return self.policy.parameters.copy(), self.mean.copy(), self.square.copy(), self.steps

    def restore(self, snapshot: Any) -> None:
        self.policy.parameters[:], self.mean[:], self.square[:], self.steps = snapshot

    def save_state(self) -> dict[str, Any]:
        named = self.policy.named
        mean = named(self.mean)
        state = {"steps": self.steps, "mean": mean, "square": named(self.square)}
        if self.policy.trunk:  # a CNN is stored as torch stores it, with a count for each tensor
            state["steps_of"] = {name: np.array(self.steps, np.float32) for name in mean}
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps = int(state["steps"])
        # Torch has no moments for a tensor until that gets a gradient.
        zeros = self.policy.named(np.zeros_like(self.mean)) if "steps_of" in state else {}
        self.policy.fill(self.mean, zeros | state["mean"])
        self.policy.fill(self.square, zeros | state["square"])
