"""Keeps a game's rollout as small as its decisions, however many seats were waiting."""

import numpy as np

from trustclip.policies.base import Policy
from trustclip.ppo.rollout import COLUMNS, Rollout

STEPS_BETWEEN_MOVES = 32


class Window:
    """A game's latest steps. Their valid rows move to the rollout, each env's end to end.

    The rollout has room for one seat to make every decision. The system gives memory only to the
    part that is written, so nothing should write past `rollout.depth`.
    """

    def __init__(self, policy: Policy, rollout: Rollout) -> None:
        n_steps, n_envs = rollout.valid.shape
        self.steps = Rollout(policy, min(n_steps, STEPS_BETWEEN_MOVES + 1), n_envs)
        """Step t is at t modulo its length. The one step more holds the decision that follows."""
        self._rollout, self._lengths, self._n_moved = rollout, np.zeros(n_envs, np.int64), 0
        rollout.depth = 1

    def start(self) -> None:
        self._rollout.valid[...] = False
        self._lengths[:] = self._n_moved = 0

    def move(self) -> None:
        """Call this once `STEPS_BETWEEN_MOVES` more steps have their outcomes."""
        window, rollout = self.steps, self._rollout
        n_steps = len(rollout.valid)
        steps = np.arange(self._n_moved, min(self._n_moved + STEPS_BETWEEN_MOVES, n_steps))
        self._n_moved += len(steps)
        at, after = steps % len(window.valid), (steps + 1) % len(window.valid)
        # Where an episode went on, the next decision has valued what the step led to.
        goes_on = ~window.starts[after] & (steps + 1 < n_steps)[:, None]
        window.next_values[at] = np.where(goes_on, window.values[after], window.next_values[at])

        valid = window.valid[at]
        step, env = np.nonzero(valid)
        places = (self._lengths + valid.cumsum(axis=0) - 1)[step, env]
        for name in COLUMNS:
            getattr(rollout, name)[places, env] = getattr(window, name)[at[step], env]
        self._lengths += valid.sum(axis=0)

    def finish(self) -> None:
        """Move the last steps, and blank what earlier rollouts left after each env's own."""
        self.move()
        rollout, depth = self._rollout, max(1, int(self._lengths.max()))
        used, rollout.depth = max(depth, rollout.depth), depth
        unused = ~rollout.valid[:used]
        for name in COLUMNS:
            getattr(rollout, name)[:used][unused] = name == "masks"  # some action must be legal
