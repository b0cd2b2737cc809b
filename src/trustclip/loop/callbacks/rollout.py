"""A rollout as a callback sees it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from trustclip.backends.tensors import Array
from trustclip.envs.spaces.tree import map_leaves
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.ppo.rollout import Rollout

_COLUMNS = ("actions", "rewards", "terminated", "truncated", "valid")


class RolloutView:
    """`training.rollout`: arrays of (n_steps, n_envs, ...), which the next rollout overwrites."""

    def __init__(
        self, policy: Policy, columns: dict[str, Array], observations: Callable[[], Array]
    ) -> None:
        """`observations` is called only if a callback reads them, since they may be large."""
        self._policy, self.columns = policy, {name: _locked(columns[name]) for name in _COLUMNS}
        self._flat_observations = observations
        self._rewards = self.columns["rewards"]

    @classmethod
    def of(cls, policy: Policy, rollout: Rollout) -> Self:
        """A view of the trainer's own rollout."""
        columns = {name: getattr(rollout, name) for name in _COLUMNS}
        return cls(policy, columns, lambda: rollout.observations(policy))

    @classmethod
    def from_state(cls, policy: Policy, state: dict[str, Array]) -> Self:
        """A view of what `save_state` gave."""
        return cls(policy, state, lambda: state["observations"])

    def save_state(self) -> dict[str, Array]:
        """The arrays, for a checkpoint."""
        return self.columns | {"observations": self._flat_observations()}

    @cached_property
    def observations(self) -> Any:
        """What each action was chosen on, as the env gave it, and nested like its space."""
        return self._by_step(self._policy.training_encoder.decode, self._flat_observations())

    @cached_property
    def actions(self) -> Any:
        """As the env took them."""
        return self._by_step(self._policy.codec.batch, self.columns["actions"])

    def _by_step(self, decode: Any, flat: Array) -> Any:
        steps_and_envs = self.valid.shape
        decoded = decode(flat.reshape(self.valid.size, -1))
        return map_leaves(lambda x: _locked(x.reshape(steps_and_envs + x.shape[1:])), decoded)

    @property
    def terminated(self) -> Array:
        """True where a step ended its episode for good."""
        return self.columns["terminated"]

    @property
    def truncated(self) -> Array:
        """True where a step's episode was cut short, as by a time limit."""
        return self.columns["truncated"]

    @property
    def valid(self) -> Array:
        """False where a step completed no transition. Nothing is learned from those."""
        return self.columns["valid"]

    @property
    def rewards(self) -> Array:
        """With no bootstrap. They are normalised if that is on, unless `center_rewards` is too."""
        return self._rewards

    @rewards.setter
    def rewards(self, values: ArrayLike) -> None:
        if not self._rewards.flags.writeable:
            raise UsageError("rewards can be changed only in on_rollout")
        if np.shape(values) not in ((), self._rewards.shape):
            raise UsageError(f"rewards have shape {self._rewards.shape}, not {np.shape(values)}")
        self._rewards[...] = values

    def unlock_rewards(self) -> None:
        """Make `rewards` a copy that `on_rollout` can change."""
        self._rewards = self._rewards.copy()

    def write_rewards(self, rollout: Rollout) -> None:
        """Only valid steps take them: in a game, the others would leak into the advantages."""
        changed, self._rewards = self._rewards, self.columns["rewards"]
        if (bad := np.argwhere(self.valid & ~np.isfinite(changed))).size:
            step, env = bad[0]
            raise UsageError(f"on_rollout left {changed[step, env]} in rewards[{step}, {env}]")
        np.copyto(rollout.rewards, changed, where=self.valid)
        changed.flags.writeable = False


def _locked(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
