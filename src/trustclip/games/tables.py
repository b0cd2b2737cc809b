"""Lays out a game's `Table` for those who are to play at it."""

from collections.abc import Sequence

from trustclip.envs.adapters.base import Description
from trustclip.envs.adapters.pettingzoo.seating import Format, Seating, keys_beside_mask
from trustclip.envs.adapters.pettingzoo.table import Table, part_of
from trustclip.envs.checks import shown
from trustclip.envs.roster import Roster
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.sets import Pointer, room_in, sets_in
from trustclip.envs.spaces.tree import leaves, same_layout
from trustclip.errors import UsageError
from trustclip.games.roles import Performer
from trustclip.policies.base import Policy
from trustclip.policies.resizing import for_env
from trustclip.settings.config import PPOConfig


def seats_shown(roster: Roster) -> int:
    """How many columns after an observation say whose it is."""
    return len(roster.agents) if isinstance(roster, Seating) and roster.agent_index else 0


def seen_by(policy: Policy, game: Description, agents: Sequence[str]) -> Description:
    """The game as `policy` sees it in these agents' seats, when it only plays."""
    return part_of(game, agents, bool(seats_shown(policy.roster)), critic_state=False)


def for_seat(who: Performer, game: Description, agent: str) -> Performer:
    """A policy that reads sets is fitted to the number of rows in this agent's seat."""
    if isinstance(who, Policy) and who.design.reads_sets:
        return for_env(who, seen_by(who, game, [agent]))
    return who


def table_for(
    game: Roster, config: PPOConfig, players: Sequence[tuple[int, Performer]], state_size: int = 0
) -> Table:
    """A table at which each of these can take its seat."""
    assert isinstance(game, Seating)
    readers = {
        seat: who.roster.formats(who.encoder, who.codec)[0]  # type: ignore[attr-defined]
        for seat, who in players
        if isinstance(who, Policy) and who.design.reads_sets
    }
    table = Table.around(game, state_size, pointing_seats(game, config) | readers)
    for seat, who in players:
        _refuse_misfit(who, table.seat_formats[seat], game.agents[seat], len(game.agents))
    return table


def pointing_seats(game: Seating, config: PPOConfig) -> dict[int, Format]:
    """Those whose group has a `pointer`. Random moves there must know which rows are absent."""
    formats: dict[int, Format] = {}
    for name, agents in (config.members or {"": [*game.agents]}).items():
        seats = [*map(game.agents.index, agents)]
        observation_space, action_space = game.spaces[seats[0]]
        seating = Seating(game.agents, keys_beside_mask(observation_space), False, 0)
        space, choice = seating.policy_space(observation_space), config.of_group(name).pointer
        if choice and sets_in(space):
            pointer, codec = Pointer.of(space, action_space, choice), ActionCodec(action_space)
            encoder = ObservationEncoder(space, nested_images=False, room=room_in(space, pointer))
            codec.point(pointer, encoder.sets)
            formats |= dict.fromkeys(seats, Format(seating, encoder, codec))
    return formats


def _refuse_misfit(who: Performer, seat: Format, agent: str, n_seats: int) -> None:
    """A policy reads the seat's row, so their entries must also come in the same order."""
    if not isinstance(who, Policy):
        return
    n_known = seats_shown(who.roster)
    seen = who.encoder.space["observation"] if n_known else who.encoder.space  # type: ignore[index]
    pairs = {
        "observation": (seen, seat.encoder.space),
        "action": (who.codec.space, seat.codec.space),
    }
    for role, (own, needed) in pairs.items():
        paths = [[leaf.path for leaf in leaves(each, role)] for each in (own, needed)]
        if paths[0] != paths[1] or not same_layout(own, needed, role):
            raise UsageError(
                f"the policy that is to play {agent!r} has the {role} space {shown(own)}, "
                f"not {shown(needed)}"
            )
    if who.encoder.size - n_known != seat.encoder.size:
        raise UsageError(f"the policies that are to play {agent!r} must agree on pointer")
    if n_known not in (0, n_seats) and agent not in who.roster.agents:
        raise UsageError(
            f"the policy that is to play {agent!r} knows {n_known} seats, not {n_seats}"
        )
