"""The life of the training envs: they are opened, paused, saved, and carried on with."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.envs.drivers import Driver
from trustclip.envs.identity import first_difference
from trustclip.envs.sources.source import EnvSource
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError, is_from_users_code
from trustclip.policies.base import Policy
from trustclip.policies.masks import refuse_unused_mask, require_env_masks
from trustclip.ppo.collector import Collector
from trustclip.ppo.ranks import ALONE, Ranks
from trustclip.ppo.rollout import refuse_if_rollout_too_large


def derived_seed(*keys: int) -> int:
    """Env i is seeded with this plus i. Hashing keeps neighbouring seeds from sharing envs."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0] >> 1)


class Opponents(Protocol):
    """Whoever else plays in the training envs. `games.self_play` explains the methods."""

    def join(self, driver: Driver, ranks: Ranks) -> Driver: ...
    def collector(self, envs: EnvBatch, rng: np.random.Generator, team: Team) -> Collector: ...
    def learn_from(self, driver: Driver) -> None: ...
    def snapshot_if_due(self, steps: int) -> None: ...
    def save_state(self) -> dict[str, Any]: ...
    def load_state(self, state: dict[str, Any]) -> None: ...


class TrainingEnvs:
    collector: Collector
    """It outlasts the envs, since the report samples its rollout."""

    def __init__(
        self,
        policy: Policy,
        seed: int,
        rng: np.random.Generator,
        team: Team,
        opponents: Opponents,
    ) -> None:
        self._policy, self._seed, self._rng = policy, seed, rng
        self._team, self._opponents = team, opponents
        self.batch: EnvBatch | None = None
        """None while the envs are closed."""
        self.is_broken = False
        self._paused: list[dict[str, Any]] = []
        """Each rank's saved envs, player and generator, while the envs are closed."""
        self._identity: dict[str, str] | None = None
        """Tells the envs that training was last on from others."""
        self.may_differ = False
        """Whether the next envs must be compared with the saved ones."""

    def open(self, source: EnvSource, iteration: int, ranks: Ranks) -> Collector:
        """Start the envs, or carry on with open or saved ones."""
        self.close_if_broken()
        if self.batch is not None:
            return self.collector
        if self._identity is None or self.may_differ:
            self._recognise(source.identity())
        policy, n_envs = self._policy, source.probe()[2] or self._policy.config.n_envs
        refuse_if_rollout_too_large(policy, n_envs)
        policy.codec.ignores_env_masks = False
        driver = source.open(
            n_envs, policy.training_encoder, policy.codec, policy.state_size, training=True
        )
        try:
            driver = self._opponents.join(driver, ranks)
            is_exact = self._start(driver, derived_seed(self._seed, ranks.rank, iteration), ranks)
        except BaseException:
            driver.close()
            raise
        self.batch, self._paused = self.collector.envs, []
        if not is_exact:
            warnings.warn(
                "the envs' state could not be restored, so their episodes restart", stacklevel=4
            )
        return self.collector

    def _recognise(self, identity: dict[str, str]) -> None:
        difference = self._identity and first_difference(self._identity, identity)
        if difference and self._paused:
            message = f"the env differs from the saved one in {difference}, so episodes restart"
            self._paused = []
            warnings.warn(message, stacklevel=5)
        self._identity, self.may_differ = identity, False

    def _start(self, driver: Driver, seed: int, ranks: Ranks) -> bool:
        """Gives whether the envs carry on exactly where training stopped."""
        policy, config = self._policy, self._policy.config
        if driver.traits.skips_steps and ranks.size > 1:
            raise UsageError("several ranks need envs that reset in the step that ends an episode")
        envs = EnvBatch(driver, seed, policy.normalizers, config.gamma, config.on_bad_step)
        saved: dict[str, Any] = {"envs": None}
        if len(self._paused) == ranks.size:
            saved = self._paused[ranks.rank]
        if saved["envs"] is None:
            envs.begin()
        with _restoring():
            is_restored = saved["envs"] is not None and envs.load_state(saved["envs"], seed)

        require_env_masks(policy, driver)
        if not self._paused:  # a stored run goes on as it began
            refuse_unused_mask(policy, driver)
        policy.masked = driver.masks is not None
        collector = self._opponents.collector(envs, self._rng, self._team)
        if "recent" in saved:
            with _restoring():
                collector.recent.load_state(saved["recent"])
        if is_restored and saved["player"]:
            with _restoring():
                collector.load_players(saved["player"])
        self.collector, collector.stale = collector, set(saved.get("stale", ()))
        return is_restored or not self._paused

    def close(self, ranks: Ranks) -> None:
        """Close the envs, keeping their state where they can give it."""
        self._paused = self._rank_states(ranks)
        if self.batch is not None:
            driver, self.batch, self.is_broken = self.batch.driver, None, False
            driver.close()

    def mark_broken(self) -> None:
        """The envs stopped in the middle of a step, or cannot answer: never ask for their state."""
        self.is_broken = self.batch is not None

    def close_if_broken(self) -> None:
        if self.is_broken:
            self.close(ALONE)

    def forget(self) -> None:
        """The next envs are known to be others, so they start new episodes."""
        self._paused, self._identity = [], None

    def _rank_states(self, ranks: Ranks) -> list[dict[str, Any]]:
        if self.batch is None:
            return self._paused
        state = {"envs": None, "player": None, "random": self._rng.bit_generator.state}
        if self.is_broken:
            return [state]  # other ranks may be gone, so there is no asking them
        return ranks.gather(state | self.collector.save_state())

    def save_state(self, ranks: Ranks) -> dict[str, Any]:
        return {"env_identity": self._identity, "ranks": self._rank_states(ranks)}

    def load_state(self, state: dict[str, Any], ranks: Ranks) -> None:
        self._identity, self._paused = state.get("env_identity"), state["ranks"]
        if ranks.rank < len(self._paused):
            self._rng.bit_generator.state = self._paused[ranks.rank]["random"]


@contextlib.contextmanager
def _restoring() -> Iterator[None]:
    """Damage to this part of a file without a checksum shows only once the envs are open."""
    try:
        yield
    except UsageError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cure = "start a new run with train --from (in Python, start_from=)"
        if is_from_users_code(error):
            error.add_note(f"The env was being given its saved state. To do without it, {cure}.")
            raise
        raise UsageError(
            f"the envs' saved state is damaged ({error!r:.200}): to do without it, {cure}"
        ) from error
