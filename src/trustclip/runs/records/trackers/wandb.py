"""The tracker for Weights & Biases."""

import os
import re
import uuid

from trustclip.runs.records.trackers.base import Tracker


class Wandb(Tracker):
    """Copies a run to a run of Weights & Biases."""

    setting = "wandb"

    @staticmethod
    def launchers_record() -> str | None:
        import wandb

        return wandb.run.id if wandb.run else os.environ.get("WANDB_RUN_ID")

    def _open(self, record_id: str | None) -> str:
        import wandb

        record_id = record_id or uuid.uuid4().hex[:12]
        self._is_borrowed = bool(wandb.run) and wandb.run.id == record_id
        if self._is_borrowed:
            self._run = wandb.run
        else:
            # These arguments would override the client's variables.
            self._run = wandb.init(
                project=self._project,
                id=record_id,
                resume="allow",
                name=None if record_id == self.launchers_record() else self._own_name(),
                group=os.environ.get("WANDB_RUN_GROUP") or self._group,
                dir=os.environ.get("WANDB_DIR") or self._folder,
                reinit="create_new",  # leaves the user's open run alone
            )
        self._run.config.update(self._config, allow_val_change=True)
        self._defined = {"steps"}
        return record_id

    def _own_name(self) -> str:
        """Seeds keep their names, which tell them apart."""
        return self._name if self._group else os.environ.get("WANDB_NAME") or self._name

    def _send(self, row: dict[str, float], steps: int) -> None:
        # Its own step may never go back, as ours does when a run resumes from an older checkpoint.
        # Name by name, since the user's own metrics in a borrowed record keep their axis.
        for name in row.keys() - self._defined:
            pattern = re.sub(r"\*.*", "*", name)  # W&B allows a star only at the end
            self._run.define_metric(pattern, step_metric="steps")
            self._defined.add(name)
        self._run.log(row | {"steps": steps})

    def _close(self, failed: bool) -> None:
        if not self._is_borrowed:
            self._run.finish(exit_code=int(failed))
