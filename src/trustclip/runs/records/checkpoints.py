"""Writes a run's checkpoints: the last, the best, and a good one to go back to."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trustclip.agent.core import Core
from trustclip.checkpoints.files import (
    BEST,
    GOOD,
    LAST,
    encode_checkpoint,
    newest,
    read_checkpoint,
    write_atomically,
)
from trustclip.errors import UsageError
from trustclip.runs.records.folder import keep_checkpoint
from trustclip.runs.records.good_weights import GoodWeights
from trustclip.runs.records.held_files import write_even_if_held

# Copies of the last checkpoint, made before it is replaced by one that lacks something of it.
BLOWN_UP, EXACT = "blown-up.safetensors", "exact.safetensors"
_MOST_SECONDS_UNSAVED = 300
# A snapshot has none of these, so its episodes and opponents start afresh.
_NOT_IN_A_SNAPSHOT: dict[str, Any] = {
    "blow_up_check": None,
    "ranks": [],
    "replay_with_ranks": None,
    "snapshots": {"taken": 0, "kept": []},
    "last_update": None,
    "eval_return": None,
    "evaluation_due": False,
    "unfinished": None,
}


class CheckpointWriter:
    """Writes a run's checkpoints. Every rank saves, and only rank 0 touches the disk."""

    def __init__(
        self,
        folder: Path,
        core: Core,
        saved: dict[str, Any],
        run_state: Callable[[], dict[str, Any]],
        opponent: str | None,
    ) -> None:
        """`saved` is the checkpoint that the run goes on from, or empty."""
        self._folder = folder
        self._core = core
        self._run_state = run_state
        self._writes = core.trainer.ranks.rank == 0
        self.is_behind = not saved
        """Whether the last checkpoint lacks something that has happened."""
        self._saved_at = time.monotonic()
        self._saved_steps = saved["progress"]["steps"] if saved else None
        self._failed_at_steps: int | None = None
        self._went_back_from_steps: int | None = None
        self._replay_with_ranks: int | None = None
        self.best_score = -math.inf
        self._best_opponent = opponent
        self.good = GoodWeights(core)
        if saved and (best := _read_spare(folder / BEST)):
            self.best_score = _number(best.get("eval_return"), -math.inf)
            self._best_opponent = best.get("eval_opponent", opponent)
        if saved and self._writes and _read_spare(folder / GOOD) and "good" in saved:
            self.good = GoodWeights(core, **saved["good"])

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._saved_at + _MOST_SECONDS_UNSAVED

    def save(self, is_best: bool = False) -> None:
        """Bring the last checkpoint up to date."""
        if not self.is_behind:
            return
        steps, good = self._core.trainer.progress.steps, self.good
        state = self._run_state() | self._core.state()
        state["good"] = good.save_state()
        state["replay_with_ranks"] = self._replay_with_ranks
        self._saved_at = time.monotonic()
        if self._writes:
            try:
                self._write_good(state)  # before the last one, which may be all that is good yet
                if is_best:
                    self._write(BEST, state | {"eval_opponent": self._best_opponent})
                with_window = state["good"] | {"window": good.save_window()}
                self._write(LAST, state | {"good": with_window})
            except OSError:
                self._failed_at_steps = steps
                raise
        self._saved_steps = steps
        self.is_behind = False

    def _write(self, name: str, state: dict[str, Any]) -> None:
        path = self._folder / name
        write_even_if_held(path, encode_checkpoint(path, state))

    def save_and_keep(self, how_many: int | None) -> None:
        """Save, and add the checkpoint to that many of the latest."""
        self.save()
        if how_many and self._writes:
            keep_checkpoint(self._folder, self._core.trainer.progress.steps, how_many)

    def add_score(self, score: float, opponent: str | None) -> None:
        """Take note of an evaluation. The best so far is saved at once.

        Training may find out late that a game is a contest. Scores from before that do not compare.
        """
        self.is_behind = True
        if opponent != self._best_opponent:
            self.best_score, self._best_opponent = -math.inf, opponent
        if score > self.best_score:
            self.save(is_best=True)
            self.best_score = score

    def save_after(self, error: BaseException) -> None:
        """Save what can be saved once `error` has ended training. The envs are not asked again."""
        envs, trainer = self._core.training.envs, self._core.trainer
        # Other ranks may be gone, or waiting somewhere else.
        failure = self._try_to_save() if trainer.ranks.size == 1 and not envs.is_broken else None
        envs.mark_broken()
        # A checkpoint without the envs' state replaces a whole one only to save newer weights,
        # and only if it was the envs that failed, not the disk.
        if self._saved_steps == trainer.progress.steps:
            self.is_behind = False
        elif self._failed_at_steps != trainer.progress.steps:
            self._keep_exact()
            failure = self._try_to_save()
        if self.is_behind and failure and str(failure) != str(error):
            error.add_note(f"The last iterations could not be saved: {failure}")

    def _try_to_save(self) -> BaseException | None:
        try:
            self.save()
        except (Exception, KeyboardInterrupt) as failure:
            return failure
        return None

    def go_back(self, last: dict[str, Any], name: str) -> None:
        """Call this before the checkpoint `name` takes the place of the `last` one."""
        self._went_back_from_steps = last["progress"]["steps"]
        self.is_behind = True
        if name == GOOD:
            self._copy_last(BLOWN_UP)

    def _keep_exact(self) -> None:
        """Copy the last checkpoint, if it has the envs' state, before one without replaces it.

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
            write_atomically(self._folder / name, newest(self._folder / LAST).read_bytes())

    def _write_good(self, state: dict[str, Any]) -> None:
        good, weights = self.good, self.good.unwritten
        if good.record is None and not good.blew_up:  # too few episodes have ended to say more
            weights = self._core.training.snapshot().save_state
        if weights is None:
            return
        own = weights() | {"good": {"record": good.record}}
        own["progress"] = state["progress"] | own["progress"]
        self._write(GOOD, state | _NOT_IN_A_SNAPSHOT | own)
        good.unwritten = None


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
