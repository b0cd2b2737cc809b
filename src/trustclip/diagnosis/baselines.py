"""Plays baselines on the episodes of an agent's evaluation, within a number of env steps.

Trials on other episodes come first. They choose the constant, and show what an episode of each
baseline costs. Each then plays as many of the evaluation's episodes as its steps pay for.
"""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from trustclip.agent.core import Core
from trustclip.agent.evaluation import Evaluation, evaluate
from trustclip.backends.tensors import Array
from trustclip.diagnosis import actors
from trustclip.diagnosis.actors import CONSTANT, RANDOM, Rule
from trustclip.diagnosis.constant import ConstantSearch
from trustclip.diagnosis.verdict import Standing, Verdict, label
from trustclip.envs.sources.source import EnvSource
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError
from trustclip.games.matches import Match
from trustclip.games.rounds import Actor, Round
from trustclip.loop.envs import derived_seed
from trustclip.policies.resizing import for_env

ActorFor: TypeAlias = Callable[[EnvBatch], Actor]
_SHARE_OF_TRAINING, _SHARE_OF_EVALUATION = 0.1, 0.5
_FEWEST_EPISODES = 8  # steps that pay for fewer would all go on trials
_USUAL_TRIALS, _MOST_TRIALS = 20, 30
_TIMES_THE_EVALUATION = 10  # a rule's episodes may be longer than the agent's


class _OutOfSteps(Exception):
    """Ends a baseline's play."""


class _Budget:
    """The env steps that are left. What a part spends, the whole does too."""

    def __init__(self, steps: float, within: "_Budget | None" = None) -> None:
        self.left = steps
        self.spent = 0
        self._within = within

    def part(self, share: float) -> "_Budget":
        return _Budget(share * self.left, self)

    def spend(self, steps: int) -> None:
        if steps > self.left:
            raise _OutOfSteps
        if self._within:
            self._within.spend(steps)
        self.left -= steps
        self.spent += steps


class Baselines:
    """Plays the baselines for one evaluation. One that fails is left out, with its reason."""

    def __init__(self, core: Core, source: EnvSource, evaluation: Evaluation, match: Match) -> None:
        self._core = core
        self._source = source
        self._evaluation = evaluation
        self._match = match
        self._n_episodes = len(evaluation.is_sound)
        found = core.envs.describe(source)
        self._policy = for_env(core.policy, match.view or found)
        self._codec = actors.unscaled(self._policy.codec)
        self._n_envs = found.fixed_size or core.policy.config.n_envs
        is_ours = found.is_compiled and isinstance(source.env, str)
        self._plays_all_envs = bool(found.fixed_size) or (found.envs_may_differ and not is_ours)
        self._steps_ended_envs = found.batch_size is not None and not is_ours
        # In a game of turns, an episode's length counts the moves of only one seat.
        self._length = max(1.0, evaluation.mean_length * found.roster.rows_per_env)
        self._verdict = Verdict(score=evaluation.mean_return, episodes=evaluation.episodes)

    def play(self, rules: Mapping[str, Rule]) -> Verdict:
        """The verdict has no advice yet."""
        training = _SHARE_OF_TRAINING * self._core.trainer.progress.steps
        evaluation = self._n_episodes * self._length
        steps = training + _SHARE_OF_EVALUATION * evaluation
        with warnings.catch_warnings(action="ignore"):  # they would seem to be about the agent
            with self._leaving_out("random play and constant actions"):
                self._play_ours(_Budget(steps))
            rounds = math.ceil(self._n_episodes / self._n_envs) * self._n_envs * self._length
            for name, rule in rules.items():
                budget = _Budget(max(steps, _TIMES_THE_EVALUATION * rounds))
                with self._leaving_out(name):
                    self._score(name, partial(actors.rule_actor, rule), self._n_episodes, budget)
        return self._verdict

    @contextlib.contextmanager
    def _leaving_out(self, what: str) -> Iterator[None]:
        try:
            yield
        except _OutOfSteps:
            self._verdict.left_out[what] = "more steps are needed than this run can spare"
        except (Exception, SystemExit) as error:  # the run is worth more than any baseline
            self._verdict.left_out[what] = " ".join(f"{type(error).__name__}: {error}".split())

    def _play_ours(self, budget: _Budget) -> None:
        smallest_round = self._n_envs if self._plays_all_envs else 1
        if budget.left < self._length * max(_FEWEST_EPISODES, 2 * smallest_round):
            raise _OutOfSteps
        random = partial(actors.random_actor, self._evaluation.seed)
        search = ConstantSearch(self._codec)
        costs = self._run_trials(random, search, budget)
        if search.scores:
            best = search.best
            with self._leaving_out(label(CONSTANT)):
                share = budget.part(0.5 if RANDOM in costs else 1)
                episodes = self._affordable(share, costs[tuple(best)])
                self._score(CONSTANT, partial(actors.constant_actor, best), episodes, share)
                standing = self._verdict.standings[CONSTANT]
                standing.action = _in_words(self._codec.each(best[None])[0])
                standing.n_tried = int(np.isfinite([*search.scores.values()]).sum())
                standing.is_idle = search.best_is_idle
        if RANDOM in costs:
            with self._leaving_out(label(RANDOM)):
                self._score(RANDOM, random, self._affordable(budget, costs[RANDOM]), budget)

    def _run_trials(
        self, random: ActorFor, search: ConstantSearch, budget: _Budget
    ) -> dict[object, float]:
        """Gives the steps of an episode, for random play and for each constant that was tried."""
        core, costs = self._core, dict[object, float]()
        wanted = min(self._n_episodes, max(1, int(budget.left / self._length / 2 / _USUAL_TRIALS)))
        n_envs = self._n_envs if self._plays_all_envs else min(wanted, self._n_envs)
        n_rounds = max(1, wanted // n_envs)
        seed = derived_seed(self._evaluation.seed, 1)
        policy, codec, match = self._policy, self._codec, self._match
        with core.envs.lend(
            self._source, n_envs, policy.encoder, codec, True, match.table
        ) as games:
            driver = match.seat(games, policy, codec, greedy=True)
            envs = EnvBatch(driver, seed, on_bad_step=core.policy.config.on_bad_step)

            def trial(name: object, actor_for: ActorFor, share: _Budget) -> float:
                scores = []
                for first in range(0, n_rounds * n_envs, n_envs):
                    envs.reset(seed + first)
                    each = Round(envs, games, range(n_envs), copy.copy(self._evaluation.step_limit))
                    each.play(self._paid_from(share, actor_for, envs))
                    scores += [seat.score for seats in each.results for seat in seats.values()]
                costs[name] = share.spent / (n_rounds * n_envs)
                return float(np.nan_to_num(np.mean(scores), nan=-np.inf))

            with self._leaving_out(label(RANDOM)):
                trial(RANDOM, random, budget.part(0.5 if self._plays_all_envs else 0.2))
            if match.table is None:  # no constant makes a player
                with self._leaving_out(label(CONSTANT)):
                    usual = costs.get(RANDOM, 0) * n_rounds * n_envs
                    _search(search, trial, budget.part(0.5), min(usual, budget.left / 2))
        return costs

    def _affordable(self, budget: _Budget, cost: float) -> int:
        """How many of the evaluation's episodes, from its first. A round costs all of its envs."""
        # Unless only the clock ends episodes, the next ones may be longer than the trial's.
        episodes = budget.left / (cost if cost == self._length else 2 * cost)
        if episodes >= self._n_envs or self._plays_all_envs:
            episodes -= episodes % self._n_envs
        if episodes < 1:
            raise _OutOfSteps
        return min(int(episodes), self._n_episodes)

    def _paid_from(self, budget: _Budget, actor_for: ActorFor, envs: EnvBatch) -> Actor:
        """An env is paid for until its episode ends. In a batch, that is until the last ends."""
        actor = actor_for(envs)
        n_envs = envs.n_envs // envs.driver.roster.rows_per_env

        def act() -> Array:
            budget.spend(n_envs if self._steps_ended_envs else len(envs.waited_for))
            return actor()

        return act

    def _score(self, name: str, actor_for: ActorFor, episodes: int, budget: _Budget) -> None:
        agents = self._evaluation
        played = evaluate(
            self._core.policy,
            self._core.envs,
            self._source,
            episodes,
            agents.seed,
            copy.copy(agents.step_limit),
            self._match,
            actor_for=partial(self._paid_from, budget, actor_for),
            codec=self._codec,
        )
        self._verdict.standings[name] = Standing.of(agents, played)


def _search(
    search: ConstantSearch,
    trial: Callable[[object, ActorFor, _Budget], float],
    budget: _Budget,
    cost: float,
) -> None:
    """An env may refuse an extreme action, or never end under one. The others are still tried.

    `cost` is the steps of the last trial that ended.
    """
    errors: list[Exception] = []
    for action in islice(search.candidates(), _MOST_TRIALS):
        if budget.left < cost:
            break
        # An endless episode leaves steps for the others, if there are any to leave.
        share = budget.part(1 if budget.left < 2 * cost else 0.5)
        try:
            actor_for = partial(actors.constant_actor, np.array(action))
            search.scores[action] = trial(action, actor_for, share)
            cost = share.spent
        except Exception as error:
            errors.append(error)
            search.scores[action] = -math.inf
    if not np.isfinite([*search.scores.values()]).any():
        search.scores.clear()
        raise errors[0] if errors else UsageError("every trial had a bad step")


def _in_words(action: object) -> str:
    """An action, if it is short enough to show."""
    if not isinstance(action, np.ndarray | np.generic | int) or np.size(action) > 4:
        return ""
    return ", ".join(f"{each:.4g}" for each in np.ravel(action).tolist())
