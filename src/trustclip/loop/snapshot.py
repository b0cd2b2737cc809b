"""The one snapshot of training. Whatever is undone goes back to one, and `good` is one on disk.

Each iteration takes one, so it copies only the flat arrays that an iteration changes. It holds
nothing of the envs: after an undone iteration, their episodes restart.
"""

import copy
from typing import Any, NamedTuple

from trustclip.checkpoints.policy import describe_policy
from trustclip.envs.stepping.normalize import load_normalizers, save_normalizers
from trustclip.loop.callbacks.steering import CallbackSnapshot
from trustclip.ppo.adaptation import Adaptation
from trustclip.ppo.group import Group
from trustclip.ppo.metrics import Progress

_SMALL_NORM = 10.0  # weights may start near zero


class GroupSnapshot:
    """A copy of all that a group has learned: the weights, Adam's state and the normalisers."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._weights_and_adam = group.learner.snapshot()
        self._adapted_rate = group.adapted_rate
        self._rate_share = group.rate_share
        self._adaptation = dict(vars(group.adaptation))
        self._normalizers = save_normalizers(group.policy.normalizers)
        self._brightest = group.policy.brightest
        self.norm = group.policy.weight_norm()

    def undo_update(self) -> None:
        """Put back the weights and Adam. The normalisers keep what the rollout has added."""
        self.group.learner.restore(self._weights_and_adam)
        self.group.learner.numbers.clear()

    def restore(self) -> None:
        self.undo_update()
        self.group.adapted_rate = self._adapted_rate
        self.group.rate_share = self._rate_share
        self.group.adaptation = Adaptation(**self._adaptation)
        self.group.policy.set_brightest(self._brightest)
        load_normalizers(self.group.policy.normalizers, self._normalizers)

    def growth(self) -> float:
        """The share by which the weights' norm has grown since."""
        return (self.group.policy.weight_norm() - self.norm) / max(self.norm, _SMALL_NORM)

    def save_state(self) -> dict[str, Any]:
        """Only the live networks can name the tensors, so they take these weights for a moment."""
        learner = self.group.learner
        present = learner.snapshot()
        try:
            learner.restore(self._weights_and_adam)
            return copy.deepcopy(self.group.save_state()) | {
                "adapted_rate": self._adapted_rate,
                "rate_share": self._rate_share,
                "adaptation": self._adaptation,
                "normalizers": self._normalizers,
                "brightest": self._brightest,
            }
        finally:
            learner.restore(present)


class Snapshot(NamedTuple):
    """Training as it stood at one time. `TrainingState` takes and restores it."""

    groups: dict[Group, GroupSnapshot]
    progress: Progress
    callbacks: CallbackSnapshot

    def save_state(self) -> dict[str, Any]:
        """Its part of a checkpoint."""
        return {
            **by_group({group: each.save_state() for group, each in self.groups.items()}),
            "progress": self.progress._asdict(),
            **self.callbacks.save_state(),
        }


def by_group(states: dict[Group, dict[str, Any]]) -> dict[str, Any]:
    """As a checkpoint has them: the first group's at the top, and the others' in `groups`."""
    first, *others = states
    rest = {each.name: describe_policy(each.policy) | states[each] for each in others}
    return states[first] | {"group": first.name, "groups": rest}
