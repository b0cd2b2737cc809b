"""The actor's and the critic's halves of a minibatch, each from its rows to its step of Adam."""

import math
from collections.abc import Sequence

import numpy as np
from numba.core import types

from trustclip.backends import RowOp, RowOptions
from trustclip.backends.cpu import adam, dense, rows
from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.calls import FLAT, ROWS, Routine, Task, no_task
from trustclip.backends.cpu.copying import copy, take_rows
from trustclip.backends.ops import APPROX_KL, CLIP_FRACTION, LOSS, MEAN_ENTROPY, PLAIN_MEANS
from trustclip.backends.tensors import Array
from trustclip.nn import MLP
from trustclip.policies.distribution import Distribution
from trustclip.policies.kinds.choice import FLOAT32_MAX, OPTIONS, Softmax
from trustclip.policies.mlp import NETWORK_TYPES, MlpPolicy, Network, new_rows
from trustclip.ppo.rollout import Rows
from trustclip.settings.config import PPOConfig

_PPO_GRAD = RowOp.PpoGrad.value
_ADAM_SETTINGS = types.UniTuple(types.float64, 5)


class Minibatch(Bundle):
    """The rollout's rows order[epoch, start:stop], and what Adam needs for its step on them."""

    rows: Rows
    order: Array
    advantages: Array  # in `order`
    epoch: int
    start: int
    stop: int
    adam_step: int
    norm: float
    adam_settings: tuple[float, ...]

    def __init__(self, rows: Rows) -> None:
        self.rows, self.order = rows, np.zeros((0, 0), np.int64)
        self.advantages, self.adam_settings = np.zeros((0, 0), np.float32), (0.0,) * 5


class Trainee(Bundle):
    """A network with its backward pass, and its share of the flat buffers that Adam works on."""

    batch: Minibatch
    network: Network
    grad_outputs: Array
    workspace: Array
    parameters: Array
    gradients: Array
    mean: Array
    square: Array
    squares: float  # of its gradients
    mlp_backward: Routine
    squared_norm: Routine
    adam_step: Routine

    def __init__(self, mlp: MLP, flat: Sequence[Array], batch: Minibatch, capacity: int) -> None:
        self.batch, self.network = batch, Network(mlp, new_rows(capacity, mlp.sizes[0]))
        self.grad_outputs = new_rows(capacity, mlp.sizes[-1])
        self.workspace = dense.new_workspace(mlp.sizes, np.float32)
        self.parameters, self.gradients, self.mean, self.square = flat
        self.mlp_backward = Routine.of(dense.mlp_backward, *NETWORK_TYPES, FLAT, ROWS, FLAT)
        self.squared_norm = Routine.of(adam.squared_norm, FLAT)
        self.adam_step = Routine.of(
            adam.adam_step, FLAT, FLAT, FLAT, FLAT, types.int64, types.float64, _ADAM_SETTINGS
        )

    @compiled
    def forward(self) -> None:
        batch = self.batch
        chosen = batch.order[batch.epoch, batch.start : batch.stop]
        take_rows(self.network.inputs, batch.rows.inputs, chosen)
        self.network.forward(0, len(chosen))

    @compiled
    def backward(self) -> None:
        network, n_rows = self.network, self.batch.stop - self.batch.start
        self.mlp_backward(
            network.parameters,
            network.widths,
            network.activation,
            network.inputs[:n_rows],
            network.hidden,
            self.grad_outputs,
            self.gradients[: len(network.parameters)],
            network.inputs[:0],
            self.workspace,
        )
        self.measure()

    @compiled
    def measure(self) -> None:
        self.squares = self.squared_norm(self.gradients)

    @compiled
    def descend(self) -> None:
        batch = self.batch
        self.adam_step(
            self.parameters,
            self.gradients,
            self.mean,
            self.square,
            batch.adam_step,
            batch.norm,
            batch.adam_settings,
        )


class ActorObjective(Bundle):
    """The clipped surrogate loss, less the entropy bonus."""

    batch: Minibatch
    trainee: Trainee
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

    def __init__(self, policy: MlpPolicy, trainee: Trainee, batch: Minibatch) -> None:
        capacity, distribution = len(trainee.grad_outputs), policy.distribution(trainee.network)
        self.batch, self.trainee, self.distribution = batch, trainee, distribution
        arrays = distribution.arrays
        arrays.masks = np.zeros((capacity, batch.rows.masks.shape[1]), bool)
        arrays.grad_outputs = trainee.grad_outputs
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
            softmax.gradient, softmax.means = trainee.grad_outputs.ravel(), self.means[None]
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

        self.trainee.forward()
        self.distribution.mask(len(chosen))
        if self.is_fused:
            self.fused_loss(_PPO_GRAD, len(chosen))
            self.entropy = means[MEAN_ENTROPY]
            self.loss = means[LOSS] + self.ent_coef * self.entropy
        else:
            self._clip_log_probs(len(chosen))
        self.approx_kl, self.clip_fraction = means[APPROX_KL], means[CLIP_FRACTION]
        self.trainee.backward()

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
    trainee: Trainee
    vf_coef: float
    bound: float
    values: Array
    grad_values: Array
    held_values: Array
    returns: Array
    mse_rows: Routine
    loss: float  # without `vf_coef`

    def __init__(self, config: PPOConfig, trainee: Trainee, batch: Minibatch) -> None:
        self.batch, self.trainee = batch, trainee
        self.vf_coef, self.bound = config.vf_coef, config.clip_range_vf or math.inf
        self.values, self.grad_values = (
            trainee.network.outputs.ravel(),
            trainee.grad_outputs.ravel(),
        )
        self.held_values, self.returns = np.zeros((2, len(self.values)), np.float32)
        self.mse_rows = Routine.of(rows.mse_rows, FLAT, FLAT, FLAT, types.float64)

    @compiled
    def differentiate(self) -> None:
        batch, values, held, grad = self.batch, self.values, self.held_values, self.grad_values
        chosen = batch.order[batch.epoch, batch.start : batch.stop]
        n_rows, bound = len(chosen), np.float32(self.bound)

        self.trainee.forward()
        for row in range(n_rows):
            old = batch.rows.values[chosen[row]]
            held[row] = min(max(values[row], old - bound), old + bound)
            self.returns[row] = batch.rows.returns[chosen[row]]
        self.loss = self.mse_rows(held[:n_rows], self.returns, grad, FLOAT32_MAX)
        for row in range(n_rows):
            grad[row] *= self.vf_coef if held[row] == values[row] else 0.0
        self.trainee.backward()
