"""What a run adds to the training loop: its log, its evaluations and its checkpoints."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trustclip.agent.evaluation import RATES, Evaluation
from trustclip.agent.ppo import PPO
from trustclip.checkpoints.files import BEST
from trustclip.envs.stepping.episodes import return_key
from trustclip.errors import UsageError, printable
from trustclip.formatting import format_number
from trustclip.loop.callbacks.base import Callbacks
from trustclip.loop.loop import Loop
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.ranks import Ranks
from trustclip.runs import evaluations
from trustclip.runs.agents import UserObjects
from trustclip.runs.records.checkpoints import CheckpointWriter
from trustclip.runs.records.folder import read_config, write_config
from trustclip.runs.records.logs import MetricsLog, evaluation_columns
from trustclip.runs.records.progress import Progress, describe_info
from trustclip.runs.records.trackers import trackers_of
from trustclip.runs.records.verdicts import VERDICT
from trustclip.runs.signals import StopSignals
from trustclip.settings.run_config import RunConfig

_AFTER_DIVERGING = "To go on from good weights, resume the run with a lower --learning-rate."

Status = Literal["finished", "reached its target", "stopped", "interrupted"]


@dataclass
class RunSetup:
    """Where a run trains, with what, and who is told of it. Every rank has one."""

    folder: Path
    config: RunConfig
    objects: UserObjects
    ranks: Ranks
    progress: Progress
    should_stop: Callable[[], bool] = lambda: False
    signals: StopSignals = field(default_factory=StopSignals)
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closes what the run opens, such as its log."""


class RunLoop(Loop):
    """The loop of a run. Every rank has one; only rank 0 evaluates and writes."""

    def __init__(self, setup: RunSetup, agent: PPO, saved: dict[str, Any]) -> None:
        """`saved` is the checkpoint that the run goes on from, or empty."""
        core, folder, config = agent.core, setup.folder, setup.config
        callbacks = Callbacks.of(setup.objects.callback)
        self._trackers = trackers_of(folder, config) if setup.ranks.rank == 0 else []
        super().__init__(
            core.training, config.n_timesteps, callbacks, agent, folder, self._trackers
        )
        self._setup = setup
        self._config = config
        self._progress = setup.progress
        self.agent = agent
        core.origin = folder.resolve()
        self._log: MetricsLog | None = None
        opponent = evaluations.opponent_of(agent, config)
        self.checkpoints = CheckpointWriter(folder, core, saved, self._prepare_checkpoint, opponent)

        self.score: float | None = saved.get("eval_return")
        """The mean return of the evaluation after the latest iteration."""
        self.evaluation: Evaluation | None = None
        """That evaluation, unless it was made before the run was resumed."""
        self._basis = printable(
            str(saved.get("eval_basis") or f"over {config.eval_episodes} episodes")
        )
        """What the score rests on, in words."""
        self._info: dict[str, float] = {}
        self._scores_training = False
        """Whether training's own returns stand in for evaluations."""

        # What is cut short stays due, for a resumed run.
        self._evaluation_due = bool(saved.get("evaluation_due") and config.eval_episodes)
        # A fine-tune has to beat the agent that it starts from.
        if not saved and (config.start_from or setup.objects.start or config.demonstrations):
            self._evaluation_due = config.eval_episodes > 0
        self._on_iteration_due = bool(saved.get("unfinished"))
        if self._on_iteration_due:
            self.context.load_rollout(core.roles.policies, saved["unfinished"]["rollout"])
        self._checkpoint_due = False
        self._first_iteration = self.trainer.progress.iteration
        self._interrupted = False
        has_none = not callbacks.objects and setup.objects.callback != []
        self._missing_callbacks = list(saved.get("callback_names") or ()) if has_none else []

    def start(self) -> None:
        setup, config, core = self._setup, self._config, self.agent.core
        config.require_schedules()
        # Without its curriculum or its bonus, a run would go on with another task unnoticed.
        if names := ", ".join(map(str, self._missing_callbacks)):
            raise UsageError(
                f"this run had the callback {printable(names)}, which no file can hold: in Python, "
                "use Run(folder).resume(callback=...). To go on without it, give callback=[], or "
                "--no-callback"
            )
        core.envs.reuses_envs = True
        if config.env_modules:  # this process may not be the one that imported them
            core.envs.record.known_modules = config.env_modules
        self.trainer.total_steps = config.n_timesteps
        self.checkpoints.save()
        if self.trainer.ranks.rank == 0:
            if read_config(setup.folder, allow_import=True).stored() != config.stored():
                write_config(setup.folder, config)
            (setup.folder / VERDICT).unlink(missing_ok=True)  # it is about the weights so far
            self._log = setup.stack.enter_context(self._open_log())
        for tracker in self._trackers:
            setup.stack.enter_context(tracker)
        super().start()
        self._scores_training = evaluations.would_disturb_training(
            self.agent, config, setup.objects.eval_env
        )
        self.finish_iteration()

    def _open_log(self) -> MetricsLog:
        config = self._config
        agents = [agent for each in self.trainer.groups for agent in each.policy.roster.agents]
        return MetricsLog(
            self._setup.folder,
            self.trainer.progress.iteration,
            [*config.info_keys, *map(return_key, agents)],
            config.tensorboard,
            RATES if self.agent.core.plays_a_game else (),
        )

    def is_over(self) -> bool:
        """A signal, the clock or a callback may speak to only one rank, so all agree here."""
        setup = self._setup
        is_asked = setup.signals.received or setup.progress.reader_left or setup.should_stop()
        has_iterated = self.trainer.progress.iteration > self._first_iteration
        wishes = is_asked and has_iterated, self.context.stops, self.checkpoints.is_overdue
        self.trainer.ranks.add_up(votes := np.array(wishes, float))
        interrupted, self.context.stops, is_overdue = (votes > 0).tolist()
        self._interrupted = interrupted or self._evaluation_due
        if is_overdue:
            self.checkpoints.save()
        return self.status is not None

    @property
    def status(self) -> Status | None:
        """Why the run is over, or None if it is not."""
        steps, target = self.agent.steps, self._config.target_return
        # A fine-tune trains at least once.
        if steps and self.score is not None and target is not None and self.score >= target:
            return "reached its target"
        if steps >= self.goal and not (self._evaluation_due or self._on_iteration_due):
            return "finished"
        if self._interrupted:
            return "interrupted"
        return "stopped" if self.context.stops else None

    def iterate(self) -> Metrics:
        agent, config, before = self.agent, self._config, self.agent.steps
        try:
            metrics = super().iterate()
        except FloatingPointError as error:
            error.add_note(_AFTER_DIVERGING)
            raise

        def passed(interval: int | None) -> bool:
            return interval is not None and metrics.steps // interval > before // interval

        self.score = self.evaluation = None
        self.checkpoints.is_behind = self._on_iteration_due = True
        self._checkpoint_due = passed(config.checkpoint_every)
        self._evaluation_due = config.eval_episodes > 0 and (
            metrics.steps >= self.goal
            or passed(evaluations.steps_between_evaluations(agent, config))
        )
        if self._log:
            self._log.append(metrics)
        if evaluations.opponent_of(agent, config) and config.eval_episodes:
            self._progress.rates = self._progress.rates or {}
        self._progress.show(metrics)
        self.checkpoints.good.add_iteration(self.started_from)
        return metrics

    def finish_iteration(self) -> None:
        evaluation = self._evaluate() if self._evaluation_due else None
        if evaluation or not self._evaluation_due:  # otherwise a signal has cut it short
            self._catch_callbacks_up(evaluation)
        if evaluation:
            self.evaluation = evaluation
            self.score = evaluation.mean_return
            self._evaluation_due = False
            self.checkpoints.add_score(
                self.score, evaluations.opponent_of(self.agent, self._config)
            )
        if self._checkpoint_due:
            self.checkpoints.save_and_keep(self._config.keep_checkpoints)

    def _catch_callbacks_up(self, evaluation: Evaluation | None) -> None:
        if self._on_iteration_due:
            self.call_on_iteration(evaluation)
            self._on_iteration_due = False
            self.checkpoints.is_behind = True
        if self.context.forgot_episodes:
            self.checkpoints.good.forget_episodes()
            self.context.forgot_episodes = False

    def _evaluate(self) -> Evaluation | None:
        agent, setup = self.agent, self._setup
        if self._scores_training:
            evaluation: Evaluation | None = evaluations.score_of_training(agent)
            self._evaluation_due = evaluation is not None
        else:
            self.checkpoints.save()  # an evaluation's envs can crash too
            # Some simulators serve one client at a time. But callbacks may still want the envs.
            if not (0 < agent.steps < self.goal or self.callbacks.objects):
                agent.close()
            evaluation = evaluations.play(
                agent, setup.config, setup.objects.eval_env, setup.signals
            )
        if evaluation:
            self._report(evaluation)
        return evaluation

    def _report(self, evaluation: Evaluation) -> None:
        self.log(evaluation_columns(evaluation))
        self._basis = evaluation.basis
        self._info = evaluations.shown_info(evaluation)
        self._progress.rates = evaluation.rates or None
        if (steps := self.agent.steps) < self.goal:
            figures = format_number(evaluation.mean_return)
            if self._scores_training or evaluation.cut_episodes or evaluation.bad_episodes:
                figures += f" {evaluation.basis}"
            self._progress.say(
                f"evaluation at {steps:,} steps: {figures}{describe_info(self._info)}"
            )

    def end(self) -> None:
        super().end()
        self.checkpoints.is_behind |= bool(self.callbacks.objects)

    def log(self, values: dict[str, float]) -> None:
        if self._log:
            self._log.add(values, self.agent.steps)

    def _prepare_checkpoint(self) -> dict[str, Any]:
        """Gives the run's own keys of a checkpoint, which must never be ahead of the log."""
        if self._log:
            self._log.sync()
        names = [type(each).__name__ for each in self.callbacks.objects]
        is_unfinished = self._on_iteration_due
        return {
            "eval_return": self.score,
            "eval_basis": self._basis,
            "evaluation_due": self._evaluation_due,
            "stopped": self.context.stops,
            "callback_names": names or self._missing_callbacks,
            "unfinished": {"rollout": self.context.save_rollout()} if is_unfinished else None,
        }

    @property
    def is_scored_by_training(self) -> bool:
        """Also known of a run that has ended, whose envs are not open to be asked."""
        return self._basis.endswith(evaluations.OF_TRAINING)

    def summary(self, status: Status) -> str:
        """The run's closing line."""
        summary = f"{status} at {self.agent.steps:,} steps"
        if self.score is None:
            if status == "finished" and self._scores_training:
                summary += ", with no score: not every env has finished a sound episode"
            return summary
        score = format_number(self.score)
        whose = f" for {self.trainer.groups[0].name}" if len(self._config.members) > 1 else ""
        summary += f": mean return {score}{whose} {self._basis}"
        if evaluations.opponent_of(self.agent, self._config):
            summary += " against random moves"
        summary += describe_info(self._info)
        best, shown = self.checkpoints.best_score, format_number(self.checkpoints.best_score)
        if math.isfinite(best) and not self.score >= best and shown != score:
            summary += f"; an earlier evaluation was better, at {shown}: that agent is {BEST}"
        return summary
