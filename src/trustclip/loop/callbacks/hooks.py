"""Calls the callbacks, for `learn` and for a run alike."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trustclip.backends.compiling.pool import compiling_on_every_core
from trustclip.envs.sources.source import EnvSource
from trustclip.loop.callbacks.base import Callback
from trustclip.loop.callbacks.controls import Controls, Exchange
from trustclip.loop.callbacks.rollout import RolloutView
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.rollout import Rollout
from trustclip.ppo.trainer import Trainer


class Hooks:
    """Each method that calls the callbacks must be called on every rank."""

    def __init__(
        self,
        callbacks: Sequence[Callback],
        trainer: Trainer,
        source: Callable[[], EnvSource],
        agent: Any,
        folder: Path | None = None,
        watchers: Sequence[Callback] = (),
    ) -> None:
        """`watchers` only read. They come last, and the ranks need not have the same ones."""
        self._watchers = watchers
        self._callbacks, self._trainer, self._source = callbacks, trainer, source
        self._steering = steering = trainer.steering
        self._exchange = Exchange(steering, lambda: trainer.open_envs(source()))
        self._controls = Controls(self._exchange, agent, trainer.seed, folder)
        self._reads_rollout_late = False
        latest = steering.now.metrics
        if not (callbacks or watchers) or (latest and latest.steps != trainer.progress.steps):
            steering.now = steering.now._replace(metrics=None)  # nothing keeps them up to date

    @property
    def stops(self) -> bool:
        return self._exchange.stops

    def take_forgetting(self) -> bool:
        """Whether `forget_episodes` has been called since this was last asked."""
        forgot, self._exchange.forgot_episodes = self._exchange.forgot_episodes, False
        return forgot

    def on_start(self) -> None:
        if self._callbacks:
            with compiling_on_every_core():
                self._exchange.open_envs()
        self._call("on_start")
        for watcher in self._watchers:
            watcher.on_start(self._controls)

    def iterate(self) -> Metrics:
        """If the iteration does not count, nor does what `on_rollout` did to the state."""
        if not (self._callbacks or self._watchers):
            with compiling_on_every_core():
                return self._trainer.iterate(self._source())
        before, steered = self._trainer.progress, self._steering.now
        self._exchange.rollout = self._exchange.evaluation = None
        try:
            on_rollout = self._on_rollout if self._callbacks else None
            with compiling_on_every_core():
                metrics = self._trainer.iterate(self._source(), on_rollout)
        except BaseException:
            if self._trainer.progress is before:
                self._steering.go_back(steered)
            raise
        self._steering.now = self._steering.now._replace(metrics=metrics)
        self._take_logged()
        return metrics

    def _on_rollout(self, rollout: Rollout) -> None:
        view = self._exchange.rollout = RolloutView.of(self._trainer.policy, rollout)
        view.unlock_rewards()
        self._call("on_rollout")
        view.write_rewards(rollout)

    def on_iteration(self, evaluation: Any = None) -> dict[str, float]:
        """Gives what the callbacks have added to the iteration's row."""
        if (metrics := self._steering.now.metrics) is None:
            return {}
        self._exchange.evaluation, self._exchange.rollout_was_read = evaluation, False
        if evaluation:
            metrics.eval_return = evaluation.mean_return
        try:
            self._call("on_iteration")
        finally:
            self._reads_rollout_late |= self._exchange.rollout_was_read
        logged = self._take_logged()
        for watcher in self._watchers:
            watcher.on_iteration(self._controls)
        return logged

    def on_end(self) -> dict[str, float]:
        self._trainer.absent_keys.warn()
        self._call("on_end")
        logged = self._take_logged()
        for watcher in self._watchers:
            watcher.on_end(self._controls)
        return logged

    def _call(self, hook: str) -> None:
        """A hook that fails leaves the state and the settings as it found them."""
        methods = [getattr(callback, hook) for callback in self._callbacks]
        if all(getattr(each, "__func__", None) is getattr(Callback, hook) for each in methods):
            return
        before = self._steering.now
        try:
            for method in methods:
                if method(self._controls) is False:  # as it would from a plain function
                    self._controls.stop()
            self._steering.note_changes(before.config, self._trainer.progress.steps)
            self._steering.keep()
        except BaseException:
            self._steering.go_back(before)
            raise

    def _take_logged(self) -> dict[str, float]:
        if (metrics := self._steering.now.metrics) is None:
            return {}
        logged, self._exchange.logged = self._exchange.logged, {}
        metrics.logged = {**metrics.logged, **logged}
        return logged

    def save_unfinished(self) -> dict[str, Any]:
        """What a resumed run needs besides the agent, to call an `on_iteration` that is due."""
        rollout = self._exchange.rollout if self._reads_rollout_late else None
        return {"rollout": rollout and rollout.save_state()}

    def load_unfinished(self, saved: dict[str, Any]) -> None:
        if saved["rollout"]:
            self._exchange.rollout = RolloutView.from_state(self._trainer.policy, saved["rollout"])
            self._reads_rollout_late = True
