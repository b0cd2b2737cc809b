"""Earlier copies of a policy, which take the other seats in a share of its games."""

from typing import Any

import numpy as np

from trustclip.envs.drivers import Driver
from trustclip.games.opponents import OWN, RivalDriver
from trustclip.policies.base import Policy
from trustclip.policies.choose import blank_twin


class Snapshots:
    """The latest `n_snapshots`. A new one overwrites the oldest, even in the middle of a game."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._config = policy, policy.config
        self.policies: list[Policy] = []
        self._n_taken = 0

    def among(self, games: Driver) -> Driver:
        """The driver to train on."""
        if not (self._config.snapshot_share and games.seating):
            return games
        n_seats = len(games.seating.agents)
        if not self.policies:
            self._take()

        def line_up(env: int, rng: np.random.Generator) -> list[int]:
            if rng.random() >= self._config.snapshot_share:
                return [OWN] * n_seats
            own_seat, rival = rng.integers([n_seats, len(self.policies)]).tolist()
            return [OWN if seat == own_seat else rival for seat in range(n_seats)]

        return RivalDriver(games, self.policies, line_up)

    def take_if_due(self, steps_before: int, steps: int) -> None:
        every = self._config.snapshot_every
        if self._config.snapshot_share and steps // every > steps_before // every:
            self._take()

    def _take(self) -> None:
        self._put(
            min(self._n_taken % self._config.n_snapshots, len(self.policies)),
            _state_of(self._policy),
        )
        self._n_taken += 1

    def _put(self, place: int, state: dict[str, Any]) -> None:
        if place == len(self.policies):
            self.policies.append(blank_twin(self._policy))
        snapshot = self.policies[place]
        snapshot.load_weights(state["policy"])
        if snapshot.observation_normalizer:
            snapshot.observation_normalizer.load(state["moments"])

    def save_state(self) -> dict[str, Any]:
        return {"taken": self._n_taken, "kept": [*map(_state_of, self.policies)]}

    def load_state(self, state: dict[str, Any]) -> None:
        self._n_taken = int(state["taken"])
        for place, each in enumerate(state["kept"][: self._config.n_snapshots]):
            self._put(place, each)


def _state_of(policy: Policy) -> dict[str, Any]:
    normalizer = policy.observation_normalizer
    return {"policy": policy.weights(), "moments": normalizer.moments if normalizer else None}
