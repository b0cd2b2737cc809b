"""What the games of training have shown of who is on whose side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.games.roles import Groups


@dataclass
class Stakes:
    """Of the agents that learn. Those whose returns have never differed are one side."""

    saw_score: bool = False
    saw_nonzero_sum: bool = False
    saw_winner_and_loser: bool = False
    saw_shared_fate: bool = False
    """In some game, all gained or all lost."""
    agent_sides: dict[str, int] = field(default_factory=dict)
    group_sides: dict[str, int] = field(default_factory=dict)
    is_of_other_env: bool = False
    """Then it serves evaluations only until training has played a game of the present env."""

    def add(self, returns: Array, agents: Sequence[str], groups: Groups) -> None:
        """`returns` has a row for each game, and a column for each agent."""
        at_stake = abs(returns).sum(axis=1)
        self.saw_score |= bool(at_stake.any())
        self.saw_nonzero_sum |= is_nonzero_sum(returns)
        lowest, highest = returns.min(axis=1), returns.max(axis=1)
        self.saw_winner_and_loser |= bool(((lowest < 0) & (highest > 0)).any())
        self.saw_shared_fate |= bool(((lowest > 0) | (highest < 0)).any())
        by_agent = dict(zip(agents, returns.T, strict=True))
        self.agent_sides = _split(self.agent_sides, by_agent)
        means = {
            name: exact_mean(np.array(own))
            for name, members in groups.items()
            if (own := [by_agent[agent] for agent in members if agent in by_agent])
        }
        self.group_sides = _split(self.group_sides, means)

    @property
    def is_contest(self) -> bool:
        """Whether a mean over all the agents would be one over opposed sides."""
        is_zero_sum = self.saw_score and not self.saw_nonzero_sum
        has_losers = self.saw_winner_and_loser and not self.saw_shared_fate
        return is_zero_sum or has_losers or any(self.group_sides.values())

    def sides(self, groups: Groups) -> list[list[str]]:
        """The agents of each side. Where nothing has told any apart, each plays for itself."""
        if any(self.group_sides.values()) or (len(groups) > 1 and not self.is_contest):
            sides = _together([*groups], self.group_sides)
            return [[agent for name in side for agent in groups[name]] for side in sides]
        return _together([agent for each in groups.values() for agent in each], self.agent_sides)

    def save_state(self) -> dict[str, Any]:
        return {
            "had_winner": self.saw_score,
            "had_surplus": self.saw_nonzero_sum,
            "had_loser": self.saw_winner_and_loser,
            "had_shared_fate": self.saw_shared_fate,
            "agent_sides": [*self.agent_sides.items()],
            "group_sides": [*self.group_sides.items()],
            "is_of_other_env": self.is_of_other_env,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """An older run goes on being a contest only if it is zero-sum."""
        return cls(
            state["had_winner"],
            state["had_surplus"],
            state.get("had_loser", False),
            state.get("had_shared_fate", True),
            dict(state.get("agent_sides", ())),
            dict(state.get("group_sides", ())),
            state.get("is_of_other_env", False),
        )


def is_nonzero_sum(returns: Array) -> bool:
    """`returns` has a row for each game."""
    return bool((abs(returns.sum(axis=1)) > 1e-5 * abs(returns).sum(axis=1)).any())


def exact_mean(rows: Array) -> Array:
    """The mean of equal rows is that very row, however many there are."""
    mean: Array = rows[0] + (rows - rows[0]).mean(axis=0)
    return mean


def _split(sides: Mapping[str, int], returns: Mapping[str, Array]) -> dict[str, int]:
    """Number the sides anew, so that those whose returns differ are on different ones."""
    numbers: dict[tuple[int, bytes], int] = {}
    return {
        name: numbers.setdefault((sides.get(name, 0), (own + 0.0).tobytes()), len(numbers))
        for name, own in returns.items()  # adding 0 makes -0 a plain 0
    }


def _together(names: Sequence[str], sides: Mapping[str, int]) -> list[list[str]]:
    found: dict[object, list[str]] = {}
    for name in names:
        found.setdefault(sides.get(name, name), []).append(name)
    return [*found.values()] if len(found) > 1 else [[name] for name in names]
