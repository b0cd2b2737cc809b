"""The actor's and the critic's halves of a minibatch, each from its rows to its gradient."""

import math

import numpy as np
from numba.core import types

from trustclip.backends import RowOp, RowOptions
from trustclip.backends.cpu import rows
from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import FLAT, Routine, Task, no_task
from trustclip.backends.cpu.copying import copy, take_rows
from trustclip.backends.ops import APPROX_KL, CLIP_FRACTION, LOSS, MEAN_ENTROPY, PLAIN_MEANS
from trustclip.backends.tensors import Array
from trustclip.policies.compiled import MlpPolicy
from trustclip.policies.distribution import Distribution
from trustclip.policies.kinds.choice import FLOAT32_MAX, OPTIONS, Softmax
from trustclip.ppo.compiled.minibatch import DensePasses, Descent, Minibatch
from trustclip.settings.config import PPOConfig

_PPO_GRAD = RowOp.PpoGrad.value


class ActorObjective(Bundle):
    """The clipped surrogate loss, less the entropy bonus."""

    batch: Minibatch
    passes: DensePasses
    descent: Descent
    distribution: Distribution
    old_log_probs: Array
    advantages: Array
    options: RowOptions
    ent_coef: float
    # A lone choice has its softmax fused into the loss. Others hand it their log-probabilities.
    is_fused: bool
    fused_loss: Task
    log_probs: Array
    ppo_clip_rows: Routine
    means: Array
    loss: float  # without the bonus
    entropy: float
    approx_kl: float
    clip_fraction: float

    def __init__(self, policy: MlpPolicy, passes: DensePasses, descent: Descent) -> None:
        capacity, distribution = len(passes.grad_outputs), policy.distribution(passes.network)
        self.batch, self.passes, self.descent = passes.batch, passes, descent
        self.distribution = distribution
        arrays = distribution.arrays
        arrays.masks = np.zeros((capacity, self.batch.rows.masks.shape[1]), bool)
        arrays.grad_outputs = passes.grad_outputs
        arrays.grad_log_std = policy.named(policy.gradients)["log_std"]
        self.log_probs, self.old_log_probs, self.advantages = np.zeros((3, capacity), np.float32)
        self.options, self.means = RowOptions(), np.zeros(PLAIN_MEANS)
        self.ppo_clip_rows = Routine.of(
            rows.ppo_clip_rows, FLAT, FLAT, FLAT, FLAT, types.float64[::1], OPTIONS, types.float64
        )
        self.is_fused, self.fused_loss = policy.layout.is_lone_choice, no_task
        if self.is_fused:
            softmax = self._softmax = Softmax(arrays, policy.layout.places[0])
            softmax.first, softmax.second = self.old_log_probs, self.advantages
            softmax.gradient, softmax.means = passes.grad_outputs.ravel(), self.means[None]
            self.fused_loss = softmax.run

    def set_options(self, options: RowOptions) -> None:
        self.options, self.ent_coef = options, options.entropy_coef
        if self.is_fused:
            self._softmax.options = options

    @compiled
    def differentiate(self) -> None:
        batch, arrays, means = self.batch, self.distribution.arrays, self.means
        chosen = batch.order[batch.epoch, batch.start : batch.stop]
        take_rows(arrays.actions, batch.rows.actions, chosen)
        take_rows(arrays.masks, batch.rows.masks, chosen)
        copy(self.advantages, batch.advantages[batch.epoch, batch.start : batch.stop])
        for row in range(len(chosen)):
            self.old_log_probs[row] = batch.rows.log_probs[chosen[row]]

        self.passes.forward()
        self.distribution.mask(len(chosen))
        if self.is_fused:
            self.fused_loss(_PPO_GRAD, len(chosen))
            self.entropy = means[MEAN_ENTROPY]
            self.loss = means[LOSS] + self.ent_coef * self.entropy
        else:
            self._clip_log_probs(len(chosen))
        self.approx_kl, self.clip_fraction = means[APPROX_KL], means[CLIP_FRACTION]
        self.passes.backward()
        self.descent.measure()

    @compiled
    def _clip_log_probs(self, n_rows: int) -> None:
        arrays, entropies = self.distribution.arrays, 0.0
        self.distribution.score(n_rows)
        for row in range(n_rows):
            self.log_probs[row] = arrays.log_probs[row]
            arrays.grad_entropy[row] = -self.ent_coef / n_rows
            entropies += arrays.entropy[row]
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


class CriticObjective(Bundle):
    """`vf_coef` times the mean squared error of the values, held within `bound` of the old ones."""

    batch: Minibatch
    passes: DensePasses
    descent: Descent
    vf_coef: float
    bound: float
    values: Array
    grad_values: Array
    held_values: Array
    returns: Array
    mse_rows: Routine
    loss: float  # without `vf_coef`

    def __init__(self, config: PPOConfig, passes: DensePasses, descent: Descent) -> None:
        self.batch, self.passes, self.descent = passes.batch, passes, descent
        self.vf_coef, self.bound = config.vf_coef, config.clip_range_vf or math.inf
        self.values, self.grad_values = (
            passes.network.outputs.ravel(),
            passes.grad_outputs.ravel(),
        )
        self.held_values, self.returns = np.zeros((2, len(self.values)), np.float32)
        self.mse_rows = Routine.of(rows.mse_rows, FLAT, FLAT, FLAT, types.float64)

    @compiled
    def differentiate(self) -> None:
        batch, values, held, grad = self.batch, self.values, self.held_values, self.grad_values
        chosen = batch.order[batch.epoch, batch.start : batch.stop]
        n_rows, bound = len(chosen), np.float32(self.bound)

        self.passes.forward()
        for row in range(n_rows):
            old = batch.rows.values[chosen[row]]
            held[row] = min(max(values[row], old - bound), old + bound)
            self.returns[row] = batch.rows.returns[chosen[row]]
        self.loss = self.mse_rows(held[:n_rows], self.returns, grad, FLOAT32_MAX)
        for row in range(n_rows):
            grad[row] *= self.vf_coef if held[row] == values[row] else 0.0
        self.passes.backward()
        self.descent.measure()
