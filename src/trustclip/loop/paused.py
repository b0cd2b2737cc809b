"""What is kept of training's envs while they are closed, and how training carries on from it."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trustclip.envs.drivers import Driver
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError, is_from_users_code
from trustclip.games.self_play import SelfPlay
from trustclip.policies.masks import refuse_unused_mask, require_env_masks
from trustclip.ppo.collector import Collector
from trustclip.ppo.trainer import Trainer


@dataclass
class Paused:
    """The saved state of training's envs. With none, they start new episodes."""

    ranks: list[dict[str, Any]] = field(default_factory=list)
    """Each rank's envs, players and generator."""
    identity: dict[str, str] | None = None
    """Tells the envs that training was last on from others."""
    may_differ: bool = False
    """Whether the next envs must be compared with the saved ones."""

    @property
    def has_envs(self) -> bool:
        """Whether every rank's envs could give their state."""
        return all(each["envs"] and each["envs"]["envs"] is not None for each in self.ranks)

    def recognise(self, identity: dict[str, str]) -> None:
        """Drop the state, if it is of other envs than these."""
        if self.identity is not None and not self.may_differ:
            return
        saved = self.identity or identity
        differing = [name for name in saved | identity if saved.get(name) != identity.get(name)]
        if differing and self.ranks:
            message = f"the env differs from the saved one in {differing[0]}, so episodes restart"
            self.ranks = []
            warnings.warn(message, stacklevel=5)
        self.identity = identity
        self.may_differ = False

    def resume(
        self, driver: Driver, trainer: Trainer, opponents: SelfPlay, seed: int
    ) -> tuple[Collector, bool]:
        """Start the envs. Also gives whether they carry on exactly where training stopped."""
        ranks = trainer.ranks
        drivers = opponents.join(driver, ranks)
        if driver.skips_steps and ranks.size > 1:
            raise UsageError("several ranks need envs that reset in the step that ends an episode")
        saved: list[dict[str, Any]] = [{"envs": None}] * len(drivers)
        if len(self.ranks) == ranks.size and (first := self.ranks[ranks.rank])["envs"] is not None:
            saved = [first, *first.get("others", ())]
        batches, is_restored = [], True
        for group, own, state in zip(trainer.groups, drivers, saved, strict=True):
            policy = group.policy
            batches.append(
                envs := EnvBatch(own, seed, policy.normalizers, policy.config.on_bad_step)
            )
            if state["envs"] is None:
                envs.begin()
            with _restoring():
                is_restored &= state["envs"] is not None and envs.load_state(state["envs"], seed)

            require_env_masks(policy, own)
            if not self.ranks:  # a stored run goes on as it began
                refuse_unused_mask(policy, own)
            policy.masked = own.masks is not None
        collector = opponents.collector(batches, trainer.rng, trainer.team)
        for part, state in zip(collector.parts, saved, strict=True):
            with _restoring():
                if "recent" in state:
                    part.recent.load_state(state["recent"])
                if is_restored and state["player"]:
                    part.load_players(state["player"])
            part.stale = set(state.get("stale", ()))
        return collector, is_restored or not self.ranks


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
