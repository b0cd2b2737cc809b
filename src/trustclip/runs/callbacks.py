"""A run's callbacks and trackers, and what its checkpoints say of them."""

import contextlib
from pathlib import Path
from typing import Any

from trustclip.agent.ppo import PPO
from trustclip.errors import UsageError, printable
from trustclip.loop.callbacks.base import CallbackLike, Callbacks
from trustclip.loop.callbacks.hooks import Hooks
from trustclip.runs.records.trackers import trackers_of
from trustclip.settings.config import RunConfig


class RunCallbacks:
    def __init__(
        self,
        given: CallbackLike | None,
        agent: PPO,
        folder: Path,
        config: RunConfig,
        saved: dict[str, Any],
    ) -> None:
        """`saved` is the checkpoint that the run was resumed from, or empty."""
        self.given, trainer = Callbacks.of(given), agent.core.trainer
        self._trackers = trackers_of(folder, config) if trainer.ranks.rank == 0 else []
        self.hooks = Hooks(
            self.given.objects, trainer, agent.core.source, agent, folder, self._trackers
        )
        self._names = [type(each).__name__ for each in self.given.objects]
        self._are_missing = bool(saved.get("callback_names")) and not self._names and given != []
        if self._are_missing:
            self._names = list(saved["callback_names"])
        self.iteration_is_due = bool(saved.get("unfinished"))
        """An update has been made, and its `on_iteration` has not been called yet."""
        if self.iteration_is_due:
            self.hooks.load_unfinished(saved["unfinished"])

    def refuse_if_missing(self) -> None:
        """Without its curriculum or its bonus, a run would go on with another task unnoticed."""
        if self._are_missing:
            raise UsageError(
                f"this run had the callback {printable(', '.join(map(str, self._names)))}, which "
                "no file can hold: in Python, use Run(folder).resume(callback=...). To go on "
                "without it, give callback=[], or --no-callback"
            )

    def start(self, stack: contextlib.ExitStack) -> None:
        for tracker in self._trackers:
            stack.enter_context(tracker)
        self.hooks.on_start()

    def save_state(self) -> dict[str, Any]:
        unfinished = self.hooks.save_unfinished() if self.iteration_is_due else None
        return {"callback_names": self._names, "unfinished": unfinished}
