"""`teacher=`: the student plays, and its first updates clone what the teacher would have done.

That is DAgger, on the latest rollout alone. The critic learns from the same play, as it always
does, so PPO can take over with no warm-up.
"""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.checkpoints.policy import blank_policy, describe_policy
from trustclip.envs.stepping.normalize import load_normalizers, save_normalizers
from trustclip.errors import UsageError
from trustclip.imitation.likeness import Likeness
from trustclip.imitation.replay import Replay
from trustclip.imitation.teacher import Teacher
from trustclip.policies.base import Policy
from trustclip.policies.design import Design
from trustclip.ppo.group import Group
from trustclip.ppo.learner import Rates
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order
from trustclip.ppo.trainer import Update
from trustclip.settings.config import PPOConfig


class Teaching:
    """A group's teacher, if it has one. The checkpoint holds a copy of it."""

    def __init__(self, group: Group, ranks: Ranks) -> None:
        self.group = group
        self._ranks = ranks
        self.until = 0
        """An iteration that starts before this many steps learns from the teacher."""
        self._stored: dict[str, Any] = {}
        self._teacher: Teacher | None = None
        self._pasts: list[list[Array]] = []
        """Each rank's frames and memory of the teacher, if it has any."""
        self._replay: Replay | None = None

    def begin(self, policy: Policy, until: int) -> None:
        self.until = until
        self._stored = describe_policy(policy) | {
            "config": policy.config.stored(),
            "policy": copy.deepcopy(policy.weights()),
            "normalizers": save_normalizers(policy.normalizers),
            "brightest": policy.brightest,
        }
        self.prepare(policy)

    def prepare(self, given: Policy | None = None) -> Teacher:
        """Build the teacher from the copy. No file can hold a user's module, so that is `given`."""
        if self._teacher is not None:
            return self._teacher
        student, stored = self.group.policy, self._stored
        if Design.of(stored["policy_kind"]).is_built_in:
            config = PPOConfig.from_stored(stored["config"]).replace(device=student.config.device)
            given = blank_policy(stored, config, None, False, Path("the teacher"))
            given.load_weights(stored["policy"])
            given.set_brightest(stored["brightest"])
            load_normalizers(given.normalizers, stored["normalizers"])
        elif given is None:
            raise UsageError(
                "this run's teacher has a torch module of its own, which no file can hold: in "
                "Python, use Run(folder).resume(teacher=agent)"
            )
        self._teacher = Teacher(given, student)
        return self._teacher

    def update(self, update: Update, order: Order, rates: Rates) -> Array:
        """Make the `update` on the teacher's actions. Every rank must call this."""
        ranks, learner, rollout = self._ranks, self.group.learner, self.group.rollout
        past = self._pasts[ranks.rank] if len(self._pasts) == ranks.size else []
        labels, past = self.prepare().label(rollout, past)
        self._pasts = ranks.gather(past)

        played = rollout.actions.copy(), rollout.advantages.copy()
        try:
            rollout.actions[...], rollout.advantages[...] = labels, 1
            learner.imitates = True
            log_stds = [each for each in ranks.gather(self._compare()) if each.size]
            losses = update(order, rates._replace(ent_coef=0.0))
        finally:  # callbacks and the report read what was played
            rollout.actions[...], rollout.advantages[...] = played
            learner.imitates = False
        if log_stds:
            self.group.policy.set_log_std(np.mean(log_stds, axis=0))
        return losses

    def _compare(self) -> Array:
        """Log how close the student is, on rows that it has not trained on. Gives its log std."""
        rollout, numbers = self.group.rollout, self.group.learner.numbers
        if not len(rows := np.flatnonzero(rollout.valid)):
            return np.zeros(0)
        if self._replay is None or self._replay.rollout is not rollout:
            self._replay = Replay(self.group.policy, rollout)
        played, likeness = self._replay.play(), Likeness(self._replay, rows)
        for name, measure in ("error", likeness.error), ("accuracy", likeness.accuracy):
            if (value := measure(played, rows)) is not None:
                numbers.average(f"teacher/{name}", value)
        return likeness.log_std_for(likeness.noise(played, rows), played)

    def save_state(self) -> dict[str, Any]:
        saved = {"until": self.until, "teacher": self._stored, "pasts": self._pasts}
        return {"teaching": saved} if self.until else {}

    def load_state(self, state: dict[str, Any]) -> None:
        if saved := state.get("teaching"):
            self.until = int(saved["until"])
            self._stored = saved["teacher"]
            self._pasts = saved["pasts"]
