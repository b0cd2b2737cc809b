"""What an iteration started from, and whether its update has blown the weights up."""

import copy
import warnings
from collections import deque
from typing import Any

from trustclip.envs.stepping.normalize import load_normalizers, save_normalizers
from trustclip.loop.callbacks.steering import Steered
from trustclip.policies.base import Policy
from trustclip.ppo.learner import Learner
from trustclip.ppo.metrics import Metrics, Progress

BLEW_UP = "the weights blew up"
"""How the warning starts."""
# Growth is the share by which an update raises the weights' norm. Under gSDE, healthy updates
# reach a KL of 3, and early ones grow by a quarter. But their growth is never sudden.
_HIGH_KL, _SUDDEN, _N_RECENT = 1.0, 5.0, 5
_SOME_GROWTH, _LARGE_GROWTH, _HUGE_GROWTH = 0.05, 0.5, 2.0
_SMALL_NORM = 10.0  # weights may start near zero
# A saturated policy no longer moves, and one under too high a rate only leaps.
_LEAST_KL, _UPDATES_TO_SETTLE = 1e-6, 10


class RestorePoint:
    """A copy of all that has been learned: the weights, Adam's state and the normalisers."""

    def __init__(
        self, policy: Policy, learner: Learner, progress: Progress, steered: Steered
    ) -> None:
        self._steered = steered
        self._policy, self._learner, self.progress = policy, learner, progress
        self._weights_and_adam, self.norm = learner.snapshot(), policy.weight_norm()
        self._normalizers = save_normalizers(policy.normalizers)
        self._brightest = policy.brightest

    def undo_update(self) -> None:
        self._learner.restore(self._weights_and_adam)
        self._learner.numbers.clear()

    def restore(self) -> None:
        self.undo_update()
        self._policy.set_brightest(self._brightest)
        load_normalizers(self._policy.normalizers, self._normalizers)

    def save_state(self) -> dict[str, Any]:
        """Its parts of a checkpoint. Only the live networks can name the tensors."""
        present = self._learner.snapshot()
        try:
            self._learner.restore(self._weights_and_adam)
            named = {"policy": self._policy.weights(), "optimizer": self._learner.save_state()}
            rest: dict[str, Any] = {
                "normalizers": self._normalizers,
                "progress": self.progress._asdict(),
            }
            rest["brightest"] = self._brightest
            return copy.deepcopy(named) | rest | self._steered.save_state()
        finally:
            self._learner.restore(present)

    def growth(self) -> float:
        """Of the weights' norm since this point, as a share of it."""
        return (self._policy.weight_norm() - self.norm) / max(self.norm, _SMALL_NORM)

    def has_diverged(self, approx_kl: float) -> bool:
        """Beyond doubt, and whatever came before, so that a resumed run judges alike."""
        return self.growth() > (_LARGE_GROWTH if approx_kl > _HIGH_KL else _SUDDEN)


class BlowUpCheck:
    """Notices an update that was far too large, though its weights are finite. It warns once."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._recent_growth = policy, deque[float](maxlen=_N_RECENT)
        self.blew_up = self._has_warned = False
        self._updates_owed = 0

    @property
    def has_settled(self) -> bool:
        """Whether ordinary updates have outnumbered the others since the last blow-up."""
        return not self._updates_owed

    def save_state(self) -> dict[str, Any]:
        return {"growth": list(self._recent_growth), "updates_owed": self._updates_owed}

    def load_state(self, state: dict[str, Any]) -> None:
        self._recent_growth.extend(state["growth"])
        self._updates_owed = state["updates_owed"]

    def follow_update(self, start: RestorePoint, metrics: Metrics) -> None:
        growth = start.growth()
        is_sudden = growth > _SUDDEN * max(self._recent_growth, default=1.0)
        self._recent_growth.append(growth)
        if metrics.approx_kl > _HIGH_KL:
            self.blew_up = growth > (_SOME_GROWTH if is_sudden else _LARGE_GROWTH)
        else:  # weights can also saturate in the policy's own direction
            self.blew_up = is_sudden and growth > _HUGE_GROWTH
        if self.blew_up:
            self._updates_owed = _UPDATES_TO_SETTLE
        elif self._updates_owed:
            is_ordinary = _LEAST_KL < metrics.approx_kl <= _HIGH_KL
            self._updates_owed += -1 if is_ordinary else self._updates_owed < _UPDATES_TO_SETTLE
        if self.blew_up and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{BLEW_UP} in the update at {metrics.steps:,} steps (their norm went from "
                f"{start.norm:.3g} to {self._policy.weight_norm():.3g}, with a KL of "
                f"{metrics.approx_kl:.3g}): lower learning_rate from {metrics.learning_rate:.3g}. "
                "A run keeps earlier weights as good.safetensors, and resume with a new "
                "learning_rate goes back to them, unless it has recovered",
                stacklevel=4,
            )
