"""The driver of PettingZoo envs. A step is one move in each env: one agent's, or all at once."""

import copy
import dataclasses
import secrets
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import Seating, takes_turns
from trustclip.envs.adapters.pettingzoo.tables import ParallelTable, Table, TurnTable
from trustclip.envs.checks import MASK_COMES_AND_GOES, InterfaceError
from trustclip.envs.drivers import Driver, StepArrays
from trustclip.envs.episodes import EpisodeEnd, GameEnd, SeatResult, in_order
from trustclip.envs.saving import all_or_none, has_protocol
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder

_MOST_MOVES_KEPT = 10_000
_SHOWN = ("observations", "masks", "states")
_TURNS = ("deciding", "waiting", "game_numbers")


class GameDriver(Driver):
    """Seat s of env i has row i * n_seats + s. In a worker, the envs are those from `first` on."""

    def __init__(
        self,
        envs: Sequence[Any],
        encoder: ObservationEncoder,
        codec: ActionCodec,
        info_keys: Sequence[str],
        seating: Seating,
        arrays: StepArrays | None = None,
        first: int = 0,
    ) -> None:
        n_seats = len(seating.agents)
        super().__init__(len(envs) * n_seats, encoder, codec, arrays, seating)
        self.envs = envs
        if seating.agent_index:  # a row's seat never changes, so it is written once
            for rows in self.observations, self.final_observations:
                rows[:, -n_seats:] = np.tile(np.eye(n_seats), (len(envs), 1))
            encoder = ObservationEncoder(encoder.space["observation"])  # type: ignore[index]
        kind = TurnTable if takes_turns(envs[0]) else ParallelTable
        self._rows = [slice(at, at + n_seats) for at in range(0, self.n_envs, n_seats)]
        self._tables: list[Table] = [
            kind(env, number, seating, encoder, codec, info_keys, self.arrays.of_rows(rows))
            for number, (env, rows) in enumerate(zip(envs, self._rows, strict=True), first)
        ]
        self._moves: list[list[Array]] = [[] for _ in envs]
        """For each env, the driver's actions at each step of its game so far."""

    def reset(self, seed: int | None) -> None:
        seed = secrets.randbits(31) if seed is None else int(seed)
        for table, moves in zip(self._tables, self._moves, strict=True):
            try:
                table.start(seed + table.number)
                if table.has_masks != self._tables[0].has_masks:
                    raise InterfaceError(MASK_COMES_AND_GOES)
            except InterfaceError as error:
                raise error.of(table.number, "reset") from None
            moves.clear()
        self._forget_ends()
        self._expect_masks(bool(self._tables[0].has_masks))

    def step(self, actions: Array) -> None:
        for flags in self.valid, self.deciding, self.terminated, self.truncated, self.rewards:
            flags.fill(0)
        kept, decoded = actions.copy(), self.codec.each(actions)
        for table, rows, moves in zip(self._tables, self._rows, self._moves, strict=True):
            games = table.games
            try:
                table.move(decoded[rows])
            except InterfaceError as error:
                raise error.of(table.number, "step") from None
            if table.games != games:
                moves.clear()
            elif len(moves) <= _MOST_MOVES_KEPT:
                moves.append(kept)

    def drain_episodes(self) -> list[EpisodeEnd]:
        ends = in_order(chain.from_iterable(table.episode_ends for table in self._tables))
        for table in self._tables:
            table.episode_ends.clear()
        return ends

    def drain_games(self) -> list[GameEnd]:
        ends = in_order(chain.from_iterable(table.game_ends for table in self._tables))
        for table in self._tables:
            table.game_ends.clear()
        return ends

    def _forget_ends(self) -> None:
        self.drain_episodes()
        self.drain_games()

    def save_state(self) -> Any:
        return all_or_none([*map(_save_table, self._tables, self._rows, self._moves)])

    def load_state(self, state: Any) -> bool:
        if not (isinstance(state, list) and len(state) == len(self._tables)):
            return False
        for table, rows, moves, saved in zip(
            self._tables, self._rows, self._moves, state, strict=True
        ):
            if not self._load_table(table, saved):
                return False
            moves[:] = np.zeros((len(saved["moves"]), self.n_envs, self.codec.action_size), "f4")
            for kept, own in zip(moves, saved["moves"], strict=True):
                kept[rows] = own
        for table in self._tables:
            table.n_steps = 0  # some have had more moves to replay than others
        self._forget_ends()
        return True

    def _load_table(self, table: Table, saved: dict[str, Any]) -> bool:
        """From the env's own state if it gave one, and else by playing the game's moves again."""
        if "moves" not in saved or ("env" in saved) != has_protocol(table.env):
            return False
        table.start(saved["seed"], saved["games"])
        if "env" not in saved:
            return self._replay(table, saved)
        table.env.load_state(saved["env"])
        for name in *_SHOWN, *_TURNS:
            getattr(table.arrays, name)[...] = saved[name]
        table.to_move = np.flatnonzero(saved["deciding"]).tolist()
        table.results = {seat: SeatResult(**result) for seat, result in saved["results"]}
        return True

    def _replay(self, table: Table, saved: dict[str, Any]) -> bool:
        arrays = table.arrays
        for actions in saved["moves"]:
            # In an env that does not follow its seed, the same move may now be illegal.
            if table.has_masks and not self.codec.allows(
                actions[arrays.deciding], arrays.masks[arrays.deciding]
            ):
                return False
            arrays.deciding[:] = False
            table.move(self.codec.each(actions))
        seated = arrays.deciding | arrays.waiting
        return all(np.array_equal(getattr(arrays, name), saved[name]) for name in _TURNS) and all(
            np.array_equal(getattr(arrays, name)[seated], saved[name][seated]) for name in _SHOWN
        )


def _save_table(table: Table, rows: slice, moves: list[Array]) -> dict[str, Any] | None:
    saved = {name: getattr(table.arrays, name).copy() for name in (*_SHOWN, *_TURNS)}
    saved |= {"seed": table.seed, "games": table.games}
    if has_protocol(table.env):
        results = [(seat, dataclasses.asdict(result)) for seat, result in table.results.items()]
        own = copy.deepcopy(table.env.save_state())
        return saved | {"env": own, "results": results, "moves": []}
    if len(moves) > _MOST_MOVES_KEPT:
        return None
    return saved | {"moves": np.array([actions[rows] for actions in moves], np.float32)}
