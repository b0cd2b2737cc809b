"""Which of a run's checkpoints are kept: the last, the best, and a good one to go back to."""

import contextlib
import math
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from trustclip.agent.core import Core
from trustclip.checkpoints.files import (
    BEST,
    GOOD,
    LAST,
    read_checkpoint,
    write_atomically,
    write_checkpoint,
)
from trustclip.errors import UsageError

# Copies of the last checkpoint, made before it is replaced by one that lacks something of it.
BLOWN_UP, EXACT = "blown-up.safetensors", "exact.safetensors"
_MOST_SECONDS_UNSAVED = 300
# With three to an env, most episodes of a window began after the weights that it vouches for.
_FEWEST_EPISODES, _EPISODES_PER_ENV = 20, 3
# A restore point has none of these, so its episodes, opponents and adapted rate start afresh.
_NOT_RESTORED: dict[str, Any] = {
    "adapted_rate": None,
    "blow_up_check": None,
    "ranks": [],
    "replay_with_ranks": None,
    "snapshots": {"taken": 0, "kept": []},
    "last_update": None,
    "eval_return": None,
    "evaluation_due": False,
    "unfinished": None,
}


Weights = Callable[[], dict[str, Any]]
"""Gives a restore point's part of a checkpoint. Most are dropped before anyone asks."""


class GoodWeights:
    """Picks weights to go back to, by the training episodes that came after them.

    Those of a window vouch for the weights at its start if their median return equals the record
    or beats it. This needs no evaluation, and a few wild rewards do not sway it.
    """

    def __init__(
        self,
        core: Core,
        record: float | None = None,
        blew_up: bool = False,
        level: float | None = None,
        window: dict[str, Any] | None = None,
    ) -> None:
        """The arguments after `core` come from `save_state` and `save_window`."""
        self._core, self.record, self.blew_up = core, record, blew_up
        self._level = record if level is None else level
        """The median of the latest window before any blow-up."""
        self.unwritten: Weights | None = None
        self._candidate: Weights | None = None
        n_envs = core.policy.config.n_envs * core.policy.rows_per_env
        self._window = max(_FEWEST_EPISODES, _EPISODES_PER_ENV * n_envs)
        self._returns, self._n_since_candidate = deque[float](maxlen=self._window), 0
        if window:
            self._returns.extend(window["returns"].tolist())
            self._n_since_candidate = window["episodes"]
            self._candidate = window["candidate"] and window["candidate"].copy

    def save_state(self) -> dict[str, Any]:
        return {"record": self.record, "blew_up": self.blew_up, "level": self._level}

    def save_window(self) -> dict[str, Any]:
        """The window that is under way, so that stopping a run changes no choice."""
        return {
            "returns": np.array(self._returns),
            "episodes": self._n_since_candidate,
            "candidate": self._candidate and self._candidate(),
        }

    def follow_iteration(self) -> None:
        trainer = self._core.trainer
        episodes = trainer.envs.collector.episodes
        # What a game pays against itself says nothing, so there every window is a tie.
        is_contest = self._core.self_play.is_zero_sum
        self._returns.extend(
            0.0 if is_contest else each.score for each in episodes[-self._window :]
        )
        self._n_since_candidate += len(episodes)
        self._candidate = self._candidate or trainer.restore_point.save_state
        if trainer.blow_up_check.blew_up:
            # The update before may have done harm too, so it counts only if no window has ended.
            if self.record is None and not self.blew_up:
                self._judge(trainer.restore_point.save_state)
            self.blew_up = True
        elif self._n_since_candidate >= self._window:
            self._judge(self._candidate)
        else:
            return
        self._candidate, self._n_since_candidate = None, 0

    def forget_episodes(self) -> None:
        """The task has changed, so its returns cannot be held against the record."""
        self._returns.clear()
        self._candidate, self._n_since_candidate = None, 0
        self.record = self._level = None

    def _judge(self, weights: Weights) -> None:
        if not self._returns:  # the first blow-up came before any episode had ended
            self.unwritten = weights
            return
        score = statistics.median(self._returns)
        if self.blew_up and self._has_recovered(score):
            self.blew_up = False
        if not self.blew_up or self._level is None:
            self._level = score
        if not self.blew_up and (self.record is None or score >= self.record):
            self.unwritten, self.record = weights, score
        elif self.record is None:
            self.record = score

    def _has_recovered(self, score: float) -> bool:
        """Ruined weights can tie with earlier ones too, but they no longer learn."""
        if self.record is None or self._level is None:
            return False
        has_settled = self._core.trainer.blow_up_check.has_settled
        return score > self.record or (score >= self._level and has_settled)


class Keeper:
    """Writes a run's checkpoints. Every rank has one, and only that of rank 0 touches the disk."""

    def __init__(self, folder: Path, core: Core, saved: dict[str, Any] | None = None) -> None:
        """`saved` is the checkpoint that the run was resumed from."""
        self._folder, self._core = folder, core
        self._writes = core.trainer.ranks.rank == 0
        self._saved_at, self._saved_steps = time.monotonic(), None
        self._failed_at_steps: int | None = None
        self._went_back_from_steps: int | None = None
        self._replay_with_ranks: int | None = None
        self.best_score, self.good = -math.inf, GoodWeights(core)
        if saved is None:
            return
        self._saved_steps = saved["progress"]["steps"]
        if best := _read_spare(folder / BEST):
            self.best_score = _number(best.get("eval_return"), -math.inf)
        if self._writes and _read_spare(folder / GOOD) and "good" in saved:
            self.good = GoodWeights(core, **saved["good"])

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._saved_at + _MOST_SECONDS_UNSAVED

    @property
    def has_present_weights(self) -> bool:
        return self._saved_steps == self._core.trainer.progress.steps

    @property
    def disk_refused(self) -> bool:
        """Whether the present weights have met a fault of the disk, not of the envs."""
        return self._failed_at_steps == self._core.trainer.progress.steps

    def save(self, extras: dict[str, Any], is_best: bool = False) -> None:
        """Every rank must call this. `extras` are the run's own keys of the checkpoint."""
        steps, good = self._core.trainer.progress.steps, self.good
        state = self._core.state() | extras
        state["good"] = good.save_state()
        state["replay_with_ranks"] = self._replay_with_ranks
        self._saved_at = time.monotonic()
        if self._writes:
            try:
                self._write_good(state)  # before the last one, which may be all that is good yet
                if is_best:
                    write_checkpoint(self._folder / BEST, state)
                with_window = state["good"] | {"window": good.save_window()}
                write_checkpoint(self._folder / LAST, state | {"good": with_window})
            except OSError:
                self._failed_at_steps = steps
                raise
        self._saved_steps = steps

    def go_back(self, last: dict[str, Any], name: str) -> None:
        """Before the checkpoint `name` takes the place of the `last` one."""
        self._went_back_from_steps = last["progress"]["steps"]
        if name == GOOD:
            self._copy_last(BLOWN_UP)

    def keep_exact(self) -> None:
        """Before a checkpoint without the envs' state takes the place of one that has it.

        A rank's death is seldom the run's own doing, so `resume` does the lost iterations again.
        If they end at the same step twice, it is, and `resume` goes past it with new episodes.
        """
        n_ranks, steps = self._core.trainer.ranks.size, self._core.trainer.progress.steps
        with contextlib.suppress(OSError, UsageError):  # the newer weights matter more
            if self._writes and _resumes_exactly(read_checkpoint(self._folder), n_ranks):
                self._copy_last(EXACT)
                if n_ranks > 1 and steps != self._went_back_from_steps:
                    self._replay_with_ranks = n_ranks

    def _copy_last(self, name: str) -> None:
        if self._writes:
            write_atomically(self._folder / name, (self._folder / LAST).read_bytes())

    def _write_good(self, state: dict[str, Any]) -> None:
        good, point = self.good, self.good.unwritten
        if good.record is None and not good.blew_up:  # too few episodes have ended to say more
            point = self._core.trainer.present().save_state
        if point is None:
            return
        own = point() | {"good": {"record": good.record}}
        own["progress"] = state["progress"] | own["progress"]
        try:
            write_checkpoint(self._folder / GOOD, state | _NOT_RESTORED | own)
            good.unwritten = None
        except PermissionError as error:  # a reader on Windows must not cost the last one too
            warnings.warn(f"a checkpoint was skipped, and training goes on: {error}", stacklevel=1)


def where_to_resume(
    folder: Path, last: dict[str, Any], has_new_rate: bool, n_ranks: int
) -> tuple[str, dict[str, Any]]:
    """The name and the state of the checkpoint that a run goes on from."""
    if has_new_rate and last.get("good", {}).get("blew_up"):
        return GOOD, read_checkpoint(folder / GOOD)
    if last.get("replay_with_ranks") == n_ranks and (exact := _read_spare(folder / EXACT)):
        return EXACT, exact
    return LAST, last


def _resumes_exactly(state: dict[str, Any], n_ranks: int) -> bool:
    if not state["progress"]["steps"]:  # one process gains nothing over a new run
        return n_ranks > 1
    batches = [rank["envs"] for rank in state["ranks"]]
    return len(batches) == n_ranks and all(each and each["envs"] is not None for each in batches)


def _read_spare(path: Path) -> dict[str, Any] | None:
    """A run can go on without it, and writes it anew."""
    try:
        return read_checkpoint(path) if path.exists() else None
    except UsageError as error:
        warnings.warn(f"{error}. It will be replaced", stacklevel=1)
        return None


def _number(value: Any, otherwise: float) -> float:
    return value if isinstance(value, int | float) and not math.isnan(value) else otherwise
