"""The one loop under `learn` and `train`: PPO's iterations, with callbacks between their parts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trustclip.backends.compiling.pool import compiling_on_every_core
from trustclip.backends.tensors import Array
from trustclip.loop.callbacks.base import Callback, Callbacks
from trustclip.loop.callbacks.controls import CallbackContext, Controls
from trustclip.loop.callbacks.rollout import RolloutView
from trustclip.loop.snapshot import Snapshot
from trustclip.loop.state import TrainingState
from trustclip.ppo.collector import Collector
from trustclip.ppo.group import Group
from trustclip.ppo.learner import Rates
from trustclip.ppo.metrics import Metrics, group_column, take_numbers
from trustclip.ppo.rollout import Order
from trustclip.ppo.trainer import Update


class Loop:
    """Trains until `goal` steps, or until a callback stops it. Every rank runs one.

    A run extends the methods that `run` calls, to add its log, evaluations and checkpoints.
    """

    started_from: Snapshot
    """Training as the latest iteration found it."""

    def __init__(
        self,
        training: TrainingState,
        goal: int,
        callbacks: Callbacks,
        agent: Any,
        folder: Path | None = None,
        watchers: Sequence[Callback] = (),
    ) -> None:
        """`watchers` only read. They come last, and the ranks need not have the same ones."""
        self.training = training
        self.trainer = training.trainer
        self.goal = goal
        self.callbacks = callbacks
        self.context = CallbackContext(training.steering, training.open_envs)
        self._controls = Controls(self.context, agent, training.seed, folder)
        self._watchers = watchers

    def run(self) -> None:
        self.start()
        while not self.is_over():
            metrics = self.iterate()
            self.finish_iteration()
            if self.callbacks.functions_stop(metrics):
                self.context.stops = True
        self.end()

    def start(self) -> None:
        if self.callbacks.objects:
            with compiling_on_every_core():
                self.context.open_envs()
        self._call("on_start")
        self._tell_watchers("on_start")

    def is_over(self) -> bool:
        return self.trainer.progress.steps >= self.goal or self.context.stops

    def iterate(self) -> Metrics:
        """An iteration counts whole or not at all, whatever interrupts it."""
        training = self.training
        training.updated_with = self.context.evaluation = None
        self.context.rollouts = {}
        with compiling_on_every_core():
            collector = self.context.open_envs()
            if self.callbacks.objects or training.is_taught:
                collector.keep_observations()
            self.started_from = start = training.snapshot()
            try:
                after_rollout = partial(self._after_rollout, collector)
                metrics = self.trainer.iterate(collector, after_rollout, self._guard)
                metrics.logged = {**metrics.logged, **self._take_numbers(collector)}
                for group, check in training.blow_up_checks.items():
                    check.check(start.groups[group], group.metrics._replace(steps=metrics.steps))
                training.steering.metrics = metrics
            except BaseException:
                training.envs.mark_broken()
                training.restore(start)
                raise
        training.updated_with = metrics.clip_range
        training.absent_keys.check(metrics, start.progress)
        self._take_logged()
        return metrics

    def finish_iteration(self) -> None:
        self.call_on_iteration(evaluation=None)

    def call_on_iteration(self, evaluation: Any) -> None:
        if (metrics := self.training.steering.metrics) is None:
            return  # the checkpoint that left it due had no callbacks
        self.context.evaluation = evaluation
        if evaluation:
            metrics.eval_return = evaluation.mean_return
        self._call("on_iteration")
        self.log(self._take_logged())
        self._tell_watchers("on_iteration")

    def end(self) -> None:
        self.training.absent_keys.warn()
        self._call("on_end")
        self.log(self._take_logged())
        self._tell_watchers("on_end")

    def log(self, values: dict[str, float]) -> None:
        """Add to the latest iteration's row of the log. Only a run has one."""

    def _after_rollout(self, collector: Collector) -> None:
        policy, rollout = self.trainer.policy, self.trainer.rollout
        if policy.config.on_bad_step == "skip":
            self.training.skipping.leave_out_bad_steps(rollout, collector.envs.screen)
        self.training.opponents.learn_from(collector.envs.driver)
        if self.callbacks.objects:
            views = {
                group: RolloutView.of(group.policy, group.rollout) for group in self.trainer.groups
            }
            self.context.rollouts = {group.name: view for group, view in views.items()}
            for view in views.values():
                view.unlock_rewards()
            self._call("on_rollout")
            for group, view in views.items():
                view.write_rewards(group.rollout)

    def _guard(self, update: Update, group: Group, order: Order, rates: Rates) -> Array:
        """Make the update. Only a clone, a fine-tune and `on_bad_step="skip"` may take it back."""
        start = self.started_from.groups[group]
        eased = partial(self.training.easing.update, update, start)
        if self.training.is_taught:
            eased = partial(self.training.teaching.update, update)
        if group.policy.config.on_bad_step == "skip":
            return self.training.skipping.update(eased, start, order, rates)
        return eased(order, rates)

    def _take_numbers(self, collector: Collector) -> dict[str, float]:
        groups, ranks = self.trainer.groups, self.trainer.ranks
        parts = [collector.envs.driver.numbers, self.training.skipping.numbers]
        if len(groups) == 1:
            return take_numbers([parts[0], groups[0].learner.numbers, parts[1]], ranks)
        return take_numbers(parts, ranks) | {
            group_column(group.name, name): value
            for group in groups
            for name, value in take_numbers([group.learner.numbers], ranks).items()
        }

    def _call(self, hook: str) -> None:
        """A hook that fails leaves the state and the settings as it found them."""
        methods = [getattr(callback, hook) for callback in self.callbacks.objects]
        if all(getattr(each, "__func__", None) is getattr(Callback, hook) for each in methods):
            return
        steering = self.training.steering
        before = steering.snapshot()  # a hook changes no other part, and this one costs no copy
        try:
            for method in methods:
                if method(self._controls) is False:  # as it would from a plain function
                    self._controls.stop()
            steering.note_changes(before.config, self.trainer.progress.steps)
            steering.commit()
        except BaseException:
            steering.restore(before)
            raise

    def _tell_watchers(self, hook: str) -> None:
        for watcher in self._watchers:
            getattr(watcher, hook)(self._controls)

    def _take_logged(self) -> dict[str, float]:
        """Move what the callbacks have logged into the latest metrics, and give it."""
        if (metrics := self.training.steering.metrics) is None:
            return {}
        logged, self.context.logged = self.context.logged, {}
        metrics.logged = {**metrics.logged, **logged}
        return logged
