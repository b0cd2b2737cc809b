"""Trains one agent in a run folder. Whatever ends that, the last finished iteration is saved."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trustclip.checkpoints.files import BEST, GOOD, LAST, read_checkpoint
from trustclip.diagnosis.health import findings
from trustclip.errors import UsageError
from trustclip.ppo.ranks import Ranks
from trustclip.runs.agents import UserObjects, changes_rate, new_agent, resumed_agent
from trustclip.runs.loop import RunLoop, Status
from trustclip.runs.records.checkpoints import where_to_resume
from trustclip.runs.records.folder import claimed
from trustclip.runs.records.logs import has_rows, read_metrics
from trustclip.runs.records.progress import Progress
from trustclip.runs.signals import StopSignals
from trustclip.runs.starts import begin_run_of, clone
from trustclip.settings.config import RunConfig


class Outcome(NamedTuple):
    """How a run ended."""

    status: Status
    eval_return: float | None
    """From the evaluation after the last iteration, if there was one."""
    summary: str
    signalled: bool = False
    """A signal may come in the last iteration, and must still stop whatever would follow."""
    findings: dict[str, str] = {}  # noqa: RUF012


class Training:
    """Starts or resumes a run, and sees its loop to the end. Every rank has one."""

    def __init__(
        self,
        folder: Path,
        config: RunConfig,
        objects: UserObjects,
        ranks: Ranks,
        progress: Progress,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self.folder = folder.absolute()  # a simulator may change the working directory
        self.config = config
        self.objects = objects
        self.ranks = ranks
        self._progress = progress
        self._should_stop = should_stop
        self._signals = StopSignals()
        self._stack = contextlib.ExitStack()

    def run(self, new: bool) -> Outcome:
        """Train to the end: from the start, or from the folder's last checkpoint."""
        with self._stack as stack:
            stack.enter_context(self._signals)
            stack.enter_context(self._progress.following(self.config.n_timesteps))
            loop = self._start() if new else self._resume()
            try:
                if loop.status is None:
                    loop.run()
                status = loop.status or "interrupted"
                loop.checkpoints.save()
                self.agent.close()
            except BaseException as error:
                # Save with the envs' state if they can give it, and only then close them.
                loop.checkpoints.save_after(error)
                with contextlib.suppress(Exception):  # the first error is the one to show
                    self.agent.close()
                if loop.checkpoints.is_behind or not isinstance(error, KeyboardInterrupt):
                    raise
                status = "interrupted"
        found = {}
        if status in ("finished", "stopped") and loop.has_log and has_rows(self.folder):
            config = self.config.replace(**dict(self.agent.config))  # a callback may change it
            found = findings(read_metrics(self.folder), config, self.agent.core.policy.codec.parts)
        score = None if loop.score is None or math.isnan(loop.score) else loop.score
        return Outcome(status, score, loop.summary(status), self._signals.received, found)

    def _start(self) -> RunLoop:
        # Building the agent checks the env and the settings, before any file is written.
        self._make_agent()
        self.config = self.config.replace(**dict(self.agent.config))
        if self.ranks.rank == 0:
            self._stack.enter_context(claimed(self.folder))
            self.config = begin_run_of(self.agent, self.folder, self.config, self.objects, None)
        return self._loop_from(None)

    def _resume(self) -> RunLoop:
        if self.ranks.rank == 0:
            self._stack.enter_context(claimed(self.folder))
        if (self.folder / LAST).exists():
            return self._load_agent()
        if (self.folder / BEST).exists() or has_rows(self.folder):
            spare = BEST if (self.folder / BEST).exists() else GOOD
            raise UsageError(
                f"{self.folder} has no {LAST}; to go on from {spare}, copy it to that name"
            )
        self._make_agent()
        return self._loop_from(None)

    def _make_agent(self) -> None:
        self.agent = new_agent(self.config, self.objects, self.ranks)
        with self._signals.at_once() if self.config.demonstrations else contextlib.nullcontext():
            if cloned := clone(self.agent, self.config):
                self._progress.say(str(cloned))

    def _load_agent(self) -> RunLoop:
        last = read_checkpoint(self.folder / LAST)
        has_new_rate = changes_rate(last, self.config)
        name, state = where_to_resume(self.folder, last, has_new_rate, self.ranks.size)
        self.agent = resumed_agent(self.folder / name, state, self.config, self.objects, self.ranks)
        loop = self._loop_from(state)
        if name != LAST:
            loop.checkpoints.go_back(last, name)
            self._progress.say(f"going back to {name}, at {self.agent.steps:,} steps")
        return loop

    def _loop_from(self, saved: dict[str, Any] | None) -> RunLoop:
        config, objects = self.config, self.objects
        loop = RunLoop(
            self.agent,
            self.folder,
            config,
            objects,
            self._progress,
            self._signals,
            self._should_stop,
            self._stack,
            saved or {},
        )
        # A fine-tune has to beat the agent that it starts from.
        if saved is None and (config.start_from or objects.start or config.demonstrations):
            loop.evaluation_due = config.eval_episodes > 0
        return loop
