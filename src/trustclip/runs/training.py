"""Trains one agent in a run folder. Whatever ends that, the last finished iteration is saved."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from trustclip.agent.evaluation import RATES, Evaluation
from trustclip.checkpoints.files import BEST, GOOD, LAST, read_checkpoint
from trustclip.diagnosis.health import findings
from trustclip.envs.stepping.episodes import return_key
from trustclip.errors import UsageError, printable
from trustclip.ppo.ranks import Ranks
from trustclip.runs.agents import UserObjects, changes_rate, new_agent, resumed_agent
from trustclip.runs.callbacks import RunCallbacks
from trustclip.runs.evaluations import (
    opponent_of,
    play,
    score_of_training,
    shown_info,
    steps_between_evaluations,
    takes_training_envs,
    would_disturb_training,
)
from trustclip.runs.records.folder import claimed, keep_checkpoint, read_config, write_config
from trustclip.runs.records.keeping import Keeper, where_to_resume
from trustclip.runs.records.logs import MetricsLog, evaluation_columns, has_rows, read_metrics
from trustclip.runs.records.progress import Progress, describe_info
from trustclip.runs.signals import StopSignals
from trustclip.runs.starts import begin_run_of, clone
from trustclip.settings.config import RunConfig

_AFTER_DIVERGING = "To go on from good weights, resume the run with a lower --learning-rate."

Status = Literal["finished", "reached its target", "stopped", "interrupted"]


class Outcome(NamedTuple):
    status: Status
    eval_return: float | None
    """From the evaluation after the last iteration, if there was one."""
    summary: str
    signalled: bool = False
    """A signal may come in the last iteration, and must still stop whatever would follow."""
    findings: dict[str, str] = {}  # noqa: RUF012


class Training:
    """Trains until the run ends or stops. Every rank has one; only rank 0 evaluates and writes."""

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
        self.config, self.objects, self.ranks = config, objects, ranks
        self._progress, self._should_stop, self._signals = progress, should_stop, StopSignals()
        self._log: MetricsLog | None = None
        self._score: float | None = None
        """The mean return of the evaluation after the latest iteration."""
        self._basis = ""
        """What that rests on, in words."""
        self._info: dict[str, float] = {}
        self._scores_training = False
        """Whether training's own returns stand in for evaluations."""
        self._saved: dict[str, Any] = {}
        """What the checkpoint that the run was resumed from says of its callbacks."""
        self._evaluation_due = self._unsaved = False

    def run(self, new: bool) -> Outcome:
        """Train to the end: from the start, or from the folder's last checkpoint."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._signals)
            stack.enter_context(self._progress.following(self.config.n_timesteps))
            if new:
                self._start(stack)
            else:
                self._resume(stack)
            self._callbacks = RunCallbacks(
                self.objects.callback, self.agent, self.folder, self.config, self._saved
            )
            try:
                status = self._ending() or self._train(stack)
                self._save_if_needed()
                self.agent.close()
            except BaseException as error:
                self._rescue(error)
                if self._unsaved or not isinstance(error, KeyboardInterrupt):
                    raise
                status = "interrupted"
        found = {}
        if status in ("finished", "stopped") and self._log and has_rows(self.folder):
            config = self.config.replace(**dict(self.agent.config))  # a callback may change it
            found = findings(read_metrics(self.folder), config, self.agent.core.policy.codec.parts)
        score = None if self._score is None or math.isnan(self._score) else self._score
        return Outcome(status, score, self._summary(status), self._signals.received, found)

    def _summary(self, status: Status) -> str:
        summary = f"{status} at {self.agent.steps:,} steps"
        if self._score is None:
            if status == "finished" and self._scores_training:
                summary += ", with no score: not every env has finished a sound episode"
            return summary
        summary += f": mean return {self._score:.2f} {self._basis}"
        summary += " against random moves" if opponent_of(self.agent, self.config) else ""
        summary += describe_info(self._info)
        best = self._keeper.best_score
        if math.isfinite(best) and not round(self._score, 2) >= round(best, 2):
            summary += f"; an earlier evaluation was better, at {best:.2f}: that agent is {BEST}"
        return summary

    def _start(self, stack: contextlib.ExitStack) -> None:
        # Building the agent checks the env and the settings, before any file is written.
        self._make_agent()
        self.config = self.config.replace(**dict(self.agent.config))
        if self.ranks.rank == 0:
            stack.enter_context(claimed(self.folder))
            self.config = begin_run_of(self.agent, self.folder, self.config, self.objects, None)

    def _resume(self, stack: contextlib.ExitStack) -> None:
        if self.ranks.rank == 0:
            stack.enter_context(claimed(self.folder))
        if (self.folder / LAST).exists():
            self._load_agent()
        elif (self.folder / BEST).exists() or has_rows(self.folder):
            spare = BEST if (self.folder / BEST).exists() else GOOD
            raise UsageError(
                f"{self.folder} has no {LAST}; to go on from {spare}, copy it to that name"
            )
        else:
            self._make_agent()

    def _make_agent(self) -> None:
        self.agent, self._unsaved = new_agent(self.config, self.objects, self.ranks), True
        with self._signals.at_once() if self.config.demonstrations else contextlib.nullcontext():
            if cloned := clone(self.agent, self.config):
                self._progress.say(str(cloned))
        self._keeper = Keeper(self.folder, self.agent.core)
        # A fine-tune has to beat the agent that it starts from.
        is_fine_tune = self.config.start_from or self.objects.start or cloned
        self._evaluation_due = bool(is_fine_tune and self.config.eval_episodes)

    def _load_agent(self) -> None:
        last = read_checkpoint(self.folder / LAST)
        has_new_rate = changes_rate(last, self.config)
        name, state = where_to_resume(self.folder, last, has_new_rate, self.ranks.size)
        self.agent = resumed_agent(self.folder / name, state, self.config, self.objects, self.ranks)
        self._keeper = Keeper(self.folder, self.agent.core, state)
        self._score = state.get("eval_return")
        usual = f"over {self.config.eval_episodes} episodes"
        self._basis = printable(str(state.get("eval_basis") or usual))
        self._saved = {name: state.get(name) for name in ("callback_names", "unfinished")}
        self._evaluation_due = bool(state.get("evaluation_due") and self.config.eval_episodes)
        if name != LAST:
            self._keeper.go_back(last, name)
            self._unsaved = True
            self._progress.say(f"going back to {name}, at {self.agent.steps:,} steps")

    def _ending(self) -> Status | None:
        target = self.config.target_return
        score = self._score if self.agent.steps else None  # a fine-tune trains at least once
        if score is not None and target is not None and score >= target:
            return "reached its target"
        is_due = self._evaluation_due or self._callbacks.iteration_is_due
        return "finished" if self.agent.steps >= self.config.n_timesteps and not is_due else None

    def _train(self, stack: contextlib.ExitStack) -> Status:
        config, trainer = self.config, self.agent.core.trainer
        config.require_schedules()
        self._callbacks.refuse_if_missing()
        seating = self.agent.core.policy.seating
        self.agent.core.env.join_run(config.env_modules)
        trainer.schedule.total_steps = config.n_timesteps
        self._save_if_needed()
        if self.ranks.rank == 0:
            if read_config(self.folder, allow_import=True).stored() != config.stored():
                write_config(self.folder, config)
            self._log = stack.enter_context(
                MetricsLog(
                    self.folder,
                    trainer.progress.iteration,
                    [*config.info_keys, *map(return_key, seating.agents if seating else ())],
                    config.tensorboard,
                    RATES if self.agent.core.plays_a_game else (),
                )
            )
        self._callbacks.start(stack)
        self._scores_training = would_disturb_training(self.agent, config, self.objects.eval_env)
        self._finish_iteration()
        status = self._status(False, *self._agreed(self._callbacks.hooks.stops))
        while status is None:
            status = self._iterate()
        self._add_to_log(self._callbacks.hooks.on_end())
        self._unsaved |= bool(self._callbacks.given.objects)
        return status

    def _iterate(self) -> Status | None:
        """One iteration, and what follows it. Gives the reason to end, if there is one."""
        config, before = self.config, self.agent.steps
        try:
            metrics = self._callbacks.hooks.iterate()
        except FloatingPointError as error:
            error.add_note(_AFTER_DIVERGING)
            raise

        def passed(interval: int | None) -> bool:
            return interval is not None and metrics.steps // interval > before // interval

        if opponent_of(self.agent, config) and config.eval_episodes:
            self._progress.rates = self._progress.rates or {}
        self._score, self._unsaved, self._callbacks.iteration_is_due = None, True, True
        self._evaluation_due = config.eval_episodes > 0 and (
            metrics.steps >= config.n_timesteps
            or passed(steps_between_evaluations(self.agent, config))
        )
        if self._log:
            self._log.append(metrics)
        self._progress.show(metrics)
        self._keeper.good.follow_iteration()
        self._finish_iteration()
        if passed(config.checkpoint_every):
            with self._skippable():
                self._save_if_needed()
                if config.keep_checkpoints and self.ranks.rank == 0:
                    keep_checkpoint(self.folder, metrics.steps, config.keep_checkpoints)
        if self._score is not None:
            metrics.eval_return = self._score

        # A signal, the clock or a callback may speak to only one rank: all must agree.
        interrupted, stopped, overdue = self._agreed(
            self._signals.received or self._progress.reader_left or self._should_stop(),
            self._callbacks.given.functions_stop(metrics) or self._callbacks.hooks.stops,
            self._keeper.is_overdue,
        )
        if overdue:
            with self._skippable():
                self._save_if_needed()
        return self._status(interrupted, stopped)

    def _status(self, interrupted: float, stopped: float) -> Status | None:
        if interrupted or self._evaluation_due:
            return self._ending() or "interrupted"
        return self._ending() or ("stopped" if stopped else None)

    def _agreed(self, *values: float) -> list[float]:
        sums = np.array(values, float)
        self.ranks.add_up(sums)
        return list(sums.tolist())

    def _finish_iteration(self) -> None:
        """The evaluation and `on_iteration`. What is cut short stays due, for a resumed run."""
        evaluation: Evaluation | None = None
        callbacks = self._callbacks
        if self._evaluation_due and self._scores_training:
            evaluation = score_of_training(self.agent)
            self._evaluation_due = evaluation is not None
        elif self._evaluation_due and (evaluation := self._evaluate()) is None:
            return
        if evaluation:
            self._report(evaluation)
        if callbacks.iteration_is_due:
            self._add_to_log(callbacks.hooks.on_iteration(evaluation))
            callbacks.iteration_is_due, self._unsaved = False, True
        if callbacks.hooks.take_forgetting():
            self._keeper.good.forget_episodes()
        if evaluation is None:
            return
        self._score, self._evaluation_due, self._unsaved = evaluation.mean_return, False, True
        if self._score > self._keeper.best_score:
            with self._skippable():
                self._save(is_best=True)
                self._keeper.best_score = self._score

    def _evaluate(self) -> Evaluation | None:
        steps, config = self.agent.steps, self.config
        evaluation: Evaluation | None = None
        with self._skippable():
            self._save_if_needed()  # an evaluation's envs can crash too
        # Some simulators serve one client at a time. But callbacks may still want the envs.
        if not (0 < steps < config.n_timesteps or self._callbacks.given.objects):
            self.agent.close()
        elif takes_training_envs(self.agent, self.objects.eval_env):
            self.agent.core.close_envs()  # rank 0 cannot do that alone
        if self.ranks.rank == 0:
            evaluation = play(self.agent, config, self.objects.eval_env, self._signals)
        evaluations: list[Evaluation | None] = self.ranks.gather(evaluation)
        return evaluations[0]

    def _report(self, evaluation: Evaluation) -> None:
        self._add_to_log(evaluation_columns(evaluation))
        self._basis, self._info = evaluation.basis, shown_info(evaluation)
        self._progress.rates = evaluation.rates or None
        if (steps := self.agent.steps) < self.config.n_timesteps:
            figures = f"{evaluation.mean_return:.2f}"
            if self._scores_training or evaluation.cut_episodes or evaluation.bad_episodes:
                figures += f" {evaluation.basis}"
            self._progress.say(
                f"evaluation at {steps:,} steps: {figures}{describe_info(self._info)}"
            )

    def _add_to_log(self, values: dict[str, float]) -> None:
        if self._log:
            self._log.add(values, self.agent.steps)

    @contextlib.contextmanager
    def _skippable(self) -> Iterator[None]:
        """Windows refuses to replace a file that another program holds. Another save will come."""
        try:
            yield
        except PermissionError as error:
            if self.ranks.size > 1:  # the others take it for saved
                raise
            warnings.warn(f"a checkpoint was skipped, and training goes on: {error}", stacklevel=1)

    def _save_if_needed(self) -> None:
        if self._unsaved:
            self._save()

    def _save(self, is_best: bool = False) -> None:
        if self._log:
            self._log.sync()  # a checkpoint must never be ahead of the log
        extras = {
            "eval_return": self._score,
            "eval_basis": self._basis,
            "evaluation_due": self._evaluation_due,
        }
        self._keeper.save(extras | self._callbacks.save_state(), is_best)
        self._unsaved = False

    def _rescue(self, error: BaseException) -> None:
        """Save with the envs' state if they can give it, and only then close them."""
        envs = self.agent.core.trainer.envs
        # Other ranks may be gone, or waiting somewhere else.
        failure = self._try_to_save() if self.ranks.size == 1 and not envs.is_broken else None
        envs.mark_broken()
        # A checkpoint without the envs' state replaces a whole one only to save newer weights
        # from envs that have failed.
        if self._keeper.has_present_weights:
            self._unsaved = False
        elif not self._keeper.disk_refused:
            self._keeper.keep_exact()
            failure = self._try_to_save()
        if self._unsaved and failure and str(failure) != str(error):
            error.add_note(f"The last iterations could not be saved: {failure}")
        with contextlib.suppress(Exception):  # the first error is the one to show
            self.agent.close()

    def _try_to_save(self) -> BaseException | None:
        try:
            self._save_if_needed()
        except (Exception, KeyboardInterrupt) as failure:
            return failure
        return None
