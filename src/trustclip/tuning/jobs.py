"""What a worker does: claim a job, draw its settings if it is a trial, train, and record it."""

import contextlib
import math
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import filelock
import optuna

from trustclip.checkpoints.changes import for_all_groups
from trustclip.errors import UsageError, needs_traceback
from trustclip.loop.checks import BLEW_UP
from trustclip.loop.envs import derived_seed
from trustclip.ppo.ranks import Ranks
from trustclip.runs.agents import UserObjects, new_agent
from trustclip.runs.evaluations import evaluate_as_set
from trustclip.runs.starts import clone
from trustclip.settings.run_config import RunConfig
from trustclip.settings.stored import from_plain
from trustclip.tuning.sampling import draw
from trustclip.tuning.space import Space, effective_settings
from trustclip.tuning.study import SEARCH, START, Job, Outcome, Study

_CHECKS = (0.4, 0.6, 0.8)
"""The shares of a trial's steps after which it may be pruned. Before those, few have taken off."""
_UNPRUNED_TRIALS = 5


@dataclass(frozen=True)
class Worker:
    """Trains a study's jobs, and records their outcomes."""

    study: Study
    start: RunConfig
    """Unlike the study's own, it still has the user's functions and objects."""
    objects: UserObjects
    space: Space
    prunes: bool

    def do(self, job: Job, wait: bool) -> Outcome | None:
        """The job's outcome, whoever trained it. Without `wait`, None if another is training it."""
        try:
            claim = self.study.locked(job.key, wait).acquire()
        except filelock.Timeout:
            return None
        with claim:
            if (outcome := self.study.outcome(job)) is None:
                should_prune = self._draw_settings(job.trial) if job.stage == SEARCH else None
                self.study.record(job, outcome := self._attempt(job, should_prune))
            return outcome

    def config_of(self, trial: int) -> RunConfig:
        settings = {} if trial == START else self.study.trials()[trial].settings
        return self.start.replace(**for_all_groups(self.start, from_plain(settings)))

    def _draw_settings(self, number: int) -> Callable[[float, int], bool] | None:
        """Gives the trial's pruner. A trial that was cut short keeps what it had drawn."""
        trial_id, pruner = (
            self.study.trial_id(number),
            optuna.pruners.MedianPruner(_UNPRUNED_TRIALS),
        )
        trial = optuna.Trial(journal := self.study.journal(pruner=pruner), trial_id)
        if "settings" not in trial.user_attrs:
            if number == START:  # the sampler learns from it too, where it lies in the space
                own = effective_settings(self.start)
                settings = {name: own[name] for name in self.space}
                drawn: dict[str, Any] = {
                    name: each.position(own[name]) for name, each in self.space.items()
                }
            else:
                others = [each for each in journal.get_trials(False) if each.number != number]
                drawn = {**draw(self.space, others, derived_seed(self.start.seed, number))}
                settings = {name: each.setting(drawn[name]) for name, each in self.space.items()}
            for name, each in self.space.items():
                if (position := drawn[name]) is not None:
                    self.study.storage.set_trial_param(
                        trial_id, name, position, each.distribution()
                    )
            trial.set_user_attr("settings", settings)

        def should_prune(score: float, check: int) -> bool:
            if check not in self.study.storage.get_trial(trial_id).intermediate_values:
                trial.report(score, check)
            return number != START and trial.should_prune()

        return should_prune if self.prunes else None

    def _attempt(self, job: Job, should_prune: Callable[[float, int], bool] | None) -> Outcome:
        """One failure must not end the others."""
        try:
            config = self.config_of(job.trial).replace(seed=job.seed(self.start.seed))
            with warnings.catch_warnings():
                # A search tries rates that are too high on purpose, and the score shows it.
                warnings.filterwarnings("ignore", BLEW_UP)
                return train_and_score(config, self.objects, should_prune, job.stage != SEARCH)
        except Exception as error:
            if needs_traceback(error):
                traceback.print_exc()
            return Outcome(None, error=" ".join(f"{type(error).__name__}: {error}".split()))


def train_and_score(
    config: RunConfig,
    objects: UserObjects,
    should_prune: Callable[[float, int], bool] | None,
    new_episodes: bool = False,
) -> Outcome:
    """The score is the one that `train` would end with. No file is written.

    With `new_episodes`, they follow the seed: a trial may have been lucky in the usual ones.
    """
    total = config.n_timesteps
    with contextlib.closing(new_agent(config, objects, Ranks())) as agent:
        if new_episodes:
            agent.core.eval_seed = config.seed
        clone(agent, config)
        for check, share in enumerate(_CHECKS):
            agent.learn(max(0, round(share * total) - agent.steps), total_steps=total)
            if should_prune and agent.steps < total:
                episodes = max(1, config.eval_episodes // 2)
                score = evaluate_as_set(agent, config, objects.eval_env, episodes).mean_return
                if not math.isnan(score) and should_prune(score, check):
                    return Outcome(
                        score, agent.steps, agent.core.trainer.progress.seconds, pruned=True
                    )
        agent.learn(total_steps=total)
        agent.close()  # some simulators serve one client at a time
        score = evaluate_as_set(agent, config, objects.eval_env, config.eval_episodes).mean_return
        if math.isnan(score):
            raise UsageError("every episode of its evaluation had a bad step")
        return Outcome(score, agent.steps, agent.core.trainer.progress.seconds)
