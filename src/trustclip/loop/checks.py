"""What the loop warns of: weights that have blown up, and `info_keys` that never come."""

import warnings
from collections import deque
from typing import Any

from trustclip.envs.stepping.recent import RECENT_EPISODES
from trustclip.loop.snapshot import GroupSnapshot
from trustclip.ppo.metrics import Metrics, Progress
from trustclip.ppo.ranks import Ranks
from trustclip.settings.config import PPOConfig

BLEW_UP = "the weights blew up"
"""How the warning starts."""
# Growth is the share by which an update raises the weights' norm. Under gSDE, healthy updates
# reach a KL of 3, and early ones grow by a quarter. But their growth is never sudden.
_HIGH_KL, _SUDDEN, _N_RECENT = 1.0, 5.0, 5
_SOME_GROWTH, _LARGE_GROWTH, _HUGE_GROWTH = 0.05, 0.5, 2.0
# A saturated policy no longer moves, and one under too high a rate only leaps.
_LEAST_KL, _UPDATES_TO_SETTLE = 1e-6, 10


def has_diverged(start: GroupSnapshot, approx_kl: float) -> bool:
    """Whether the update blew up beyond doubt. It needs no history, so a resumed run agrees."""
    return start.growth() > (_LARGE_GROWTH if approx_kl > _HIGH_KL else _SUDDEN)


class BlowUpCheck:
    """Notices an update that was far too large, though its weights are finite. It warns once."""

    def __init__(self) -> None:
        self._recent_growth = deque[float](maxlen=_N_RECENT)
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

    def check(self, start: GroupSnapshot, metrics: Metrics) -> None:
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
                f"{start.norm:.3g} to {start.group.policy.weight_norm():.3g}, with a KL of "
                f"{metrics.approx_kl:.3g}): lower learning_rate from {metrics.learning_rate:.3g}. "
                "A run keeps earlier weights as good.safetensors, and resume with a new "
                "learning_rate goes back to them, unless it has recovered",
                stacklevel=4,
            )


class AbsentKeys:
    """Warns, once, of the `info_keys` that no episode has given."""

    def __init__(self, config: PPOConfig, ranks: Ranks) -> None:
        is_default = config.info_keys == PPOConfig.model_fields["info_keys"].default
        self._keys = [] if is_default or ranks.rank else [*config.info_keys]
        self._n_episodes = 0

    def check(self, metrics: Metrics, before: Progress) -> None:
        self._keys = [key for key in self._keys if key not in metrics.info]
        self._n_episodes += metrics.episodes - before.episodes
        if self._n_episodes >= RECENT_EPISODES:
            self.warn()

    def warn(self) -> None:
        if self._keys and self._n_episodes:
            keys, self._keys = ", ".join(map(repr, self._keys)), []
            warnings.warn(
                f"info_keys names {keys}, which none of {self._n_episodes:,} episodes has given: "
                "a key is read from an episode's last info, or as sum:KEY or mean:KEY from all",
                stacklevel=1,
            )
