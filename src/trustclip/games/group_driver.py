"""One group's rows of a game. To its policy, the other groups are part of the env."""

from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import GameArrays, Seating
from trustclip.envs.checks import MASK, InterfaceError
from trustclip.envs.drivers import Driver
from trustclip.envs.requests import Request
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.stepping.episodes import EpisodeEnd, GameEnd, drained

_FLAGS = ("rewards", "terminated", "truncated", "valid", "deciding", "waiting", "game_numbers")


class GroupDriver(Driver):
    """Copies a group's rows out of the driver of a `Table`, as its policy is to see them.

    Where several groups learn, the first one's driver leads: it alone resets, steps and saves the
    game. The `step` of a follower only hands in its actions, and so comes before the leader's.
    """

    _views: list["GroupDriver"]
    """Of a leader: itself, and its followers."""

    def __init__(
        self,
        table: Driver,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        seating: Seating,
        leader: "GroupDriver | None" = None,
    ) -> None:
        agents, n_seats = table.roster.agents, len(seating.agents)
        seats = [*map(agents.index, seating.agents)]
        self._rows = (np.arange(0, table.n_envs, len(agents))[:, None] + seats).ravel()
        super().__init__(len(self._rows), encoder, codec, None, seating)
        assert isinstance(table.arrays, GameArrays)
        self._table, self._source, self._seating = table, table.arrays, seating
        self._own_row = {row: own for own, row in enumerate(self._rows.tolist())}
        self._width = encoder.size - n_seats * seating.agent_index
        self._flat = [
            x.reshape(self.n_envs, -1) for x in (self.observations, self.final_observations)
        ]
        for array in self._flat if seating.agent_index else ():
            array[:, self._width :] = np.tile(np.eye(n_seats), (self.n_envs // n_seats, 1))
        self._leader = leader or self
        self.may_draw_globally = leader is None and table.may_draw_globally
        if leader:
            leader._views.append(self)
            return
        self.generators = table.generators
        self.on_close.callback(table.close)
        self._views = [self]
        self._actions = np.zeros((table.n_envs, table.codec.action_size), np.float32)
        self._is_restored = False

    def reset(self, seed: int | None) -> None:
        if self._leader is self:
            self._table.reset(seed)
        self._forget_ends()
        self._expect_masks(self._has_masks())
        self._copy_rows()

    def _has_masks(self) -> bool:
        """A group that is yet to move has them in `info` if those that have moved do."""
        arrays = self._source
        moved = self._rows if arrays.has_moved[self._rows].any() else slice(None)
        return bool(self._seating.beside_mask or arrays.has_info_mask[moved].any())

    def step(self, actions: Array) -> None:
        codec = self.codec
        self._leader._actions[self._rows, : codec.action_size] = (
            actions * codec.scales + codec.centres
        )
        if self._leader is self:
            self._table.step(self._actions)
            for view in self._views:
                view._copy_rows()

    def _copy_rows(self) -> None:
        rows, own, source = self._rows, self.arrays, self._source
        for name in _FLAGS:
            getattr(own, name)[:] = getattr(source, name)[rows]
        self._flat[0][:, : self._width] = source.observations[rows, : self._width]
        own.states[:] = source.states[rows, : own.states.shape[1]]
        if self.truncated.any():
            self._flat[1][:, : self._width] = source.final_observations[rows, : self._width]
            own.final_states[:] = source.final_states[rows, : own.states.shape[1]]
        if self.masks is not None:
            self.masks[:] = source.masks[rows, : self.codec.mask_size]
        elif self.codec.takes_env_masks and source.has_info_mask[rows].any():
            raise InterfaceError(
                f"{self.roster.agents[0]!r} has an {MASK} in its info, but the first agent to move "
                "has none: give that one a mask of all ones, or put the mask in the observation"
            )

    def drain_episodes(self) -> list[EpisodeEnd]:
        for end in self._table.drain_episodes():
            for view in self._leader._views:
                if end.env in view._own_row:
                    view._episodes.append(end._replace(env=view._own_row[end.env]))
        return drained(self._episodes)

    def drain_games(self) -> list[GameEnd]:
        """Their seats are those of the whole game."""
        return self._table.drain_games()

    def ask(self, request: Request) -> list[Any]:
        return self._table.ask(request)

    def save_generators(self) -> dict[str, Any]:
        return self._table.save_generators() if self._leader is self else {}

    def load_generators(self, seed: int, saved: dict[str, Any]) -> None:
        if self._leader is self:
            self._table.load_generators(seed, saved)

    def save_state(self) -> Any:
        return self._table.save_state() if self._leader is self else {}

    def load_state(self, state: Any) -> bool:
        if self._leader is self:
            self._is_restored = self._table.load_state(state)
        self._copy_rows()
        return self._leader._is_restored
