"""Draws a trial's settings with Optuna's TPE sampler, which sees failures as the worst trials."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trustclip.tuning.space import Space
from trustclip.tuning.study import quiet_optuna

_RANDOM_TRIALS = 10


class _Sampler(optuna.samplers.TPESampler):
    """Optuna would infer the space from the trials, and the start's may lie outside it."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(seed=seed, n_startup_trials=_RANDOM_TRIALS, multivariate=True)
        self.distributions = {name: each.distribution() for name, each in space.items()}

    def infer_relative_search_space(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {name: each for name, each in self.distributions.items() if not each.single()}


def draw(space: Space, others: Sequence[FrozenTrial], seed: int) -> dict[str, float]:
    """A position in each setting's distribution. The journal keeps its failures as they are."""
    sampler = _Sampler(space, seed)
    with quiet_optuna():
        shown = optuna.create_study(direction="maximize", sampler=sampler)
    shown.add_trials(map(_as_shown, others))
    return shown.ask(sampler.distributions).params


def _as_shown(trial: FrozenTrial) -> FrozenTrial:
    """TPE ignores a failed trial, so what always fails looks untried, and is tried most of all.

    It ranks a trial that was pruned before any evaluation below all others.
    """
    if trial.state != TrialState.FAIL:
        return trial
    return optuna.trial.create_trial(
        state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions
    )
