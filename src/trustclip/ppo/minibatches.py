"""Which rows of a rollout make each minibatch of each epoch."""

import math
from typing import NamedTuple

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.ppo.rollout import Rollout
from trustclip.settings.config import PPOConfig

_NONE = np.zeros((0, 0), np.int64)


class Order(NamedTuple):
    """Minibatch b of epoch e is rows[e, bounds[e, b]:bounds[e, b + 1]].

    For a policy with memory, those rows come from chunks[e, b * k:(b + 1) * k], where k is
    `chunks_in_a_minibatch`. The LSTM runs on a (steps, chunks) grid of them, and `cells` says where
    in that grid each row is. The grid's other cells only carry the memory along.
    """

    rows: Array
    bounds: Array
    chunks: Array = _NONE
    cells: Array = _NONE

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
        rng.permuted(rows, axis=1, out=rows)
    return Order.in_batches(rows, batch_size)


def _shuffled_chunks(rollout: Rollout, config: PPOConfig, rng: np.random.Generator) -> Order:
    n_chunks, k = len(rollout.chunk_rows), chunks_in_a_minibatch(rollout, config)
    chunks = np.tile(np.arange(n_chunks), (config.n_epochs, 1))
    if k < n_chunks:
        rng.permuted(chunks, axis=1, out=chunks)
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
