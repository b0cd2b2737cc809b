"""Seats that other policies, scripts or chance play. To the agent they are part of the env."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import GameArrays, Seating
from trustclip.envs.checks import MASK
from trustclip.envs.drivers import Driver
from trustclip.envs.requests import Request
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.encoding import encoded_actions
from trustclip.envs.spaces.tree import map_leaves
from trustclip.envs.stepping.batch import Observed
from trustclip.envs.stepping.episodes import EpisodeEnd, GameEnd
from trustclip.errors import UsageError, users_code
from trustclip.games.player import GamePlayer
from trustclip.games.roles import Performer, Script
from trustclip.games.tables import seats_shown
from trustclip.policies.base import Policy
from trustclip.policies.player import Player

AGENT = -1
"""In a line-up, a seat that the agent plays itself. Any other number is that of an opponent."""
Draw: TypeAlias = Callable[[int, np.random.Generator], Sequence[int]]
"""Who plays each seat in the next game of the env with this number."""

_OUTCOMES = ("rewards", "terminated", "truncated", "valid")
_TURNS = ("deciding", "waiting")


class OpponentDriver(Driver):
    """A game's driver, in which the opponents' rows look like those of agents who are not there."""

    def __init__(
        self,
        games: Driver,
        opponents: Sequence[Performer],
        draw: Draw,
        deterministic: bool = False,
        on_game_end: Callable[[Array, float], None] | None = None,
    ) -> None:
        """More opponents may be appended at any time.

        `on_game_end` is given each game's line-up, and the sum of the agent's rewards in it.
        """
        assert isinstance(games.arrays, GameArrays)
        assert isinstance(games.roster, Seating)
        copies = {name: getattr(games.arrays, name).copy() for name in _OUTCOMES + _TURNS}
        arrays = dataclasses.replace(games.arrays, **copies)
        super().__init__(games.n_envs, games.encoder, games.codec, arrays, games.roster)
        self.on_close.callback(games.close)
        self.generators, self.may_draw_globally = games.generators, games.may_draw_globally
        self._games, self._opponents, self._draw = games, opponents, draw
        self._formats = games.roster.formats(games.encoder, games.codec)
        self._on_game_end = on_game_end
        self._scores = np.zeros(self.n_envs)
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
        self._scores[:] = 0
        self._ends_are_agents.clear()
        self._seat_new_games()

    def step(self, actions: Array) -> None:
        games = self._games
        actions = actions.copy()
        is_agents = self._owners == AGENT
        scripted: dict[tuple[int, int], list[int]] = {}
        for row in np.flatnonzero(games.deciding & ~is_agents).tolist():
            owner, seat = int(self._owners[row]), row % self._n_seats
            if callable(self._opponents[owner]):
                scripted.setdefault((owner, seat), []).append(row)
            else:
                actions[row, : self._formats[seat].codec.action_size] = self._move_of(row)
        for (owner, seat), rows in scripted.items():
            moves = self._moves_of_script(self._opponents[owner], seat, rows)  # type: ignore[arg-type]
            actions[rows, : moves.shape[1]] = moves
        games.step(actions)
        for name in _OUTCOMES:
            np.multiply(getattr(games, name), is_agents, out=getattr(self, name))
        ended = games.terminated | games.truncated
        self._starts |= ended
        self._ends_are_agents += is_agents[ended].tolist()
        if self._on_game_end:
            self._scores += self.rewards
            owners, scores = (x.reshape(-1, self._n_seats) for x in (self._owners, self._scores))
            for env in np.flatnonzero(self._game_numbers != self._numbers):
                self._on_game_end(owners[env], float(scores[env].sum()))
                scores[env] = 0
        self._seat_new_games()

    def _seat_new_games(self) -> None:
        for env in np.flatnonzero(self._game_numbers != self._numbers).tolist():
            self._owners.reshape(-1, self._n_seats)[env] = self._draw(env, self._rng)
        self._numbers[:] = self._game_numbers
        is_agents = self._owners == AGENT
        for name in _TURNS:
            np.multiply(
                getattr(self._games.arrays, name), is_agents, out=getattr(self.arrays, name)
            )

    def _move_of(self, row: int) -> Array:
        seat = row % self._n_seats
        _, encoder, codec = self._formats[seat]
        mask = self.arrays.masks[row, : codec.mask_size]
        if (player := self._player_of(row)) is None:
            is_present = codec.present(self.observations[[row]])[0]
            return random_action(codec, mask & is_present, self._rng)
        player.seen.observations[0, : encoder.size] = self.observations[row].ravel()[: encoder.size]
        player.seen.masks[0] = mask
        player.seen.starts[0] = self._starts[row]
        self._starts[row] = False
        player.forget_noise()
        player.observe()
        player.act()
        own, action = player.policy.codec, player.actions[0]
        if (
            own.is_rescaled == codec.is_rescaled
            and own.rescales_open_ranges == codec.rescales_open_ranges
        ):
            return action  # type: ignore[no-any-return]
        return codec.in_stored_units(action * own.scales + own.centres)

    def _player_of(self, row: int) -> Player | None:
        key, seat = (int(self._owners[row]), row), row % self._n_seats
        if isinstance(policy := self._opponents[key[0]], Policy) and key not in self._players:
            observations = np.zeros((1, policy.encoder.size), policy.encoder.dtype)
            if n_shown := seats_shown(policy.roster):  # after the observation itself
                agent, own = self.roster.agents[seat], policy.roster.agents
                observations[0, (own.index(agent) if agent in own else seat) - n_shown] = 1
            seen = Observed(observations, np.ones((1, policy.codec.mask_size), bool), None)
            # It is asked only on its turn. A plain `Player` would do, but be compiled as well.
            rng = None if self._deterministic else self._rng
            self._players[key] = GamePlayer(policy, seen, np.zeros(1, bool), rng)
        return self._players.get(key)

    def _moves_of_script(self, script: Script, seat: int, rows: list[int]) -> Array:
        """A script gets each observation in the env's own form."""
        (seating, encoder, codec), agent = self._formats[seat], self.roster.agents[seat]
        batch = encoder.decode(self.observations[rows, : encoder.size])
        masks = self.arrays.masks[rows, : codec.mask_size]
        if keys := seating.beside_mask:
            batch = ({keys[0]: batch} if len(keys) == 1 else batch) | {MASK: masks.astype(np.int8)}
        with users_code():
            given = [script(map_leaves(itemgetter(at), batch), agent) for at in range(len(rows))]
        try:
            moves = encoded_actions(codec, given)
        except UsageError as error:
            raise UsageError(f"the script that plays {agent!r}: {error}") from None
        if not codec.allows(moves, masks):
            raise UsageError(f"the script that plays {agent!r} chose what its mask forbids")
        return moves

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
            "scores": self._scores.copy(),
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
        self._scores[:] = state.get("scores", 0)
        self._numbers[:] = self._game_numbers
        self._seat_new_games()
        players = self._players_under_way()
        shapes = [(x.batch.inputs.shape, x.batch.memory.shape) for x in players]
        if shapes != [(inputs.shape, memory.shape) for inputs, memory in state["players"]]:
            return False  # others are fixed now
        for player, saved in zip(players, state["players"], strict=True):
            player.batch.inputs[...], player.batch.memory[...] = saved
        self._rng.bit_generator.state = state["random"]
        return True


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
