"""Which weights a run keeps as its good checkpoint."""

import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from trustclip.agent.core import Core
from trustclip.loop.snapshot import Snapshot

# With three to an env, most episodes of a window began after the weights that it vouches for.
_FEWEST_EPISODES, _EPISODES_PER_ENV = 20, 3

Weights = Callable[[], dict[str, Any]]
"""Gives a snapshot's part of a checkpoint. Most are dropped before anyone asks."""


class GoodWeights:
    """Picks weights to go back to, by the training episodes that came after them.

    Those of a window vouch for the weights at its start if their median return equals the record
    or beats it. This needs no evaluation, and a few wild rewards do not sway it.
    """

    def __init__(
        self,
        core: Core,
        record: float | None = None,
        blew_up: bool = False,
        level: float | None = None,
        window: dict[str, Any] | None = None,
    ) -> None:
        """The arguments after `core` come from `save_state` and `save_window`."""
        self._core = core
        self.record = record
        self.blew_up = blew_up
        self._level = record if level is None else level
        """The median of the latest window before any blow-up."""
        self.unwritten: Weights | None = None
        self._candidate: Weights | None = None
        n_envs = core.policy.config.n_envs * core.policy.rows_per_env
        self._window = max(_FEWEST_EPISODES, _EPISODES_PER_ENV * n_envs)
        self._returns = deque[float](maxlen=self._window)
        self._n_since_candidate = 0
        if window:
            self._returns.extend(window["returns"].tolist())
            self._n_since_candidate = window["episodes"]
            self._candidate = window["candidate"] and window["candidate"].copy

    def save_state(self) -> dict[str, Any]:
        return {"record": self.record, "blew_up": self.blew_up, "level": self._level}

    def save_window(self) -> dict[str, Any]:
        """The window that is under way, so that stopping a run changes no choice."""
        return {
            "returns": np.array(self._returns),
            "episodes": self._n_since_candidate,
            "candidate": self._candidate and self._candidate(),
        }

    def add_iteration(self, start: Snapshot) -> None:
        """Take note of the iteration that has just run from `start`."""
        training = self._core.training
        episodes = training.envs.collector.episodes
        # What a game pays against itself says nothing, so there every window is a tie.
        is_contest = self._core.self_play.stakes.is_contest
        self._returns.extend(
            0.0 if is_contest else each.score for each in episodes[-self._window :]
        )
        self._n_since_candidate += len(episodes)
        self._candidate = self._candidate or start.save_state
        if any(check.blew_up for check in training.blow_up_checks.values()):
            # The update before may have done harm too, so it counts only if no window has ended.
            if self.record is None and not self.blew_up:
                self._judge(start.save_state)
            self.blew_up = True
        elif self._n_since_candidate >= self._window:
            self._judge(self._candidate)
        else:
            return
        self._candidate, self._n_since_candidate = None, 0

    def forget_episodes(self) -> None:
        """The task has changed, so its returns cannot be held against the record."""
        self._returns.clear()
        self._candidate, self._n_since_candidate = None, 0
        self.record = self._level = None

    def _judge(self, weights: Weights) -> None:
        if not self._returns:  # the first blow-up came before any episode had ended
            self.unwritten = weights
            return
        score = statistics.median(self._returns)
        if self.blew_up and self._has_recovered(score):
            self.blew_up = False
        if not self.blew_up or self._level is None:
            self._level = score
        if not self.blew_up and (self.record is None or score >= self.record):
            self.unwritten, self.record = weights, score
        elif self.record is None:
            self.record = score

    def _has_recovered(self, score: float) -> bool:
        """Ruined weights can tie with earlier ones too, but they no longer learn."""
        if self.record is None or self._level is None:
            return False
        has_settled = all(each.has_settled for each in self._core.training.blow_up_checks.values())
        return score > self.record or (score >= self._level and has_settled)
