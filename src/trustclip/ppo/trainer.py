"""One iteration of PPO: collect a rollout, estimate its advantages, and update the policy."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.envs.sources.source import EnvSource
from trustclip.envs.stepping.normalize import load_normalizers, save_normalizers
from trustclip.envs.stepping.numbers import Numbers
from trustclip.errors import diverged
from trustclip.loop.callbacks.steering import Steering
from trustclip.loop.easing import eased_update
from trustclip.loop.envs import Opponents, TrainingEnvs
from trustclip.loop.recovery import BlowUpCheck, RestorePoint
from trustclip.loop.skipping import Skipping
from trustclip.policies.base import Policy
from trustclip.policies.compiled import CompiledPolicy
from trustclip.ppo.advantages import estimate_advantages
from trustclip.ppo.centering import center_rewards
from trustclip.ppo.collector import Collector
from trustclip.ppo.compiled.learner import CompiledLearner
from trustclip.ppo.learner import Learner
from trustclip.ppo.metrics import Metrics, Progress
from trustclip.ppo.minibatches import Order, shuffled
from trustclip.ppo.objective import Losses
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rates import Rates, Schedule
from trustclip.ppo.rollout import Rollout
from trustclip.ppo.statistics import AbsentKeys, measure, sample_ratios, take_numbers
from trustclip.settings.config import PPOConfig


class Trainer:
    def __init__(self, policy: Policy, seed: int, ranks: Ranks, opponents: Opponents) -> None:
        self.policy, self.config, self.ranks = policy, policy.config, ranks
        self.progress, self.schedule = Progress(), Schedule(policy.config)
        self.team, self.opponents = Team(), opponents
        self.rng = np.random.default_rng([seed, ranks.rank, 1])
        self.learner = learner_for(policy, self.team, seed + (ranks.rank << 40))
        self.envs = TrainingEnvs(policy, seed, self.rng, self.team, opponents)
        self.steering = Steering(policy.config, ranks, self._use)
        self.seed, self.absent_keys = seed, AbsentKeys(policy.config, ranks)
        self.numbers = Numbers()
        """For the log."""
        self._skipping = Skipping(self.numbers, ranks)
        self.warmup_until = 0
        """An iteration that starts before this many steps trains only the critic."""
        self.rate_share: float | None = None
        """While trained weights are eased into PPO, the share of the rate to try next."""
        self._last_rates: Rates | None = None
        """The rates of the update on `rollout`. None until that update is complete."""
        self._last_update: dict[str, Any] | None = None
        self.restore_point: RestorePoint
        """What the latest iteration started from."""
        self.blow_up_check = BlowUpCheck(policy)

    @property
    def rollout(self) -> Rollout:
        return self.envs.collector.rollout

    def open_envs(self, source: EnvSource) -> Collector:
        self.opponents.snapshot_if_due(self.progress.steps)
        return self.envs.open(source, self.progress.iteration, self.ranks)

    def iterate(
        self, source: EnvSource, on_rollout: Callable[[Rollout], None] | None = None
    ) -> Metrics:
        """An iteration counts whole or not at all, whatever interrupts it."""
        before, self._last_rates = self.progress, None
        collector, started = self.open_envs(source), time.perf_counter()
        if on_rollout:
            collector.keep_observations()
        rates = self.schedule.rates_at(before.steps)
        self.learner.holds_actor = before.steps < self.warmup_until
        self.restore_point, adapted = self.present(), self.schedule.adapted
        rate_share = self.rate_share
        try:
            rollout, config = self._collect(collector), self.config
            if on_rollout:
                on_rollout(rollout)
            if self.config is not config:
                rates = self.schedule.rates_at(before.steps)
            if self.config.center_rewards:
                center_rewards(rollout, self.config, self.policy.reward_normalizer, self.ranks)
            estimate_advantages(rollout, self.config.gamma, self.config.gae_lambda)
            losses = self._update(rollout, rates)
            rates = rates._replace(learning_rate=self.learner.learning_rate)
            self.schedule.keep(rates.learning_rate)
            metrics = measure(collector, losses, rates, before, started, self.ranks)
            numbers = collector.envs.driver.numbers, self.learner.numbers, self.numbers
            metrics.logged = take_numbers(numbers, self.ranks)
            self.blow_up_check.follow_update(self.restore_point, metrics)
            self.progress = Progress.after(metrics)  # from here on, the iteration counts
        except BaseException:
            if self.progress is before:
                self.envs.mark_broken()
                self.numbers.clear()
                self.schedule.adapted, self.rate_share = adapted, rate_share
                self.restore_point.restore()
            raise
        self._last_rates = rates
        self.absent_keys.follow(metrics, before)
        return metrics

    def follow_clone(self, warmup_steps: int) -> None:
        """The weights and the normalisers have been changed from outside."""
        self.warmup_until, self._last_rates = self.progress.steps + warmup_steps, None
        self.rate_share = 1.0
        for player in self.envs.collector.players if self.envs.batch else ():
            player.renormalise()

    def _collect(self, collector: Collector) -> Rollout:
        with collector.envs.watching():
            rollout = collector.collect()
        self.policy.look_at_images(rollout.inputs[: rollout.depth], self.ranks.gather)
        if self.config.on_bad_step == "skip":
            self._skipping.leave_out_bad_steps(rollout, collector.envs.screen)
        self.opponents.learn_from(collector.envs.driver)
        self._settle_normalizers(collector)
        return rollout

    def _settle_normalizers(self, collector: Collector) -> None:
        """Pool the ranks' statistics, and take out of them what has turned out to be wild."""
        have_changed = self.ranks.size > 1
        for name, normalizer in self.policy.normalizers.items():
            if self.ranks.size > 1:
                normalizer.agree(self.ranks.add_up)
                normalizer.pool_trials(self.ranks.gather)
            if normalizer.judge_trials():
                have_changed = True
                if name == "rewards":  # the returns so far may still hold the wild one
                    collector.envs.statistics.discounted[:] = 0
        if have_changed:
            for player in collector.players:
                player.renormalise()

    def _update(self, rollout: Rollout, rates: Rates) -> Array:
        order = shuffled(rollout, self.config, self.rng)
        if self.config.on_bad_step == "stop":
            return self._learn(rollout, order, rates)
        try:
            losses = self._learn(rollout, self._skipping.agree_on(order), rates)
            kls = Losses(*losses.T).approx_kl
            if self.restore_point.has_diverged(self.ranks.mean(np.sum(kls) / max(1, len(losses)))):
                raise diverged("the weights blew up")
        except FloatingPointError as error:
            self.restore_point.undo_update()
            self.learner.learning_rate = min(self.learner.learning_rate, rates.learning_rate)
            self._skipping.count_update(undone_for=str(error))
            return np.zeros((0, len(Losses._fields)))
        self._skipping.count_update(undone_for=None)
        return losses

    def _learn(self, rollout: Rollout, order: Order, rates: Rates) -> Array:
        if self.rate_share is None or self.learner.holds_actor:
            return self.learner.update(rollout, order, rates, self.ranks)
        losses, self.rate_share = eased_update(
            self.learner, rollout, order, rates, self.ranks, self.rate_share
        )
        return losses

    def present(self) -> RestorePoint:
        return RestorePoint(self.policy, self.learner, self.progress, self.steering.now)

    def _use(self, config: PPOConfig) -> None:
        """It differs only in settings that are read at each update."""
        self.config = self.policy.config = self.learner.config = self.schedule.config = config
        if self.envs.batch is not None:
            self.envs.batch.statistics.gamma = config.gamma

    def save_state(self) -> dict[str, Any]:
        """Every rank must call this."""
        self.opponents.snapshot_if_due(self.progress.steps)
        if self._last_rates and self.rollout.valid.any():
            self._last_update = sample_ratios(self.policy, self.rollout, self._last_rates)
        return {
            "progress": self.progress._asdict() | {"planned_steps": self.schedule.total_steps},
            "policy": self.policy.weights(),
            "optimizer": self.learner.save_state(),
            "adapted_rate": self.schedule.adapted,
            "normalizers": save_normalizers(self.policy.normalizers),
            "masked": self.policy.masked,
            **self.steering.save_state(),
            "warmup_until": self.warmup_until,
            "rate_share": self.rate_share,
            "brightest": self.policy.brightest,
            "blow_up_check": self.blow_up_check.save_state(),
            **self.opponents.save_state(),
            **self.envs.save_state(self.ranks),
            "last_update": self._last_update,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        counts = dict(state["progress"])
        for name, count in counts.items():
            if not 0 <= count < 2**64:
                raise ValueError(f"its count of {name} is out of range")
        self.schedule.total_steps = counts.pop("planned_steps")
        self.progress = Progress(*(counts[name] for name in Progress._fields))
        self.policy.load_weights(state["policy"])
        self.learner.load_state(state["optimizer"])
        if adapted := state.get("adapted_rate"):
            self.schedule.adapted = float(adapted[0]), float(adapted[1])
        load_normalizers(self.policy.normalizers, state["normalizers"])
        self.policy.masked, self._last_update = state["masked"], state["last_update"]
        self.steering.load_state(state)
        self.warmup_until = int(state.get("warmup_until", 0))
        self.rate_share = state.get("rate_share")
        self.policy.set_brightest(state.get("brightest"))
        if check := state.get("blow_up_check"):
            self.blow_up_check.load_state(check)
        self.opponents.load_state(state)
        self.envs.load_state(state, self.ranks)


def learner_for(policy: Any, team: Team, seed: int) -> Learner:
    if isinstance(policy, CompiledPolicy):
        return CompiledLearner(policy, team)
    from trustclip.ppo.torch.learner import TorchLearner

    return TorchLearner(policy, seed)
