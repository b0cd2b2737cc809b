"""One iteration's experience."""

import numpy as np

from trustclip.backends.cpu.bundles import Bundle
from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy


class Rows(Bundle):
    """What an update reads: views of a rollout, in which step t of env n is row t * n_envs + n."""

    inputs: Array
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
    masks: Array
    starts: Array  # an episode begins with this decision
    actions: Array
    log_probs: Array
    values: Array
    # What came of it.
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array  # False where a vector env spent the step on a reset, and ignored the action
    next_values: Array  # of the observation that the step led to
    # Raw: each minibatch standardises its own.
    advantages: Array
    returns: Array

    def __init__(self, policy: Policy, n_steps: int, n_envs: int, mask_size: int) -> None:
        shape = n_steps, n_envs
        self.inputs = np.zeros((*shape, policy.input_size), policy.encoder.dtype)
        self.masks = np.zeros((*shape, mask_size), bool)
        self.actions = np.zeros((*shape, policy.layout.action_size), np.float32)
        self.log_probs, self.values, self.next_values = np.zeros((3, *shape), np.float32)
        self.rewards, self.advantages, self.returns = np.zeros((3, *shape), np.float32)
        self.starts, self.terminated, self.truncated, self.valid = np.zeros((4, *shape), bool)

        self.rows = Rows()
        for name in Rows.__annotations__:
            array = getattr(self, name)
            setattr(self.rows, name, array.reshape(n_steps * n_envs, *array.shape[2:]))


def rollout_bytes(policy: Policy, n_envs: int) -> int:
    """The rollout, its epochs' orders, the envs' own arrays and the networks' activations."""
    config, layout = policy.config, policy.layout
    row = policy.input_size * policy.encoder.dtype.itemsize + 12 * layout.action_size + 80
    row += layout.mask_size + 12 * config.n_epochs
    n_rows = config.n_steps * n_envs
    in_pass = 4 * row + 12 * layout.n_outputs + policy.activation_bytes()
    return row * n_rows + in_pass * (n_envs + min(n_rows, config.batch_size))
