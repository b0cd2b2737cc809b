"""Clean batched transitions from a driver: checked, normalised and counted."""

from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.cpu.training import track_episodes
from trustclip.backends.tensors import Array
from trustclip.envs.drivers import Driver
from trustclip.envs.normalize import ObservationNormalizer, RewardNormalizer
from trustclip.errors import UsageError

RECENT_EPISODES = 100


class Transition(NamedTuple):
    """One step of every env. The arrays are reused by the next step."""

    rewards: Array
    terminated: Array
    truncated: Array
    real: Array
    cut_observations: Array | None
    """The last observations of the episodes that were truncated and not terminated, if any."""


class EnvBatch:
    """`observations` and `masks` are new arrays after each step, for the policy to act on."""

    def __init__(
        self,
        driver: Driver,
        observation_normalizer: ObservationNormalizer | None,
        reward_normalizer: RewardNormalizer | None = None,
        frozen: bool = False,
    ) -> None:
        self.driver, self.n_envs, self._frozen = driver, driver.n_envs, frozen
        self._normalize, self._scale = observation_normalizer, reward_normalizer
        self._running = np.zeros((self.n_envs, 2))
        self._discounted = np.zeros((self.n_envs, 1))
        self._recent = np.zeros((RECENT_EPISODES, 2))
        self._counts, self._calls = np.zeros(2, np.int64), 0
        self._plain = Transition(
            driver.rewards, driver.terminated, driver.truncated, driver.valid, None
        )

    @property
    def steps(self) -> int:
        return int(self._counts[0])

    @property
    def episodes(self) -> int:
        return int(self._counts[1])

    @property
    def recent(self) -> Array:
        """(return, length) of the last episodes, before any normalisation."""
        return self._recent[: self.episodes]

    def reset(self, seed: int | None) -> None:
        self.driver.reset(seed)
        self.driver.terminated[:] = self.driver.truncated[:] = False
        self.driver.valid[:] = True
        self._running[:] = self._discounted[:] = self.driver.final_observations[:] = 0
        self._check_finite(0.0)
        self.observe(update=not self._frozen)

    def step(self, actions: Array) -> Transition:
        driver, transition = self.driver, self._plain
        self._calls += 1
        driver.step(actions)
        flags = np.array([driver.terminated, driver.truncated, driver.valid])
        both = np.array([driver.observations, driver.final_observations])
        checked = both.reshape(-1) if both.dtype == np.float32 else np.zeros(0, np.float32)
        n_cut = track_episodes(
            checked, driver.rewards, flags, self._running, self._recent, self._counts
        )
        if n_cut < 0:
            self._check_finite(driver.rewards)
        self.observe(update=not self._frozen)
        if self._scale:
            rewards = self._scale(driver.rewards, flags, self._discounted)
            transition = Transition(rewards, *transition[1:])
        if n_cut:
            cut = driver.final_observations[driver.truncated & ~driver.terminated]
            transition = Transition(
                *transition[:4], self._normalize(cut) if self._normalize else cut
            )
        return transition

    def observe(self, update: bool) -> None:
        """Set `observations` and `masks` from the driver's, under the current statistics."""
        driver = self.driver
        if self._normalize and update:
            # An observation that only an idle step follows is not one that the policy acts on.
            acted_on = (
                ~(driver.terminated | driver.truncated) if driver.skips_steps else driver.valid
            )
            self._normalize.update(driver.observations, acted_on)
        raw = driver.observations
        self.observations = self._normalize(raw) if self._normalize else raw.copy()
        self.masks = None if driver.masks is None else driver.masks.copy()
        if self.masks is not None:
            self._refuse(
                driver.codec.rows_without_action(self.masks), "a mask with no legal action"
            )

    def _check_finite(self, rewards: Array | float) -> None:
        both = [self.driver.observations, self.driver.final_observations]
        finite = np.isfinite(both).reshape(2, self.n_envs, -1).all((0, 2))
        self._refuse(np.flatnonzero(~finite), "a NaN or infinite observation")
        self._refuse(np.flatnonzero(~(np.abs(rewards) <= 3.4e38)), "a NaN or infinite reward")

    def _refuse(self, envs: Array, problem: str) -> None:
        if len(envs):
            raise UsageError(f"env {envs[0]} gave {problem} at its step {self._calls}")

    def save_state(self) -> dict[str, Any]:
        return {
            "counts": self._counts.copy(),
            "recent": self._recent.copy(),
            "running": self._running.copy(),
            "discounted": self._discounted.copy(),
            "observations": self.driver.observations.copy(),
            "masks": self.masks,
            "envs": self.driver.save_state(),
        }

    def load_state(self, state: dict[str, Any], seed: int) -> bool:
        """Carry on from `state`. If the envs cannot, episodes restart and this gives False."""
        self._counts[:], self._recent[:] = state["counts"], state["recent"]
        self._calls = self.steps // self.n_envs
        self.driver.reset(seed)
        if not (len(state["running"]) == self.n_envs and self.driver.load_state(state["envs"])):
            self.reset(seed)
            return False
        self._running[:], self._discounted[:] = state["running"], state["discounted"]
        self.driver.observations[...] = state["observations"]
        if self.driver.masks is not None:
            self.driver.masks[...] = state["masks"]
        self.observe(update=False)
        return True
