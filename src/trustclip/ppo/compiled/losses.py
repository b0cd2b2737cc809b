"""The objective on a shard: from each network's outputs to its mean loss and their gradient."""

import numpy as np
from numba.core import types

from trustclip.backends import RowOp, RowOptions
from trustclip.backends.cpu import rows
from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import FLAT, Routine, Task, no_task
from trustclip.backends.cpu.loops.copying import copy, take_rows
from trustclip.backends.ops import APPROX_KL, CLIP_FRACTION, LOSS, MEAN_ENTROPY, PLAIN_MEANS
from trustclip.backends.tensors import Array
from trustclip.policies.compiled import CompiledPolicy
from trustclip.policies.distribution import Distribution
from trustclip.policies.kinds.choice import FLOAT32_MAX, OPTIONS
from trustclip.policies.layers.network import Passes
from trustclip.ppo.adaptive_rate import MeanDivergence
from trustclip.ppo.compiled.shards import Shard
from trustclip.ppo.learner import Losses, Objective
from trustclip.ppo.rollout import Rollout

_PPO_GRAD = RowOp.PpoGrad.value
# The columns of `Losses`.
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, KL_COLUMN, _CLIP_FRACTION = range(len(Losses._fields))


class ActorLoss(Bundle):
    """The clipped surrogate loss, less the entropy bonus."""

    shard: Shard
    distribution: Distribution
    old_log_probs: Array
    advantages: Array
    options: RowOptions
    ent_coef: float
    imitates: bool
    # A kind of action may have its own kernel for the loss. Others hand it log-probabilities.
    is_fused: bool
    fused_loss: Task
    log_probs: Array
    ppo_clip_rows: Routine
    means: Array
    loss: float  # without the bonus
    entropy: float

    def __init__(
        self, policy: CompiledPolicy, shard: Shard, passes: Passes, grad_log_std: Array
    ) -> None:
        capacity, distribution = len(passes.outputs), policy.distribution(passes)
        self.shard, self.distribution = shard, distribution
        arrays = distribution.arrays
        arrays.masks = np.zeros((capacity, shard.minibatch.rows.masks.shape[1]), bool)
        arrays.grad_outputs, arrays.grad_log_std = passes.grad_outputs, grad_log_std
        self.log_probs, self.old_log_probs, self.advantages = np.zeros((3, capacity), np.float32)
        self.options, self.means = RowOptions(), np.zeros(PLAIN_MEANS)
        self.ppo_clip_rows = Routine.of(
            rows.ppo_clip_rows, FLAT, FLAT, FLAT, FLAT, types.float64[::1], OPTIONS, types.float64
        )
        self.is_fused, self.fused_loss = policy.layout.fused_loss is not None, no_task
        if self.is_fused:
            operands = policy.layout.places[0], self.old_log_probs, self.advantages
            fused = self._fused = policy.layout.fused_loss(arrays, *operands)
            fused.gradient, fused.means = passes.grad_outputs.ravel(), self.means[None]
            self.fused_loss = fused.run

    def set_objective(self, objective: Objective) -> None:
        self.ent_coef, self.imitates = objective.clip.entropy_coef, objective.imitates
        (self._fused if self.is_fused else self).options = objective.clip

    @compiled
    def run(self) -> None:
        shard, batch = self.shard, self.shard.minibatch
        arrays, means = self.distribution.arrays, self.means
        chosen = batch.order[batch.epoch, shard.start : shard.stop]
        take_rows(arrays.actions, batch.rows.actions, chosen)
        take_rows(arrays.masks, batch.rows.masks, chosen)
        copy(self.advantages, batch.advantages[batch.epoch, shard.start : shard.stop])
        for row in range(len(chosen)):
            self.old_log_probs[row] = batch.rows.log_probs[chosen[row]]

        self.distribution.mask(len(chosen))
        if self.is_fused and not self.imitates:
            self.fused_loss(_PPO_GRAD, len(chosen))
            self.entropy = means[MEAN_ENTROPY]
            self.loss = means[LOSS] + self.ent_coef * self.entropy
        else:
            self._clip_log_probs(len(chosen))
        losses = batch.losses[shard.number]
        losses[_POLICY_LOSS], losses[_ENTROPY] = self.loss, self.entropy
        losses[KL_COLUMN], losses[_CLIP_FRACTION] = means[APPROX_KL], means[CLIP_FRACTION]

    @compiled
    def _clip_log_probs(self, n_rows: int) -> None:
        arrays, entropies = self.distribution.arrays, 0.0
        self.distribution.score(n_rows)
        for row in range(n_rows):
            self.log_probs[row] = arrays.log_probs[row]
            arrays.grad_entropy[row] = -self.ent_coef / n_rows
            entropies += arrays.entropy[row]
        if self.imitates:
            copy(self.old_log_probs, self.log_probs[:n_rows])
        self.ppo_clip_rows(
            self.log_probs[:n_rows],
            self.old_log_probs,
            self.advantages,
            arrays.grad_log_probs,
            self.means,
            self.options,
            FLOAT32_MAX,
        )
        self.loss, self.entropy = self.means[LOSS], entropies / n_rows
        self.distribution.differentiate(n_rows)


class CriticLoss(Bundle):
    """`vf_coef` times the mean squared error of the values, held within `bound` of the old ones."""

    shard: Shard
    vf_coef: float
    bound: float
    values: Array
    grad_values: Array
    held_values: Array
    returns: Array
    mse_rows: Routine

    def __init__(self, shard: Shard, passes: Passes) -> None:
        self.shard = shard
        self.values, self.grad_values = passes.outputs.ravel(), passes.grad_outputs.ravel()
        self.held_values, self.returns = np.zeros((2, len(self.values)), np.float32)
        self.mse_rows = Routine.of(rows.mse_rows, FLAT, FLAT, FLAT, types.float64)

    def set_objective(self, objective: Objective) -> None:
        self.vf_coef, self.bound = objective.vf_coef, objective.clip_range_vf

    @compiled
    def run(self) -> None:
        shard, batch = self.shard, self.shard.minibatch
        values, held, grad = self.values, self.held_values, self.grad_values
        chosen = batch.order[batch.epoch, shard.start : shard.stop]
        n_rows, bound = len(chosen), np.float32(self.bound)
        # In locals, or each row would read them again.
        old_values, all_returns, vf_coef = batch.rows.values, batch.rows.returns, self.vf_coef

        for row in range(n_rows):
            old = old_values[chosen[row]]
            held[row] = min(max(values[row], old - bound), old + bound)
            self.returns[row] = all_returns[chosen[row]]
        loss = self.mse_rows(held[:n_rows], self.returns, grad, FLOAT32_MAX)
        batch.losses[shard.number, _VALUE_LOSS] = loss
        for row in range(n_rows):
            grad[row] *= vf_coef if held[row] == values[row] else 0.0


class ShardDivergence(Bundle):
    """Runs after `ActorLoss`, which has masked the outputs."""

    shard: Shard
    divergence: MeanDivergence
    rows: Array

    def __init__(self, policy: CompiledPolicy, loss: ActorLoss, rollout: Rollout) -> None:
        self.divergence = MeanDivergence(policy.layout, loss.distribution.arrays, rollout)
        self.shard, self.rows = loss.shard, self.divergence.rows

    @compiled
    def run(self) -> None:
        shard, batch = self.shard, self.shard.minibatch
        copy(self.rows, batch.order[batch.epoch, shard.start : shard.stop])
        self.divergence.run(shard.stop - shard.start)
        batch.divergences[shard.number] = self.divergence.mean[0]
