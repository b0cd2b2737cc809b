"""What an iteration started from, and whether its update has blown the weights up."""

import copy
from typing import Any

from trustclip.policies.base import Policy
from trustclip.ppo.learner import Learner
from trustclip.ppo.metrics import Metrics, Progress

# Healthy updates have a KL under 0.1, or a larger one from weights that hardly move, as under gSDE.
_HIGH_KL, _GROWTH_WITH_HIGH_KL = 1.0, 1.05
# Weights can also saturate in the policy's own direction, with no KL. Small ones may grow freely.
_GROWTH, _SMALL_NORM = 3.0, 10.0


class RestorePoint:
    """A copy of all that has been learned: the weights, Adam's state and the normalisers."""

    def __init__(self, policy: Policy, learner: Learner, progress: Progress) -> None:
        self._policy, self._learner, self.progress = policy, learner, progress
        self._weights_and_adam, self._norm = learner.snapshot(), policy.weight_norm()
        self._moments = {name: each.moments.copy() for name, each in policy.normalizers.items()}

    def restore(self) -> None:
        self._learner.restore(self._weights_and_adam)
        for name, normalizer in self._policy.normalizers.items():
            normalizer.load(self._moments[name])

    def save_state(self) -> dict[str, Any]:
        """Its parts of a checkpoint. Only the live networks can name the tensors."""
        present = self._learner.snapshot()
        try:
            self._learner.restore(self._weights_and_adam)
            named = {"policy": self._policy.weights(), "optimizer": self._learner.save_state()}
            return copy.deepcopy(named) | {"normalizers": self._moments}
        finally:
            self._learner.restore(present)

    def blow_up(self, metrics: Metrics) -> str | None:
        """A warning, if the update that followed this point was far too large."""
        before, after = self._norm, self._policy.weight_norm()
        has_jumped = metrics.approx_kl > _HIGH_KL and after > _GROWTH_WITH_HIGH_KL * before
        if not (has_jumped or after > _GROWTH * max(before, _SMALL_NORM)):
            return None
        return (
            f"the weights blew up in the update at {metrics.steps:,} steps (their norm went from "
            f"{before:.3g} to {after:.3g}, with a KL of {metrics.approx_kl:.3g}): lower "
            f"learning_rate from {metrics.learning_rate:.3g}. A run keeps earlier weights as "
            "good.safetensors, and resume with a new learning_rate goes back to them"
        )
