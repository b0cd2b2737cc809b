"""A game whose agents have different policies. Its driver's rows fit any of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.base import Description
from trustclip.envs.adapters.pettingzoo.seating import Format, Seating, keys_beside_mask
from trustclip.envs.drivers import DriverConfig
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.sets import MOST_ROWS, Room, sets_in


@dataclass(frozen=True)
class Table(Seating):
    """Each seat uses the first columns of its row, and its actions are in the env's own units.

    So the driver, in this process or in workers, knows nothing of who plays.
    """

    seat_formats: tuple[Format, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def around(cls, game: Seating, state_size: int, set_readers: Mapping[int, Format]) -> Self:
        """`set_readers` says, for some seats, how their policy lays out sets and points at them."""
        formats = {}
        for seats in game.alike():
            usual = next((set_readers[seat] for seat in seats if seat in set_readers), None)
            shared = _format(game, seats[0], usual)
            for seat in seats:
                is_usual = set_readers.get(seat, usual) is usual
                formats[seat] = shared if is_usual else _format(game, seat, set_readers[seat])
        in_order = tuple(formats[seat] for seat in range(len(game.agents)))
        return cls(game.agents, (), False, state_size, game.spaces, in_order)

    def fit(self, config: DriverConfig) -> DriverConfig:
        """`config`, with rows that are wide enough for every seat."""
        widest = spaces.Box(-np.inf, np.inf, (max(x.encoder.size for x in self.seat_formats),))
        every_action = spaces.Tuple([self.spaces[seats[0]][1] for seats in self.alike()])
        encoder, codec = ObservationEncoder(widest), ActionCodec(every_action)
        return config._replace(encoder=encoder, codec=codec, roster=self)

    def formats(self, *_: Any) -> list[Format]:
        return [*self.seat_formats]

    def decode(self, formats: Sequence[Format], actions: Array) -> Sequence[Any]:
        by_seat = [
            each.codec.each(actions[seat :: len(formats), : each.codec.action_size])
            for seat, each in enumerate(formats)
        ]
        return [*chain(*zip(*by_seat, strict=True))]


def _format(game: Seating, seat: int, reader: Format | None) -> Format:
    observation_space, action_space = game.spaces[seat]
    own = Seating(game.agents, keys_beside_mask(observation_space), False, 0)
    space, codec = own.policy_space(observation_space), ActionCodec(action_space)
    room: Room = {leaf.path: MOST_ROWS for leaf in sets_in(space) if leaf.is_sequence}
    if reader:
        room = reader.encoder.room
        codec.point(reader.codec.pointer, reader.codec.sets)
    return Format(own, ObservationEncoder(space, nested_images=not room, room=room), codec)


def part_of(
    game: Description, agents: Sequence[str], agent_index: bool, critic_state: bool
) -> Description:
    """The game as the policy of these agents sees it. They must have the same spaces."""
    seating = game.roster
    assert isinstance(seating, Seating)
    seats = sorted(map(seating.agents.index, agents))
    own = replace(
        seating,
        agents=tuple(seating.agents[seat] for seat in seats),
        beside_mask=keys_beside_mask(seating.spaces[seats[0]][0]),
        agent_index=agent_index,
        state_size=seating.state_size * critic_state,
        spaces=tuple(seating.spaces[seat] for seat in seats),
    )
    own.refuse_different_spaces()
    observation_space, action_space = own.spaces[0]
    return game._replace(observation_space=observation_space, action_space=action_space, roster=own)
