"""`on_bad_step="skip"` in an iteration. The `Screen` has already found the envs' bad steps."""

import warnings

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.stepping.numbers import Numbers
from trustclip.envs.stepping.screen import LARGEST, Screen
from trustclip.errors import UsageError, diverged
from trustclip.loop.checks import has_diverged
from trustclip.loop.snapshot import GroupSnapshot
from trustclip.ppo.learner import Losses, Rates
from trustclip.ppo.metrics import mean_kl
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import Order, Rollout
from trustclip.ppo.trainer import Update

# With few envs and short rollouts, one bad spell can fill a rollout.
_MOST_BAD_ROLLOUTS, _MOST_UNDONE_UPDATES = 3, 10
_HUGE = "a reward or a network's output was beyond 1e15"


class Skipping:
    """Counts what is skipped, warns once of each kind, and stops a run that cannot go on."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.numbers = Numbers()
        """For the log."""
        self._bad_rollouts = self._undone_updates = 0  # in a row
        self._warned: set[str] = set()

    def leave_out_bad_steps(self, rollout: Rollout, screen: Screen) -> None:
        """A simulator that blows up gives huge numbers before NaN. Those make bad steps too."""
        rollout.next_values[rollout.terminated] = 0  # nothing has filled these
        outputs = rollout.values, rollout.next_values, rollout.log_probs, rollout.rewards
        overflowed = ~(np.abs(outputs) < LARGEST).all(axis=0)
        n_bad, screen.n_skipped = screen.n_skipped + int((overflowed & rollout.valid).sum()), 0
        for column in *outputs, rollout.valid:
            column[overflowed] = 0
        self.numbers.count("bad_steps", n_bad)
        cause = screen.first_problem or _HUGE
        if n_bad:
            self._warn_once("bad_steps", f"{cause}. Such steps are left out")

        n_steps = n_bad + int(rollout.valid.sum())
        is_bad = self._ranks.mean(float(2 * n_bad > n_steps)) > 0
        self._bad_rollouts = self._bad_rollouts + 1 if is_bad else 0
        if self._bad_rollouts == _MOST_BAD_ROLLOUTS:
            self._bad_rollouts = 0
            detail = f"{n_bad:,} of the last {n_steps:,} were, and the first time {cause}"
            raise UsageError(
                f"most steps were bad in {_MOST_BAD_ROLLOUTS} rollouts in a row, so there is too "
                f"little to learn from: {detail if 2 * n_bad > n_steps else 'see the other ranks'}"
                ". An env must end its episode to recover from a NaN"
            )

    def update(self, update: Update, start: GroupSnapshot, order: Order, rates: Rates) -> Array:
        """Make the `update`. If it diverges, go back to `start`, and give no losses."""
        group = start.group
        try:
            losses = update(self._agreed(order), rates)
            if has_diverged(start, mean_kl(losses, self._ranks)):
                raise diverged("the weights blew up")
        except FloatingPointError as error:
            start.undo_update()
            group.learner.learning_rate = min(group.learner.learning_rate, rates.learning_rate)
            self._count_undone(error)
            return np.zeros((0, len(Losses._fields)))
        self.numbers.count("undone_updates", 0)
        self._undone_updates = 0
        return losses

    def _agreed(self, order: Order) -> Order:
        """Ranks step together, so each takes as many minibatches as the one with the fewest."""
        n_filled = int(np.count_nonzero(np.diff(order.bounds), axis=1).min())
        bounds = order.bounds[:, : min(self._ranks.gather(n_filled)) + 1]
        return order._replace(bounds=np.ascontiguousarray(bounds))

    def _count_undone(self, error: FloatingPointError) -> None:
        self.numbers.count("undone_updates")
        self._undone_updates += 1
        if self._undone_updates == _MOST_UNDONE_UPDATES:
            self._undone_updates = 0
            raise diverged(f"{_MOST_UNDONE_UPDATES} updates in a row were undone")
        self._warn_once("undone_updates", f"an update was undone: {error}")

    def _warn_once(self, name: str, message: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(f"{message}. From here on, see {name} in the metrics", stacklevel=1)
