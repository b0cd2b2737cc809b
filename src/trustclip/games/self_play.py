"""Self-play: snapshots of a policy take the other seats in a share of its games."""

from typing import Any, NamedTuple

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.envs.drivers import Driver
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.errors import UsageError
from trustclip.games.collector import GameCollector
from trustclip.games.opponents import AGENT, OpponentDriver
from trustclip.policies.base import Policy
from trustclip.policies.choose import blank_twin
from trustclip.ppo.collector import Collector
from trustclip.ppo.ranks import Ranks
from trustclip.settings.traits import Trait

_STORED_STAKES = ("had_winner", "had_surplus")  # a checkpoint's names for the fields


class Stakes(NamedTuple):
    """What the games so far have shown. It tells whether one seat's gain is the others' loss."""

    saw_score: bool = False
    saw_nonzero_sum: bool = False


class SelfPlay:
    """A policy's latest `n_snapshots`. A new one overwrites the oldest, even during a game."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._config = policy, policy.config
        self.snapshots: list[Policy] = []
        self._n_taken, self._steps = 0, 0
        self.stakes = Stakes()

    @property
    def is_zero_sum(self) -> bool:
        return self.stakes.saw_score and not self.stakes.saw_nonzero_sum

    def join(self, driver: Driver, ranks: Ranks) -> Driver:
        """The driver to train on."""
        if not driver.roster.agents:
            self._config.refuse(self._config.names_with(Trait.NEEDS_GAME), "a PettingZoo env")
        elif ranks.size > 1:
            raise UsageError("a PettingZoo env trains on one rank: use n_workers for more cores")
        elif self._config.on_bad_step == "skip":
            raise UsageError(
                "on_bad_step='skip' is not for PettingZoo envs, whose agents share steps"
            )
        self._policy.roster = driver.roster
        n_seats = driver.roster.rows_per_env
        if not self._config.snapshot_share:
            return driver
        if not self.snapshots:
            self._take_snapshot(self._steps)

        def line_up(env: int, rng: np.random.Generator) -> list[int]:
            if rng.random() >= self._config.snapshot_share:
                return [AGENT] * n_seats
            agent_seat, opponent = rng.integers([n_seats, len(self.snapshots)]).tolist()
            return [AGENT if seat == agent_seat else opponent for seat in range(n_seats)]

        return OpponentDriver(driver, self.snapshots, line_up)

    def collector(self, envs: EnvBatch, rng: np.random.Generator, team: Team) -> Collector:
        """The collector for the envs of a driver that `join` gave."""
        kind = GameCollector if envs.driver.roster.agents else Collector
        return kind(self._policy, envs, rng, team)

    def learn_from(self, driver: Driver) -> None:
        """Take note of the games that have ended."""
        for game in driver.drain_games() if driver.roster.agents else ():
            scores = [each.score for each in game.results.values()]
            at_stake = sum(map(abs, scores))
            self.stakes = Stakes(
                self.stakes.saw_score or at_stake > 0,
                self.stakes.saw_nonzero_sum or abs(sum(scores)) > 1e-5 * at_stake,
            )

    def snapshot_if_due(self, steps: int) -> None:
        """Take a snapshot if one has come due. After an interruption, a second call finishes it."""
        every = self._config.snapshot_every
        if self._config.snapshot_share and steps // every > self._steps // every:
            self._take_snapshot(steps)

    def _take_snapshot(self, steps: int) -> None:
        place = min(self._n_taken % self._config.n_snapshots, len(self.snapshots))
        self._put(place, _state_of(self._policy))
        self._n_taken, self._steps = self._n_taken + 1, steps

    def _put(self, place: int, state: dict[str, Any]) -> None:
        if place == len(self.snapshots):
            self.snapshots.append(blank_twin(self._policy))
        snapshot = self.snapshots[place]
        snapshot.load_weights(state["policy"])
        snapshot.set_brightest(state.get("brightest"))
        if snapshot.observation_normalizer:
            snapshot.observation_normalizer.load(state["moments"], state.get("trial"))

    def save_state(self) -> dict[str, Any]:
        return {
            "snapshots": {"taken": self._n_taken, "kept": [*map(_state_of, self.snapshots)]},
            "stakes": dict(zip(_STORED_STAKES, self.stakes, strict=True)),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._steps = state["progress"]["steps"]
        if "snapshots" in state:
            self._n_taken = int(state["snapshots"]["taken"])
            self.stakes = Stakes(*(state["stakes"][key] for key in _STORED_STAKES))
            for place, each in enumerate(state["snapshots"]["kept"][: self._config.n_snapshots]):
                self._put(place, each)


def _state_of(policy: Policy) -> dict[str, Any]:
    normalizer = policy.observation_normalizer
    return {
        "policy": policy.weights(),
        "moments": normalizer.moments if normalizer else None,
        "trial": normalizer.trial if normalizer else None,
        "brightest": policy.brightest,
    }
