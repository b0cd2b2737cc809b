"""Storage for one rollout, for those who write their own loop."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trustclip.backends.tensors import Array
from trustclip.ppo.advantages import compute_gae


class Batch(NamedTuple):
    """Rows of a rollout. Advantages are raw: standardising them is the trainer's choice."""

    observations: Array
    actions: Array
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array
    masks: Array | None


class RolloutBuffer:
    """Stores one rollout of `n_steps` steps of `n_envs` envs, for a training loop of your own.

    Call `add` n_steps times and `finish`, read `minibatches`, and `clear`. What is added is copied.
    `observation_shape` and `action_shape` are those of one env.
    """

    def __init__(
        self,
        n_steps: int,
        n_envs: int,
        observation_shape: tuple[int, ...],
        action_shape: tuple[int, ...] = (),
        *,
        observation_dtype: DTypeLike = np.float32,
        action_dtype: DTypeLike = np.int64,
    ) -> None:
        self.n_steps, self.n_envs = shape = n_steps, n_envs
        self.observations = np.zeros((*shape, *observation_shape), observation_dtype)
        self.actions = np.zeros((*shape, *action_shape), action_dtype)
        self.rewards = np.zeros(shape, np.float32)
        self.terminated, self.truncated, self.real = np.zeros((3, *shape), bool)
        self.clear()

    def clear(self) -> None:
        """Empty the buffer for the next rollout."""
        self._size = 0
        self.masks: Array | None = None
        self._rows: Batch | None = None

    def add(
        self,
        observations: ArrayLike,
        actions: Any,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        real: ArrayLike = True,
        masks: Array | None = None,
    ) -> None:
        """One step of every env. A row that is not `real` is left out of the minibatches."""
        step = self._size
        if step == self.n_steps:
            raise RuntimeError("the buffer is full: call clear() before the next rollout")
        if step == 0 and not np.can_cast(
            np.asarray(actions).dtype, self.actions.dtype, "same_kind"
        ):
            raise ValueError(f"these actions are not {self.actions.dtype}: pass action_dtype")
        self.observations[step] = observations
        self.actions[step] = actions
        self.rewards[step] = rewards
        self.terminated[step], self.truncated[step], self.real[step] = terminated, truncated, real
        if masks is not None:
            if self.masks is None:
                self.masks = np.ones((self.n_steps, *masks.shape), bool)
            self.masks[step] = masks
        self._size = step + 1

    def finish(
        self,
        log_probs: ArrayLike,
        values: ArrayLike,
        next_values: ArrayLike,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
    ) -> None:
        """Take the policy's (n_steps, n_envs) view of the rollout. See `compute_gae`."""
        if self._size < self.n_steps:
            raise RuntimeError(f"the buffer holds only {self._size} of {self.n_steps} steps")
        log_probs, values = np.array(log_probs, np.float32), np.array(values, np.float32)
        if log_probs.shape != self.rewards.shape:
            raise ValueError(
                f"log_probs must have shape {self.rewards.shape}, not {log_probs.shape}"
            )
        advantages, returns = compute_gae(
            self.rewards, values, next_values, self.terminated, self.truncated, gamma, gae_lambda
        )
        columns = (
            self.observations,
            self.actions,
            log_probs,
            values,
            advantages,
            returns,
            self.masks,
        )
        n_rows = self.rewards.size
        rows = Batch._make(None if x is None else x.reshape(n_rows, *x.shape[2:]) for x in columns)
        self._rows = rows if self.real.all() else _take(rows, np.flatnonzero(self.real))

    @property
    def rows(self) -> Batch:
        """The finished rollout's real steps, as one `Batch` in the order of time."""
        if self._rows is None:
            raise RuntimeError("call finish() before reading the rollout")
        return self._rows

    def minibatches(self, batch_size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch: the shuffled rows, `batch_size` at a time. The last batch may be smaller."""
        n_rows = len(self.rows.actions)
        shuffled = _take(self.rows, rng.permutation(n_rows))  # so that each batch is a view
        return (_take(shuffled, slice(at, at + batch_size)) for at in range(0, n_rows, batch_size))


def _take(rows: Batch, chosen: Array | slice) -> Batch:
    return Batch._make([None if each is None else each[chosen] for each in rows])
