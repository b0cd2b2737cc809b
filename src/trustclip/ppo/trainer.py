"""One iteration of PPO: collect a rollout, estimate its advantages, and update the policy."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.policies.base import Policy
from trustclip.ppo.advantages import estimate_advantages
from trustclip.ppo.centering import center_rewards
from trustclip.ppo.collector import Collector
from trustclip.ppo.exploration import pull_to_the_middle, reward_novelty
from trustclip.ppo.group import Group
from trustclip.ppo.learner import Learner, Rates
from trustclip.ppo.metrics import Metrics, Progress, combined, measure, squared_deviations
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order, Rollout, shuffled

Update = Callable[[Order, Rates], Array]
"""`Learner.update`, on a group's latest rollout."""
Guard = Callable[[Update, Group, Order, Rates], Array]
"""Calls the update, and gives its losses. It may take the update back, or make it again."""


class Trainer:
    """Runs PPO's iterations for a list of groups."""

    def __init__(self, policies: Mapping[str, Policy], seed: int, ranks: Ranks) -> None:
        self.ranks = ranks
        self.team = Team()
        self.rng = np.random.default_rng([seed, ranks.rank, 1])
        self.groups = [
            Group(name, policy, self.team, seed + (ranks.rank << 40) + (number << 32))
            for number, (name, policy) in enumerate(policies.items())
        ]
        self.progress = Progress()
        self.total_steps = 0
        """The steps that the schedules span."""

    def iterate(
        self, collector: Collector, after_rollout: Callable[[], None], guard: Guard
    ) -> Metrics:
        """`after_rollout` may change the rewards and the settings. Every rank must call this."""
        started = time.perf_counter()
        envs = collector.envs
        envs.stopwatch.seconds = 0.0
        self._collect(collector)
        rollout_seconds = time.perf_counter() - started
        after_rollout()

        update_started = time.perf_counter()
        for group, own in zip(self.groups, collector.parts, strict=True):
            group.adaptation.observe(group.policy, own, self.ranks)
            self._shape_rewards(group)
            self._estimate_advantages(group)
            order = shuffled(group.rollout, group.policy.config, self.rng)
            rates = group.rates_at(self.remaining)
            update = partial(group.learner.update, group.rollout, ranks=self.ranks)
            losses = guard(update, group, order, rates)
            group.keep_noise_up(self.remaining)
            group.policy.take_up_statistics()
            rates = rates._replace(learning_rate=group.keep_rate())
            group.metrics = measure(own, losses, rates, self.progress, started, self.ranks)

        metrics = combined({group.name: group.metrics for group in self.groups}, self.progress)
        metrics.env_seconds = rollout_seconds if envs.driver.is_compiled else envs.stopwatch.seconds
        metrics.update_seconds = time.perf_counter() - update_started
        self.progress = Progress(*(getattr(metrics, name) for name in Progress._fields))
        return metrics

    def _collect(self, collector: Collector) -> None:
        pairs = [*zip(self.groups, collector.parts, strict=True)]
        for group, own in pairs:
            own.envs.statistics.gamma = group.adaptation.gamma(group.policy.config)
        with collector.envs.driver.playing():
            collector.collect()
        for group, own in pairs:
            group.rollout = rollout = own.rollout
            group.policy.look_at_images(rollout.inputs[: rollout.depth], self.ranks.gather)
            rows = rollout.rows
            if group.policy.design.reads_sets:
                shown = rows.inputs[rows.valid], rows.states[rows.valid]
                for normalizer, readings in group.policy.readings(*shown):
                    normalizer.add(readings)
            self._settle_normalizers(group.policy, own)

    def _shape_rewards(self, group: Group) -> None:
        policy, rollout, adaptation = group.policy, group.rollout, group.adaptation
        if policy.config.center_rewards:
            gamma, moments = adaptation.gamma(policy.config), policy.reward_normalizer
            center_rewards(rollout, gamma, moments, adaptation.termination_rate, self.ranks)
        if strength := adaptation.exploration(policy.config, self._steps_of(group)):
            reward_novelty(rollout, policy, strength, adaptation.terminations > 0)

    def _estimate_advantages(self, group: Group) -> None:
        config, rollout, adaptation = group.policy.config, group.rollout, group.adaptation
        gamma, gae_lambda = adaptation.gamma(config), adaptation.gae_lambda(config)
        estimate_advantages(rollout, gamma, gae_lambda)
        rollout.unexplained = squared_deviations(rollout.advantages[rollout.valid])
        if config.normalize_advantage == "running":
            adaptation.standardise_advantages(rollout, self.ranks)
        strength = adaptation.exploration(config, self._steps_of(group))
        if strength and not adaptation.terminations:  # where it can fail, the middle may be unsafe
            pull_to_the_middle(rollout, group.policy.codec, strength)
        for name, value in ("gamma", gamma), ("gae_lambda", gae_lambda):
            if getattr(config, name) == "auto":
                group.learner.numbers.average(name, value)

    def _settle_normalizers(self, policy: Policy, collector: Collector) -> None:
        """Pool the ranks' statistics, and take out of them what has turned out to be wild."""
        have_changed = self.ranks.size > 1 or policy.symmetry is not None
        for name, normalizer in policy.normalizers.items():
            if self.ranks.size > 1:
                normalizer.agree(self.ranks.add_up)
                normalizer.pool_trials(self.ranks.gather)
            if policy.symmetry:
                policy.symmetry.pool(name, normalizer)
            if normalizer.judge_trials():
                have_changed = True
                if name == "rewards":  # the returns so far may still hold the wild one
                    collector.envs.statistics.discounted[:] = 0
        if have_changed:
            for player in collector.players:
                player.renormalise()

    def _steps_of(self, group: Group) -> int:
        """Its share of `total_steps`, if all agents move equally often."""
        n_agents = sum(each.policy.rows_per_env for each in self.groups)
        return self.total_steps * group.policy.rows_per_env // n_agents

    @property
    def remaining(self) -> float:
        """The share of `total_steps` that is still to come. It stops just short of 0."""
        return 1 - min(self.progress.steps, self.total_steps - 1) / self.total_steps

    # The first group's parts, for callers that know of one policy.

    @property
    def policy(self) -> Policy:
        return self.groups[0].policy

    @property
    def rollout(self) -> Rollout:
        return self.groups[0].rollout

    @property
    def learner(self) -> Learner:
        return self.groups[0].learner
