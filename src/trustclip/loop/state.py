"""All of an agent's training that lasts from one loop to the next, and in its checkpoints."""

import math
import warnings
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.checkpoints.changes import group_states
from trustclip.errors import UsageError
from trustclip.games.roles import Roles
from trustclip.games.self_play import SelfPlay
from trustclip.imitation.cloning import Imitation, imitate
from trustclip.loop.callbacks.steering import Steering
from trustclip.loop.checks import AbsentKeys, BlowUpCheck
from trustclip.loop.easing import Easing
from trustclip.loop.envs import EnvOwner
from trustclip.loop.skipping import Skipping
from trustclip.loop.snapshot import GroupSnapshot, Snapshot, by_group
from trustclip.loop.teaching import Teaching
from trustclip.policies.base import Policy
from trustclip.ppo.advantages import standardise_advantages
from trustclip.ppo.collector import Collector
from trustclip.ppo.learner import Rates
from trustclip.ppo.metrics import Progress
from trustclip.ppo.ranks import ALONE, Ranks
from trustclip.ppo.rollout import Rollout
from trustclip.ppo.trainer import Trainer
from trustclip.settings.kinds import whole

_MOST_SAMPLED_ROWS = 2048


class TrainingState:
    """The trainer, its envs, and what the loop keeps around them."""

    def __init__(
        self, envs: EnvOwner, roles: Roles, seed: int, ranks: Ranks, opponents: SelfPlay
    ) -> None:
        self.seed = seed
        self.trainer = trainer = Trainer(roles.policies, seed, ranks)
        self.opponents = opponents
        self.envs = envs
        envs.serve(trainer, opponents)
        self.steering = Steering(roles, ranks)
        self.easing = Easing(trainer)
        self.teaching = Teaching(trainer.groups[0], ranks)
        self.skipping = Skipping(ranks)
        self.blow_up_checks = {group: BlowUpCheck() for group in trainer.groups}
        self.absent_keys = AbsentKeys(roles.config, ranks)
        self.updated_with: float | None = None
        """The clip range of the update on the latest rollout. None until that is complete."""
        self._ratios: dict[str, Any] | None = None
        self._has_warned_of_schedule = False

    @property
    def is_taught(self) -> bool:
        """Whether the next update learns from a teacher."""
        return self.trainer.progress.steps < self.teaching.until

    def open_envs(self) -> Collector:
        progress, rank = self.trainer.progress, self.trainer.ranks.rank
        self.opponents.snapshot_if_due(progress.steps)
        return self.envs.open_training(self.seed, rank, progress.iteration)

    def snapshot(self) -> Snapshot:
        groups = {group: GroupSnapshot(group) for group in self.trainer.groups}
        callbacks = self.steering.snapshot()
        return Snapshot(groups, self.trainer.progress, callbacks)

    def restore(self, snapshot: Snapshot) -> None:
        for group in snapshot.groups.values():
            group.restore()
        self.trainer.progress = snapshot.progress
        self.steering.restore(snapshot.callbacks)
        self.skipping.numbers.clear()

    def plan(self, more_steps: int | None, total_steps: int | None) -> int:
        """Set the schedules' span from `learn`'s arguments, and give the step count to train to."""
        trainer, steps = self.trainer, self.trainer.progress.steps
        if total_steps is not None:
            trainer.total_steps = whole("total_steps", total_steps, lowest=1)
        elif more_steps is None and not trainer.total_steps:
            raise UsageError("there is no run to finish: pass the number of steps")
        goal = trainer.total_steps if more_steps is None else steps + whole("steps", more_steps)
        if goal > trainer.total_steps and total_steps is None:
            trainer.total_steps = goal
            if 0 < steps < goal:
                self._warn_of_schedule("jumps back up when learn adds steps: pass total_steps=")
        elif goal > max(trainer.total_steps, steps):
            self._warn_of_schedule(f"stays at its end after total_steps, {trainer.total_steps:,}")
        return goal

    def _warn_of_schedule(self, problem: str) -> None:
        config = self.trainer.policy.config
        moving = [name for name in Rates._fields if not isinstance(getattr(config, name), float)]
        if moving and not self._has_warned_of_schedule:
            self._has_warned_of_schedule = True
            warnings.warn(f"the schedule of {moving[0]} {problem}", stacklevel=4)

    def imitate(
        self, episodes: Any, epochs: int | None, learning_rate: float, warmup_steps: int | None
    ) -> Imitation:
        """Clone an expert. If anything interrupts that, the agent is as it was."""
        if len(self.trainer.groups) > 1:
            raise UsageError("demonstrations are for one policy: give the other groups to fixed")
        before = GroupSnapshot(self.trainer.groups[0])
        try:
            result = imitate(self.trainer, episodes, self.seed, epochs, learning_rate, warmup_steps)
        except BaseException:
            before.restore()
            raise
        self.easing.begin(result.warmup_steps)
        self.updated_with = None
        for player in self.envs.collector.players if self.envs.batch else ():
            player.renormalise()
        return result

    def save_state(self) -> dict[str, Any]:
        """Every rank must call this."""
        trainer, group = self.trainer, self.trainer.groups[0]
        self.opponents.snapshot_if_due(trainer.progress.steps)
        if self.updated_with and group.rollout.valid.any():
            self._ratios = _sample_ratios(group.policy, group.rollout, self.updated_with)
        groups = {
            each: each.save_state() | {"blow_up_check": check.save_state()}
            for each, check in self.blow_up_checks.items()
        }
        return {
            "progress": trainer.progress._asdict() | {"planned_steps": trainer.total_steps},
            **by_group(groups),
            **self.steering.save_state(),
            "warmup_until": self.easing.warmup_until,
            **self.teaching.save_state(),
            **self.opponents.save_state(),
            **self.envs.save_state(),
            "last_update": self._ratios,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        trainer, saved = self.trainer, group_states(state)
        counts = state["progress"]
        for name, count in counts.items():
            if not 0 <= count < 2**64:
                raise ValueError(f"its count of {name} is out of range")
        trainer.total_steps = counts["planned_steps"]
        trainer.progress = Progress(*(counts[name] for name in Progress._fields))
        for group, check in self.blow_up_checks.items():
            group.load_state(own := saved.get(group.name, state))
            if own.get("blow_up_check"):
                check.load_state(own["blow_up_check"])
        self.steering.load_state(state)
        self.easing.warmup_until = int(state.get("warmup_until", 0))
        self.teaching.load_state(state)
        self.opponents.load_state(state)
        self.envs.load_state(state)
        self._ratios = state["last_update"]


def _sample_ratios(policy: Policy, rollout: Rollout, clip_range: float) -> dict[str, Any]:
    """For the report: some rows' log-ratios after the update, and advantages as the loss saw."""
    rows, valid = rollout.rows, np.flatnonzero(rollout.valid)
    stride, advantages = math.ceil(len(valid) / _MOST_SAMPLED_ROWS), rows.advantages[valid][None]
    if policy.config.normalize_advantage is True:
        standardise_advantages(advantages, np.array([[0, len(valid)]]), ALONE)
    chosen = valid[::stride]
    return {
        "log_ratios": _log_probs_now(policy, rollout, chosen) - rows.log_probs[chosen],
        "advantages": advantages[0, ::stride],
        "clip_range": clip_range,
    }


def _log_probs_now(policy: Policy, rollout: Rollout, chosen: Array) -> Array:
    names = "inputs", "actions", "masks", "starts"
    if policy.memory_size:
        decisions = [getattr(rollout, name)[: rollout.depth] for name in names]
        memory = rollout.memories[0]
    else:
        # Rows are independent, so any will do as a step: as many as an update holds at a time.
        width = min(len(chosen), max(policy.config.minibatch_size(rollout.n_envs), 256))
        grid = np.resize(chosen, (math.ceil(len(chosen) / width), width))
        decisions = [getattr(rollout.rows, name)[grid] for name in names]
        memory, chosen = np.zeros((width, 0)), np.arange(len(chosen))
    inputs, actions, masks, starts = decisions
    log_probs: Array = policy.assess(inputs, actions, masks, starts, memory).ravel()[chosen]
    return log_probs
