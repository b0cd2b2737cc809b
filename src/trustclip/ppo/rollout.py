"""One iteration's experience."""

import math

import numpy as np

from trustclip.backends.cpu.bundles import Bundle
from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.settings.config import PPOConfig

_LONGEST_DEFAULT_CHUNK = 32
_PLAYED = (
    *("inputs", "states", "masks", "starts", "actions", "log_probs", "values"),
    *("rewards", "terminated", "truncated", "valid", "next_values"),
)


class Rows(Bundle):
    """What an update reads: views of a rollout, in which step t of env n is row t * n_envs + n."""

    inputs: Array
    states: Array
    starts: Array
    actions: Array
    masks: Array
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array


class Rollout(Bundle):
    """Arrays of shape (n_steps, n_envs, ...)."""

    # What the policy was given and did. `masks` has no columns if the envs give none.
    inputs: Array
    states: Array  # of a game, for the critic alone
    masks: Array
    starts: Array  # an episode begins with this decision
    actions: Array
    log_probs: Array
    values: Array
    # What came of it.
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array  # False where a vector env spent the step on a reset, and after `close_gaps`' rows
    next_values: Array  # of the observation that the step led to
    # Raw: each minibatch standardises its own.
    advantages: Array
    returns: Array
    # The policy's memory before the first step of each chunk, and for each step the number of the
    # chunk that starts with it, or -1.
    memories: Array
    chunk_at: Array

    def __init__(self, policy: Policy, n_steps: int, n_envs: int, mask_size: int) -> None:
        shape = n_steps, n_envs
        self.inputs = np.zeros((*shape, policy.input_size), policy.encoder.dtype)
        self.states = np.zeros((*shape, policy.state_size), np.float32)
        self.masks = np.zeros((*shape, mask_size), bool)
        self.actions = np.zeros((*shape, policy.layout.action_size), np.float32)
        self.log_probs, self.values, self.next_values = np.zeros((3, *shape), np.float32)
        self.rewards, self.advantages, self.returns = np.zeros((3, *shape), np.float32)
        self.starts, self.terminated, self.truncated, self.valid = np.zeros((4, *shape), bool)

        length = chunk_length(policy.config, n_steps) if policy.memory_size else 1
        self._cut_into_chunks(length, policy.memory_size)

        self.rows = Rows()
        for name in Rows.__annotations__:
            array = getattr(self, name)
            setattr(self.rows, name, array.reshape(n_steps * n_envs, *array.shape[2:]))

    def close_gaps(self) -> None:
        """Move each column's valid rows to its start. What is left after them adds nothing."""
        steps = np.argsort(~self.valid, axis=0, kind="stable")
        columns = np.arange(steps.shape[1])
        for name in _PLAYED:
            array = getattr(self, name)
            array[...] = array[steps, columns]
        for array in self.rewards, self.values, self.next_values:
            array[~self.valid] = 0

    def _cut_into_chunks(self, length: int, memory_size: int) -> None:
        """If they do not fit evenly, each env's last chunk overlaps the one before it."""
        n_steps, n_envs = self.valid.shape
        own_from = np.arange(0, n_steps, length)
        firsts = np.minimum(own_from, n_steps - length)
        self.memories = np.zeros((len(firsts), n_envs, memory_size), np.float32)
        self.chunk_at = np.full(n_steps, -1)
        self.chunk_at[firsts] = range(len(firsts))
        steps = firsts[:, None] + np.arange(length)
        self.chunk_rows = (steps[:, None] * n_envs + np.arange(n_envs)[:, None]).reshape(-1, length)
        """For each chunk, in the order of `memories`, its rows."""
        self.chunk_owns = np.repeat(steps >= own_from[:, None], n_envs, axis=0)
        """False in an overlap, whose rows are trained on with the earlier chunk."""


def chunk_length(config: PPOConfig, n_steps: int) -> int:
    """By default, the rollout is cut as evenly as it can be."""
    if config.chunk_length:
        return min(config.chunk_length, n_steps)
    longest = min(_LONGEST_DEFAULT_CHUNK, config.batch_size)
    return math.ceil(n_steps / math.ceil(n_steps / longest))


def rollout_bytes(policy: Policy, n_envs: int) -> int:
    """The rollout, its epochs' orders, the envs' own arrays and the networks' activations."""
    config, layout = policy.config, policy.layout
    row = policy.input_size * policy.encoder.dtype.itemsize + 12 * layout.action_size + 80
    row += layout.mask_size + 12 * config.n_epochs + 4 * policy.state_size
    n_envs *= len(policy.seating.agents) if policy.seating else 1
    n_rows = config.n_steps * n_envs
    in_pass = 4 * row + 12 * layout.n_outputs + policy.activation_bytes()
    length = chunk_length(config, config.n_steps)
    if policy.memory_size:
        row += 40 * config.n_epochs + math.ceil(4 * policy.memory_size / length)
    return row * n_rows + in_pass * (n_envs + min(n_rows, max(config.batch_size, length)))
