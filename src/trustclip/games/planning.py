"""Draws up the match in which an agent is evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trustclip.envs.adapters.base import Description
from trustclip.errors import UsageError
from trustclip.games.matches import LineUp, Match, Side
from trustclip.games.roles import Performer, Roles, by_agent
from trustclip.games.stakes import Stakes
from trustclip.games.tables import for_seat, seen_by, table_for
from trustclip.policies.base import Policy
from trustclip.policies.resizing import for_env
from trustclip.settings.config import PPOConfig


def plan_match(
    roles: Roles,
    stakes: Stakes,
    game: Description,
    opponent: Any = None,
    fixed: Mapping[str, Any] | None = None,
    policy: Policy | None = None,
) -> Match:
    """The agent plays each of its sides in turn against an `opponent`, and else all at once.

    The seats of `fixed` stay as it says. So do those that were fixed in training, unless no others
    are left for the opponent. `policy` is the one to score: by default, the first with a seat.
    """
    if not (agents := game.roster.agents):
        if opponent is not None or fixed:
            raise UsageError(f"{'fixed' if fixed else 'an opponent'} needs a PettingZoo env")
        return Match()
    groups = roles.groups(agents)
    as_trained = by_agent(roles.config.fixed, groups, agents)
    is_one_side = bool(as_trained) and not stakes.is_contest
    if opponent is not None and is_one_side:
        as_trained = dict.fromkeys(as_trained, opponent)
    cast = roles.cast(as_trained | by_agent(fixed, groups, agents), agents)
    playing = {
        name: own
        for name, members in groups.items()
        if (own := [agent for agent in members if agents.index(agent) not in cast])
    }
    policy = policy or next((roles.policy_of(own[0]) for own in playing.values()), roles.first)
    own_seats = [seat for seat in range(len(agents)) if seat not in cast]
    if is_one_side or (cast and opponent is None):
        sides: list[Side] = [own_seats] if own_seats else []
    else:
        sides = [sorted(map(agents.index, side)) for side in stakes.sides(playing)]
    # The scored policy's side comes first.
    sides.sort(key=lambda side: all(roles.policy_of(agents[x]) is not policy for x in side))
    fixed_sides = [[x for x in map(agents.index, each) if x in cast] for each in groups.values()]
    every_side = sides + [side for side in fixed_sides if side]

    def line_up(seats: Side, reported: Sequence[Side]) -> LineUp:
        others = {agents[seat]: opponent for seat in own_seats if seat not in seats}
        performers: dict[int, Performer | None] = {**cast, **roles.cast(others, agents)}
        for seat in seats:
            performers[seat] = None if (own := roles.policy_of(agents[seat])) is policy else own
        return LineUp([performers[seat] for seat in range(len(agents))], reported)

    if opponent is None:
        is_team = not (cast or stakes.is_contest) and len(groups) > 1
        legs = [[line_up(own_seats, [own_seats] if is_team else every_side)]]
    elif not sides:
        raise UsageError("fixed names every agent, so none is left to meet the opponent")
    else:
        line_ups = [line_up(side, [side]) for side in sides]
        legs = [[each] for each in line_ups] if len(groups) > 1 else [line_ups]
    match = Match(
        legs,
        agents,
        every_side,
        groups,
        policy,
        has_opponent=opponent is not None,
        has_fixed=bool(cast),
    )
    if not (roles.needs_table or cast or match.has_opponent):
        return match
    return at_a_table(match, game, roles.config)


def at_a_table(match: Match, game: Description, config: PPOConfig) -> Match:
    """The match, with a table for all who play in it. `config` is that of its policy's agent."""

    def fitted(who: Performer | None, agent: str) -> Performer | None:
        return who and for_seat(who, game, agent)

    policy = match.policy
    assert policy is not None
    agents = policy.roster.agents if config.groups else match.agents
    view = seen_by(policy, game, agents)
    legs = [
        [each._replace(performers=[*map(fitted, each.performers, match.agents)]) for each in leg]
        for leg in match.legs
    ]
    policy = for_env(policy, view)
    view.refuse_other_spaces(policy.encoder, policy.codec)
    players = [
        (seat, who or policy)
        for leg in legs
        for each in leg
        for seat, who in enumerate(each.performers)
    ]
    players += [(match.agents.index(agent), policy) for agent in agents]
    distinct = [*{(seat, id(who)): (seat, who) for seat, who in players}.values()]
    return replace(match, legs=legs, table=table_for(game.roster, config, distinct), view=view)
