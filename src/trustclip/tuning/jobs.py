"""What a worker does: claim a job, draw its settings if it is a trial, train, and record it."""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import filelock
import optuna

from trustclip.agent.ppo import PPO
from trustclip.errors import needs_traceback
from trustclip.ppo.envs import derived_seed
from trustclip.ppo.ranks import Ranks
from trustclip.runs.agents import UserObjects, new_agent
from trustclip.settings.config import RunConfig
from trustclip.settings.stored import from_plain
from trustclip.tuning.space import Space, effective_settings
from trustclip.tuning.study import SEARCH, START, Job, Outcome, Study

_CHECKS = (0.4, 0.6, 0.8)
"""The shares of a trial's steps after which it may be pruned. Before those, few have taken off."""
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 10, 5


class _Sampler(optuna.samplers.TPESampler):
    """Optuna would infer the space from the trials, and the start's may lie outside it."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(seed=seed, n_startup_trials=_RANDOM_TRIALS, multivariate=True)
        self.distributions = {name: each.distribution() for name, each in space.items()}

    def infer_relative_search_space(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {name: each for name, each in self.distributions.items() if not each.single()}


@dataclass(frozen=True)
class Worker:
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
        return self.start.replace(**from_plain(settings))

    def _draw_settings(self, number: int) -> Callable[[float, int], bool] | None:
        """Gives the trial's pruner. A trial that was cut short keeps what it had drawn."""
        sampler = _Sampler(self.space, derived_seed(self.start.seed, number))
        pruner = optuna.pruners.MedianPruner(_UNPRUNED_TRIALS)
        trial_id = self.study.trial_id(number)
        trial = optuna.Trial(self.study.journal(sampler=sampler, pruner=pruner), trial_id)
        if number == START:
            own = effective_settings(self.start)
            settings = {name: own[name] for name in self.space}
            self._tell_sampler(trial_id, settings)
        else:
            settings = {
                name: each.setting(_suggest(trial, name, each.distribution()))
                for name, each in self.space.items()
            }
        trial.set_user_attr("settings", settings)

        def should_prune(score: float, check: int) -> bool:
            if check not in self.study.storage.get_trial(trial_id).intermediate_values:
                trial.report(score, check)
            return number != START and trial.should_prune()

        return should_prune if self.prunes else None

    def _tell_sampler(self, trial_id: int, settings: dict[str, Any]) -> None:
        """It learns from the start too, if that lies in the space."""
        for name, each in self.space.items():
            if (position := each.position(settings[name])) is not None:
                self.study.storage.set_trial_param(trial_id, name, position, each.distribution())

    def _attempt(self, job: Job, should_prune: Callable[[float, int], bool] | None) -> Outcome:
        """One failure must not end the others."""
        try:
            config = self.config_of(job.trial).replace(seed=job.seed(self.start.seed))
            return train_and_score(config, self.objects, should_prune)
        except Exception as error:
            if needs_traceback(error):
                traceback.print_exc()
            return Outcome(None, error=" ".join(f"{type(error).__name__}: {error}".split()))


def _suggest(trial: optuna.Trial, name: str, distribution: Any) -> Any:
    if isinstance(distribution, optuna.distributions.CategoricalDistribution):
        return trial.suggest_categorical(name, distribution.choices)
    is_whole = isinstance(distribution, optuna.distributions.IntDistribution)
    suggest: Any = trial.suggest_int if is_whole else trial.suggest_float
    return suggest(name, distribution.low, distribution.high, log=distribution.log)


def train_and_score(
    config: RunConfig, objects: UserObjects, should_prune: Callable[[float, int], bool] | None
) -> Outcome:
    """The score is the one that `train` would end with. No file is written."""
    total = config.n_timesteps
    with contextlib.closing(new_agent(config, objects, Ranks())) as agent:
        for check, share in enumerate(_CHECKS):
            agent.learn(max(0, round(share * total) - agent.steps), total_steps=total)
            if should_prune and agent.steps < total:
                score = _score(agent, max(1, config.eval_episodes // 2), config, objects)
                if should_prune(score, check):
                    return Outcome(
                        score, agent.steps, agent.core.trainer.progress.seconds, pruned=True
                    )
        agent.learn(total_steps=total)
        agent.close()  # some simulators serve one client at a time
        score = _score(agent, config.eval_episodes, config, objects)
        return Outcome(score, agent.steps, agent.core.trainer.progress.seconds)


def _score(agent: PPO, episodes: int, config: RunConfig, objects: UserObjects) -> float:
    opponent = agent.core.opponent(config.eval_opponent)
    return agent.evaluate(episodes, env=objects.eval_env, opponent=opponent).mean_return
