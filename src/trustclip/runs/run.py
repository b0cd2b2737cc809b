"""A run: an agent that trains in a folder, with logs, evaluations and checkpoints."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import numpy as np

from trustclip.agent.checkpoint import (
    BEST,
    LAST,
    read_checkpoint,
    write_atomically,
    write_checkpoint,
)
from trustclip.agent.ppo import PPO, modules_named, refuse_imports
from trustclip.errors import UsageError, require_extra
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.ranks import Ranks
from trustclip.runs.logs import METRICS, MetricsLog
from trustclip.settings.config import PPOConfig, RunConfig
from trustclip.settings.yaml_files import dump, read_mapping

CONFIG, SEEDS = "config.yml", "seeds.yml"
_MOST_SECONDS_UNSAVED = 300
_EVAL_EVERY_FOR_TARGET = 10_000


class Outcome(NamedTuple):
    status: Literal["finished", "reached its target", "interrupted"]
    steps: int
    eval_return: float | None
    """Of the evaluation at `steps`, if there was one."""


def refuse_existing(folder: Path) -> None:
    if any((folder / name).exists() for name in (CONFIG, SEEDS, METRICS, LAST, BEST)):
        raise UsageError(f"{folder} already holds a run: resume it, or choose another --out")


def write_config(folder: Path, config: RunConfig) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    values = {"env": config.env} | config.model_dump()
    write_atomically(folder / CONFIG, dump(values))


def read_config(folder: Path, allow_import: bool) -> RunConfig:
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {CONFIG}")
    config = RunConfig.checked(read_mapping(folder / CONFIG))
    refuse_imports([] if allow_import else modules_named(config.env, config), folder / CONFIG)
    return config


def new_agent(config: RunConfig, ranks: Ranks) -> PPO:
    """Building the agent checks the env and the settings, before any file is written."""
    if config.tensorboard:
        require_extra("tensorboard", "TensorBoard logging", "tensorboard")
    agent = PPO(config.env, config.algorithm(), config.seed, _ranks=ranks)
    if config.feature_names is not None:
        agent._model.encoder.features(config.feature_names)
    return agent


@contextlib.contextmanager
def on_stop_signal(action: Callable[[], None]) -> Iterator[None]:
    """Run `action` on Ctrl-C or SIGTERM. A second Ctrl-C, a second or more later, interrupts."""
    first = math.inf

    def handle(number: int, _: Any) -> None:
        nonlocal first
        # Launchers pass on the terminal's signal, so one key press can arrive twice.
        if number == signal.SIGINT and time.monotonic() > first + 1:
            raise KeyboardInterrupt
        first = min(first, time.monotonic())
        action()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield


class Run:
    """Trains the run in `folder` to its end, from its last checkpoint if it has one.

    Every rank makes one. Only rank 0 evaluates and writes.
    """

    def __init__(
        self,
        folder: Path,
        config: RunConfig,
        ranks: Ranks,
        observe: Callable[[Metrics, float], None] = lambda *_: None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self.folder, self.config, self.ranks = folder, config, ranks
        self._observe, self._should_stop = observe, should_stop
        self._signalled = threading.Event()
        self._best = -math.inf
        self._log: MetricsLog | None = None

    def train(self, new: bool) -> Outcome:
        with contextlib.ExitStack() as stack:
            stack.enter_context(on_stop_signal(self._signalled.set))
            agent = new_agent(self.config, self.ranks) if new else None
            if self.ranks.rank == 0:
                self._claim_folder(stack, new)
            resuming, score = not new and (self.folder / LAST).exists(), None
            if resuming:
                agent, score = self._load()
            elif not new and any((self.folder / name).exists() for name in (BEST, METRICS)):
                raise UsageError(
                    f"{self.folder} has no {LAST}; to go on from {BEST}, copy it to that name"
                )
            self._agent = agent = agent or new_agent(self.config, self.ranks)
            if outcome := self._ended(agent.steps, score):
                return outcome

            trainer = agent._trainer
            stack.callback(trainer.abandon, agent._env_source())
            self._outcome = Outcome("interrupted", agent.steps, None)
            self._saved_at, trainer.planned_steps = time.monotonic(), self.config.n_timesteps
            if not resuming:
                self._save([LAST])  # before the log exists: a log always has a checkpoint
            if self.ranks.rank == 0:
                if not new and read_config(self.folder, allow_import=True) != self.config:
                    write_config(self.folder, self.config)
                log = MetricsLog(self.folder, trainer.iteration, self.config.tensorboard)
                self._log = stack.enter_context(log)
            agent.learn(callback=self._after_iteration)
            return self._outcome

    def _claim_folder(self, stack: contextlib.ExitStack, new: bool) -> None:
        if new:
            refuse_existing(self.folder)
            self.folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        except filelock.Timeout as error:
            raise UsageError(f"another process is training in {self.folder}") from error
        if new:
            write_config(self.folder, self.config)

    def _load(self) -> tuple[PPO, float | None]:
        """The agent of the last checkpoint, and its evaluation if it had one."""
        config, state = self.config, read_checkpoint(self.folder)
        saved = PPOConfig.checked(state["config"] | {"device": config.device})
        # The config's imports were approved, so this check also vouches for the checkpoint's.
        for name, value in {"env": state["env"], "seed": state["seed"], **dict(saved)}.items():
            if getattr(config, name) != value:
                raise UsageError(
                    f"{name} cannot change mid-run: set it back to {value!r} in {CONFIG}"
                )
        if (self.folder / BEST).exists():
            self._best = read_checkpoint(self.folder / BEST)["eval_return"]
        agent = PPO.load(self.folder, device=config.device, allow_import=True, _ranks=self.ranks)
        return agent, state.get("eval_return")

    def _ended(self, steps: int, score: float | None) -> Outcome | None:
        target = self.config.target_return
        if score is not None and target is not None and score >= target:
            return Outcome("reached its target", steps, score)
        return Outcome("finished", steps, score) if steps >= self.config.n_timesteps else None

    def _after_iteration(self, metrics: Metrics) -> bool:
        config, steps, before = self.config, metrics.steps, self._outcome.steps

        def passed(interval: int | None) -> bool:
            return interval is not None and steps // interval > before // interval

        for_target = None if config.target_return is None else _EVAL_EVERY_FOR_TARGET
        evaluates = config.eval_episodes and (
            steps >= config.n_timesteps or passed(config.eval_every or for_target)
        )
        # Only one rank evaluates, and a signal or the clock may reach only one: all must agree.
        overdue = time.monotonic() > self._saved_at + _MOST_SECONDS_UNSAVED
        news = np.array([0.0, 0.0, overdue, self._signalled.is_set() or self._should_stop()])
        if evaluates and self.ranks.rank == 0:
            news[0] = self._agent.evaluate(config.eval_episodes).mean_return
            news[1], self._best = news[0] > self._best, max(self._best, news[0])
        self.ranks.add_up(news)
        score, improved, overdue, stopping = news.tolist()

        ended = self._ended(steps, score if evaluates else None)
        self._outcome = ended or Outcome("interrupted", steps, score if evaluates else None)
        if self._log:
            self._log.append(metrics, score if evaluates else math.nan)
            self._observe(metrics, score if evaluates else math.nan)
        if improved or ended or stopping or overdue or passed(config.checkpoint_every):
            self._save([BEST, LAST] if improved else [LAST])
        return not (ended or stopping)

    def _save(self, names: list[str]) -> None:
        state = self._agent._state() | {"eval_return": self._outcome.eval_return}
        if self._log:
            self._log.sync()  # a checkpoint must never be ahead of the log
        if self.ranks.rank == 0:
            for name in names:
                write_checkpoint(self.folder / name, state)
        self._saved_at = time.monotonic()
