"""One iteration's experience, and which of its rows make each minibatch of each epoch."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle
from trustclip.backends.cpu.shuffling import shuffle_rows
from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.policies.limits import refuse_huge_noise, refuse_if_too_large
from trustclip.settings.config import PPOConfig

_LONGEST_DEFAULT_CHUNK = 32
_NO_CHUNKS = np.zeros((0, 0), np.int64)


class Column(NamedTuple):
    """What one step of one env holds: a number, or a row whose width the policy gives."""

    dtype: Any = np.float32
    """None stands for the observations' own type."""
    width: Callable[[Policy], int] | None = None

    def zeros(self, policy: Policy, *shape: int) -> Array:
        shape += (self.width(policy),) if self.width else ()
        return np.zeros(shape, self.dtype or policy.encoder.dtype)


def _kept(policy: Policy) -> bool:
    return policy.config.desired_kl is not None


class Columns(Bundle):
    """The table of a rollout's columns. `EnvShard.play` fills all but the last two."""

    # What the policy was shown, and what it did.
    inputs: Annotated[Array, Column(None, lambda policy: policy.input_size)]
    raw: Annotated[Array, Column(width=lambda _: 0)]  # see `keep_observations`
    states: Annotated[Array, Column(width=lambda policy: policy.state_size)]
    masks: Annotated[Array, Column(bool, lambda policy: policy.layout.mask_size * policy.masked)]
    starts: Annotated[Array, Column(bool)]  # an episode begins with this decision
    actions: Annotated[Array, Column(width=lambda policy: policy.layout.action_size)]
    log_probs: Annotated[Array, Column()]
    values: Annotated[Array, Column()]
    # Its whole distribution, which only `desired_kl` needs.
    outputs: Annotated[Array, Column(width=lambda policy: policy.layout.n_outputs * _kept(policy))]
    features: Annotated[Array, Column(width=lambda policy: policy.n_noise_features * _kept(policy))]
    # What came of it.
    rewards: Annotated[Array, Column()]
    terminated: Annotated[Array, Column(bool)]
    truncated: Annotated[Array, Column(bool)]
    valid: Annotated[Array, Column(bool)]  # False where the step completed no transition
    next_values: Annotated[Array, Column()]  # of the observation that the step led to
    # Advantages are raw: each minibatch standardises its own.
    advantages: Annotated[Array, Column()]
    returns: Annotated[Array, Column()]


COLUMNS: dict[str, Column] = {
    name: hint.__metadata__[0] for name, hint in Columns.__annotations__.items()
}


class Rollout(Columns):
    """Columns of shape (n_steps, n_envs, ...).

    `rows` has flat views of them, in which step t of env n is row t * n_envs + n.
    """

    rows: Columns
    depth: int  # no row from this step on is valid. It starts as `n_steps`
    raw_columns: Array  # the entries of an observation that `raw` holds
    memories: Array  # the policy's memory before the first step of each chunk
    chunk_at: Array  # for each step, the number of the chunk that starts with it, or -1

    def __init__(self, policy: Policy, n_steps: int, n_envs: int, chunk_steps: int = 0) -> None:
        """With no `chunk_steps`, the settings say how long a chunk is."""
        flat = Columns()
        for name, column in COLUMNS.items():
            setattr(flat, name, rows := column.zeros(policy, n_steps * n_envs))
            setattr(self, name, rows.reshape(n_steps, n_envs, *rows.shape[1:]))
        self.rows = flat
        self.n_envs = n_envs
        self.raw_columns = np.zeros(0, np.int64)
        self.unexplained = 0.0
        """The squared deviations of the advantages, before anything rescales them."""
        self.depth = n_steps
        self.log_std = np.zeros(policy.layout.log_std_shape(policy.n_noise_features), np.float32)
        """The policy's, while it played."""
        length = chunk_length(policy.config, n_steps, n_envs) if policy.memory_size else 1
        self._cut_into_chunks(chunk_steps or length, policy.memory_size)

    def keep_observations(self, policy: Policy) -> None:
        """From now on, record the entries that normalising changes. The inputs hold the rest."""
        if policy.observation_normalizer and not self.raw.size:
            columns = np.flatnonzero(policy.training_encoder.continuous)
            what = "the observations that a Callback can read"
            refuse_if_too_large(4 * self.valid.size * len(columns), what, "n_envs or n_steps")
            self.raw = np.zeros((*self.valid.shape, len(columns)), np.float32)
            self.rows.raw = self.raw.reshape(self.valid.size, -1)
            self.raw_columns = columns

    def observations(self, policy: Policy) -> Array:
        """Each step's newest observation as the env gave it. It needs `keep_observations`."""
        newest = self.inputs[..., -policy.encoder.size :]
        if critic := policy.critic_encoder:
            newest = np.concatenate([newest, self.states[..., -critic.size :]], axis=-1)
        if len(self.raw_columns):
            newest = newest.copy()
            newest[..., self.raw_columns] = self.raw
        return newest

    def _cut_into_chunks(self, length: int, memory_size: int) -> None:
        """If they do not fit evenly, each env's last chunk overlaps the one before it."""
        n_steps, n_envs = self.valid.shape
        trained_from = np.arange(0, n_steps, length)
        firsts = np.minimum(trained_from, n_steps - length)
        self.memories = np.zeros((len(firsts), n_envs, memory_size), np.float32)
        self.chunk_at = np.full(n_steps, -1)
        self.chunk_at[firsts] = range(len(firsts))
        steps = firsts[:, None] + np.arange(length)
        self.chunk_rows = (steps[:, None] * n_envs + np.arange(n_envs)[:, None]).reshape(-1, length)
        """For each chunk, in the order of `memories`, its rows."""
        self.chunk_trains = np.repeat(steps >= trained_from[:, None], n_envs, axis=0)
        """False in an overlap, whose rows are trained on with the earlier chunk."""


def chunk_length(config: PPOConfig, n_steps: int, n_envs: int) -> int:
    """By default, the rollout is cut as evenly as it can be."""
    if config.chunk_length:
        return min(config.chunk_length, n_steps)
    longest = min(_LONGEST_DEFAULT_CHUNK, config.minibatch_size(n_envs))
    return math.ceil(n_steps / math.ceil(n_steps / longest))


def refuse_if_rollout_too_large(policy: Policy, n_envs: int) -> None:
    """Counts the rollout, its epochs' orders, the envs' arrays and the networks' activations."""
    config, layout = policy.config, policy.layout
    empty = (column.zeros(policy, 0) for column in COLUMNS.values())
    row = sum(each.itemsize * math.prod(each.shape[1:]) for each in empty)
    row += layout.mask_size + 8 * layout.action_size + 12 * config.n_epochs + 52
    n_envs *= policy.rows_per_env
    n_rows, length = config.n_steps * n_envs, chunk_length(config, config.n_steps, n_envs)
    if layout.reads_features:
        refuse_huge_noise(n_envs, math.prod(layout.log_std_shape(policy.n_noise_features)))
    in_pass = 4 * row + 12 * layout.n_outputs + policy.activation_bytes()
    if policy.memory_size:
        row += 40 * config.n_epochs + math.ceil(4 * policy.memory_size / length)
    in_minibatch = min(n_rows, max(config.minibatch_size(n_envs), length))
    n_bytes = row * n_rows + in_pass * (n_envs + in_minibatch)
    refuse_if_too_large(n_bytes, "the rollout buffers", "n_envs, n_steps or n_epochs")


class Order(NamedTuple):
    """Minibatch b of epoch e is rows[e, bounds[e, b]:bounds[e, b + 1]].

    For a policy with memory, those rows come from chunks[e, b * k:(b + 1) * k], where k is
    `chunks_in_a_minibatch`. The LSTM runs on a (steps, chunks) grid of them, and `cells` says where
    in that grid each row is. The grid's other cells only carry the memory along.
    """

    rows: Array
    bounds: Array
    chunks: Array = _NO_CHUNKS
    cells: Array = _NO_CHUNKS

    @classmethod
    def in_batches(cls, rows: Array, batch_size: int) -> "Order":
        n_epochs, n_rows = rows.shape
        bounds = np.empty((n_epochs, math.ceil(n_rows / batch_size) + 1), np.int64)
        bounds[:] = [*range(0, n_rows, batch_size), n_rows]
        return cls(rows, bounds)


def chunks_in_a_minibatch(rollout: Rollout, config: PPOConfig) -> int:
    n_chunks, length = rollout.chunk_rows.shape
    return int(min(max(1, config.minibatch_size(rollout.n_envs) // length), n_chunks))


def shuffled(rollout: Rollout, config: PPOConfig, rng: np.random.Generator) -> Order:
    """Every valid row comes once in each epoch."""
    if rollout.memories.size:
        return _shuffled_chunks(rollout, config, rng)
    rows = np.empty((config.n_epochs, np.count_nonzero(rollout.valid)), np.int64)
    rows[:] = np.flatnonzero(rollout.valid)
    batch_size = config.minibatch_size(rollout.n_envs)
    if rows.shape[1] <= batch_size:  # a lone minibatch gets the same rows in any order
        rows[:] = rng.permutation(rows[0])
    else:
        shuffle_rows(rows, rng)
    return Order.in_batches(rows, batch_size)


def _shuffled_chunks(rollout: Rollout, config: PPOConfig, rng: np.random.Generator) -> Order:
    n_chunks, k = len(rollout.chunk_rows), chunks_in_a_minibatch(rollout, config)
    chunks = np.tile(np.arange(n_chunks), (config.n_epochs, 1))
    if k < n_chunks:
        shuffle_rows(chunks, rng)
    is_trained = rollout.valid.ravel()[rollout.chunk_rows] & rollout.chunk_trains
    is_empty = ~is_trained.any(axis=1)
    if is_empty.any():  # those go last, so that the others fill their minibatches
        chunks = np.take_along_axis(chunks, np.argsort(is_empty[chunks], kind="stable"), axis=1)
    is_trained = is_trained[chunks]

    place, step = np.indices(rollout.chunk_rows.shape)
    grid_width = np.minimum(k, n_chunks - place // k * k)
    cells = np.broadcast_to(step * grid_width + place % k, is_trained.shape)
    bounds = np.zeros((config.n_epochs, math.ceil(n_chunks / k) + 1), np.int64)
    sizes = np.add.reduceat(is_trained.sum(axis=2), np.arange(0, n_chunks, k), axis=1)
    np.cumsum(sizes, axis=1, out=bounds[:, 1:])
    rows, cells = (
        each[is_trained].reshape(config.n_epochs, -1)
        for each in (rollout.chunk_rows[chunks], cells)
    )
    return Order(rows, bounds, chunks, cells)
