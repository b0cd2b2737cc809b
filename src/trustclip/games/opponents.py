"""Seats that other policies play. To the agent they are part of the env."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeAlias

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import GameArrays, Seating
from trustclip.envs.drivers import Driver
from trustclip.envs.requests import Request
from trustclip.envs.roster import Roster
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.stepping.batch import Observed
from trustclip.envs.stepping.episodes import EpisodeEnd, GameEnd
from trustclip.games.player import GamePlayer
from trustclip.policies.base import Policy
from trustclip.policies.player import Player

AGENT = -1
"""In a line-up, a seat that the agent plays itself. Any other number is that of an opponent."""
LineUp: TypeAlias = Callable[[int, np.random.Generator], Sequence[int]]
"""Who plays each seat in the next game of the env with this number."""

_OUTCOMES = ("rewards", "terminated", "truncated", "valid")
_TURNS = ("deciding", "waiting")


class OpponentDriver(Driver):
    """A game's driver, in which the opponents' rows look like those of agents who are not there."""

    def __init__(
        self,
        games: Driver,
        opponents: Sequence[Policy | None],
        line_up: LineUp,
        deterministic: bool = False,
    ) -> None:
        """An opponent that is None makes random legal moves. More may be appended at any time."""
        assert isinstance(games.arrays, GameArrays)
        copies = {name: getattr(games.arrays, name).copy() for name in _OUTCOMES + _TURNS}
        arrays = dataclasses.replace(games.arrays, **copies)
        super().__init__(games.n_envs, games.encoder, games.codec, arrays, games.roster)
        self.on_close.callback(games.close)
        self.generators, self.may_draw_globally = games.generators, games.may_draw_globally
        self._games, self._opponents, self._line_up = games, opponents, line_up
        self._deterministic = deterministic
        self._n_seats = games.roster.rows_per_env
        self._game_numbers = games.arrays.game_numbers[:: self._n_seats]
        self._rng = np.random.default_rng(0)
        self._players: dict[tuple[int, int], Player] = {}
        """By opponent and row."""
        self._owners = np.full(self.n_envs, AGENT)
        self._starts = np.ones(self.n_envs, bool)
        self._numbers = np.zeros(self.n_envs // self._n_seats, np.int64)
        """For each env, the number of the game that its line-up was drawn for."""
        self._ends_are_agents: list[bool] = []
        """For each episode that `games` has yet to give, whether the agent played it."""

    def reset(self, seed: int | None) -> None:
        self._games.reset(seed)
        self._expect_masks(self._games.masks is not None)
        self._rng.bit_generator.state = np.random.default_rng([seed or 0, 3]).bit_generator.state
        self._numbers[:] = -1
        self._starts[:] = True
        self._ends_are_agents.clear()
        self._seat_new_games()

    def step(self, actions: Array) -> None:
        games = self._games
        actions = actions.copy()
        is_agents = self._owners == AGENT
        for row in np.flatnonzero(games.deciding & ~is_agents).tolist():
            actions[row] = self._move_of(row)
        games.step(actions)
        for name in _OUTCOMES:
            np.multiply(getattr(games, name), is_agents, out=getattr(self, name))
        ended = games.terminated | games.truncated
        self._starts |= ended
        self._ends_are_agents += is_agents[ended].tolist()
        self._seat_new_games()

    def _seat_new_games(self) -> None:
        for env in np.flatnonzero(self._game_numbers != self._numbers).tolist():
            self._owners.reshape(-1, self._n_seats)[env] = self._line_up(env, self._rng)
        self._numbers[:] = self._game_numbers
        is_agents = self._owners == AGENT
        for name in _TURNS:
            np.multiply(
                getattr(self._games.arrays, name), is_agents, out=getattr(self.arrays, name)
            )

    def _move_of(self, row: int) -> Array:
        mask = self.arrays.masks[row]
        if (player := self._player_of(row)) is None:
            is_present = self.codec.present(self.observations[[row]])[0]
            return random_action(self.codec, mask & is_present, self._rng)
        seen, observation = player.seen, self.observations[row].reshape(-1)
        # Either side may be shown the seat, after the observation itself.
        size = len(observation) - seats_shown(self.roster)
        seen.observations[0, :size], seen.observations[0, size:] = observation[:size], 0
        if size < seen.observations.shape[1]:
            seen.observations[0, size + row % self._n_seats] = 1
        seen.masks[0] = mask
        seen.starts[0] = self._starts[row]
        self._starts[row] = False
        player.forget_noise()
        player.observe()
        player.act()
        action: Array = player.actions[0]
        return action

    def _player_of(self, row: int) -> Player | None:
        key = int(self._owners[row]), row
        if (policy := self._opponents[key[0]]) is not None and key not in self._players:
            observations = np.zeros((1, policy.encoder.size), policy.encoder.dtype)
            seen = Observed(observations, np.ones((1, self.codec.mask_size), bool), None)
            # It is asked only on its turn. A plain `Player` would do, but be compiled as well.
            rng = None if self._deterministic else self._rng
            self._players[key] = GamePlayer(policy, seen, np.zeros(1, bool), rng)
        return self._players.get(key)

    def drain_episodes(self) -> list[EpisodeEnd]:
        are_agents, self._ends_are_agents = self._ends_are_agents, []
        return list(compress(self._games.drain_episodes(), are_agents))

    def drain_games(self) -> list[GameEnd]:
        return self._games.drain_games()

    def ask(self, request: Request) -> list[Any]:
        return self._games.ask(request)

    def save_generators(self) -> dict[str, Any]:
        return self._games.save_generators()

    def load_generators(self, seed: int, saved: dict[str, Any]) -> None:
        self._games.load_generators(seed, saved)

    def _players_under_way(self) -> list[Player]:
        rows = np.flatnonzero((self._owners != AGENT) & ~self._starts).tolist()
        return [player for row in rows if (player := self._player_of(row))]

    def save_state(self) -> Any:
        if (games := self._games.save_state()) is None:
            return None
        return {
            "games": games,
            "owners": self._owners.copy(),
            "starts": self._starts.copy(),
            "players": [
                (x.batch.inputs.copy(), x.batch.memory.copy()) for x in self._players_under_way()
            ],
            "random": self._rng.bit_generator.state,
        }

    def load_state(self, state: Any) -> bool:
        fits = isinstance(state, dict) and max(state["owners"]) < len(self._opponents)
        if not (fits and self._games.load_state(state["games"])):
            return False
        self._owners[:], self._starts[:] = state["owners"], state["starts"]
        self._numbers[:] = self._game_numbers
        self._seat_new_games()
        for player, saved in zip(self._players_under_way(), state["players"], strict=True):
            player.batch.inputs[...], player.batch.memory[...] = saved
        self._rng.bit_generator.state = state["random"]
        return True


def seats_shown(roster: Roster) -> int:
    """How many columns after an observation say whose it is."""
    return len(roster.agents) if isinstance(roster, Seating) and roster.agent_index else 0


def against_random(games: Driver) -> Driver:
    """The agent draws a seat for each game, and the others make random moves."""
    n_seats = games.roster.rows_per_env

    def line_up(_: int, rng: np.random.Generator) -> list[int]:
        agent_seat = rng.integers(n_seats)
        return [AGENT if seat == agent_seat else 0 for seat in range(n_seats)]

    return OpponentDriver(games, [None], line_up)


def random_action(codec: ActionCodec, mask: Array, rng: np.random.Generator) -> Array:
    """A row of actions, each uniform over what is legal, or drawn as its Box draws them."""
    groups, entries = iter(np.split(mask, codec.mask_starts[1:])), []
    for leaf in codec.leaves:
        if leaf.space.dtype.kind == "f":
            space = copy.copy(leaf.space)
            space.seed(int(rng.integers(2**31)))
            entries += space.sample().ravel().tolist()
            continue
        for _ in range(leaf.size):
            legal = np.flatnonzero(next(groups))
            entries.append(legal[rng.integers(len(legal))] if len(legal) else 0)
    return codec.in_stored_units(np.array(entries))
