"""Plays every entrant against every other, on each side of a game."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from trustclip.agent.evaluation import evaluate
from trustclip.agent.ppo import PPO
from trustclip.backends.tensors import Array
from trustclip.diagnosis.actors import RANDOM
from trustclip.envs.stepping.step_limit import StepLimit
from trustclip.errors import UsageError
from trustclip.games.matches import LineUp, Match, Side, return_of
from trustclip.games.planning import at_a_table
from trustclip.games.roles import Groups, Performer, by_agent

Cast: TypeAlias = dict[int, Performer]
"""Who plays each of the seats that an entrant can take."""


def as_fixed(script: Any, groups: Groups) -> Mapping[str, Any]:
    """A baseline of a game is one function for every agent, or one for each group that it plays."""
    return script if isinstance(script, Mapping) else dict.fromkeys(groups, script)


def play_tournament(
    host: PPO,
    agents: Mapping[str, Sequence[PPO]],
    scripts: Mapping[str, Any],
    episodes: int,
    seed: int,
    step_limit: StepLimit,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The `games` and `returns` of a `Tournament`. The envs and the sides are the `host`'s.

    Where entrants have several seeds, the first ones meet, then the second, and so on.
    """
    core, source = host.core, host.core.source()
    # The host's fixed players take no part, and may be scripts that no file holds.
    plan = core.match(source, RANDOM, dict.fromkeys(host.config.fixed or (), RANDOM))
    names = plan.agents
    casts: dict[str, list[Cast]] = {
        name: [_cast_of(each, names) for each in seeds] for name, seeds in agents.items()
    }
    for name, script in {**scripts, RANDOM: RANDOM}.items():
        given = by_agent(as_fixed(script, plan.groups), plan.groups, names)
        casts[name] = [core.roles.cast(given, names)]
    for name, (cast, *_) in casts.items():
        if not any(cast.keys() >= {*side} for side in plan.sides):
            raise UsageError(f"{name} cannot play: it has no whole side of this game")

    n_seeds = max(map(len, casts.values()))
    legs: dict[tuple[int, ...], list[LineUp]] = {}  # with two sides, one game serves them both
    places = {}
    for (at, side), (i, own), (k, other), n in product(
        enumerate(plan.sides), enumerate(casts.values()), enumerate(casts.values()), range(n_seeds)
    ):
        by_seat = [(own if x in side else other) for x in range(len(names))]
        performers = [each[n % len(each)].get(x) for x, each in enumerate(by_seat)]
        if all(performers):
            places[at, i, k, n] = key = tuple(map(id, performers))
            legs.setdefault(key, [LineUp(performers, [side])])
    match = Match([*legs.values()], names, plan.sides, policy=core.policy)
    match = at_a_table(match, core.envs.describe(source), host.config)
    evaluate(core.policy, core.envs, source, episodes, seed, step_limit, match)

    played = dict(zip(legs, match.played, strict=True))
    games = np.full((len(plan.sides), len(casts), len(casts), n_seeds, episodes), np.nan)
    for place, key in places.items():
        games[place] = [return_of(plan.sides[place[0]], results) for results in played[key]]
    returns = {
        name: _against_random(games[:, at, -1, : len(seeds)], len(plan.groups) == 1)
        for at, (name, seeds) in enumerate(casts.items())
    }
    return {_name_of(side, plan): own for side, own in zip(plan.sides, games, strict=True)}, returns


def _cast_of(agent: PPO, names: Sequence[str]) -> Cast:
    roles = agent.core.roles
    return {seat: roles.policy_of(name) for seat, name in enumerate(names) if roles.plays(name)}


def _against_random(by_side: Array, takes_turns: bool) -> Array:
    """As a run is scored: on each side in turn if there is one policy, and else on the first."""
    by_side = by_side[~np.isnan(by_side).all(axis=(1, 2))]
    episodes = np.arange(by_side.shape[2])
    returns: Array = by_side[episodes % len(by_side) * takes_turns, :, episodes].T
    return returns


def _name_of(side: Side, plan: Match) -> str:
    agents = [plan.agents[seat] for seat in side]
    groups = {name: own for name, own in plan.groups.items() if {*own} <= {*agents}}
    return " and ".join(groups if sum(map(len, groups.values())) == len(agents) else agents)
