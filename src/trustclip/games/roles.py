"""An agent's policies, and who plays each agent of its game."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from trustclip.envs.adapters.pettingzoo.seating import Seating
from trustclip.envs.checks import shown
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.settings.config import PPOConfig

Script: TypeAlias = Callable[[Any, str], Any]
"""Is given an observation and the name of its agent, and gives an action as the env takes it."""
Performer: TypeAlias = Policy | Script | Literal["random"]
Groups: TypeAlias = Mapping[str, Sequence[str]]


class Roles:
    """A policy for each group that learns. An env of one agent has one, and no groups."""

    def __init__(
        self, policies: dict[str, Policy], config: PPOConfig, roles_of: Callable[[Any], "Roles"]
    ) -> None:
        """`roles_of` opens an agent, or the path of one, that is to play as `fixed`."""
        self.policies = policies
        self.first = next(iter(policies.values()))
        self._config = config
        self._roles_of = roles_of
        self._opened: dict[Any, Roles] = {}

    @property
    def config(self) -> PPOConfig:
        """The agent's settings. A policy's own are those, with its group's on top."""
        return self._config if self._config.groups else self.first.config

    @config.setter
    def config(self, config: PPOConfig) -> None:
        self._config = config
        for name, policy in self.policies.items():
            policy.config = config.of_group(name)

    @property
    def needs_table(self) -> bool:
        """Whether training is more than one policy in every seat."""
        return bool(self.config.groups or self.config.fixed)

    def groups(self, agents: Sequence[str]) -> Groups:
        """The groups of a game with these agents."""
        if not self.config.groups:
            return {_name_for(agents): agents} if agents else {}
        refuse_misplaced(self.config.members, agents)
        return self.config.members

    def policy_of_group(self, group: str | None) -> Policy:
        """None will do if there is only one."""
        if group is None and len(self.policies) == 1:
            return self.first
        if group not in self.policies:
            names = ", ".join(map(repr, self.policies))
            raise UsageError(f"group must be one that has a policy ({names}), not {shown(group)}")
        return self.policies[group]

    def policy_of(self, agent: Any) -> Policy:
        """None will do if there is only one."""
        if (agent is None and len(self.policies) == 1) or not self.config.groups:
            return self.first
        for policy in self.policies.values():
            if str(agent) in policy.roster.agents:
                return policy
        known = [name for each in self.policies.values() for name in each.roster.agents]
        raise UsageError(
            f"each group has its own policy, so agent must be one of {shown(known)}, "
            f"not {shown(agent)}"
        )

    def policy_of_all(self, agents: Any) -> Policy:
        """For a batch, which has an agent for each row."""
        listed = [agents] if agents is None or isinstance(agents, str) else agents
        first, *others = dict.fromkeys(map(self.policy_of, listed if len(listed) else [None]))
        if others:
            raise UsageError("a batch is for one policy: pass each group's observations apart")
        return first

    def plays(self, agent: str) -> bool:
        return not self.config.groups or any(
            agent in policy.roster.agents for policy in self.policies.values()
        )

    def fixed(self, agents: Sequence[str]) -> dict[int, Performer]:
        """Who plays each seat that is fixed in training."""
        return self.cast(by_agent(self.config.fixed, self.groups(agents), agents), agents)

    def cast(self, given: Mapping[str, Any], agents: Sequence[str]) -> dict[int, Performer]:
        """Who plays each seat. `given` has values of the setting `fixed`, by agent."""
        PPOConfig.model_construct(fixed=given).require("fixed")
        opened = dict(self._opened)
        cast: dict[int, Performer] = {}
        for agent, who in given.items():
            if not (callable(who) or who == "random"):
                roles = opened[who] = opened.get(who) or self._roles_of(who)
                if not roles.plays(agent):
                    raise UsageError(f"the opponent has no policy for {agent!r}")
                who = roles.policy_of(agent)
            cast[agents.index(agent)] = who
        # Those of training stay open, so that a file that is replaced changes no run.
        self._opened = {x: opened[x] for x in opened if x in (self.config.fixed or {}).values()}
        return cast


def groups_for(config: PPOConfig, seating: Seating) -> Groups:
    """Those of the settings, or else one for each set of agents whose spaces are the same."""
    if config.members:
        refuse_misplaced(config.members, seating.agents)
        return config.members
    alike = [[seating.agents[seat] for seat in seats] for seats in seating.alike()]
    names = [_name_for(agents) for agents in alike]
    return {
        name if names.count(name) == 1 else agents[0]: agents
        for name, agents in zip(names, alike, strict=True)
    }


def _name_for(agents: Sequence[str]) -> str:
    """Agents "wolf_0" and "wolf_1" are the group "wolf"."""
    stems = {re.sub(r"[\W_]*\d+$", "", agent) for agent in agents}
    return (stems.pop() if len(stems) == 1 else "") or (agents[0] if len(agents) == 1 else "agents")


def refuse_misplaced(groups: Groups, agents: Sequence[str]) -> None:
    """The settings have already refused an agent that is in two groups."""
    placed = {agent: name for name, members in groups.items() for agent in members}
    for agent in sorted(placed.keys() - set(agents)):
        raise UsageError(
            f"the group {placed[agent]!r} has {agent!r}, but the env's agents are {shown(agents)}"
        )
    for agent in agents:
        if agent not in placed:
            raise UsageError(f"the agent {agent!r} is in no group: add it to one in groups")


def by_agent(
    fixed: Mapping[str, Any] | None, groups: Groups, agents: Sequence[str]
) -> dict[str, Any]:
    """`fixed` names groups or single agents. Of two that name an agent, the later counts."""
    given: dict[str, Any] = {}
    for name, who in (fixed or {}).items():
        if name not in groups and name not in agents:
            raise UsageError(
                f"fixed names {shown(name)}, which is neither a group ({', '.join(groups)}) nor "
                f"an agent {shown(tuple(agents))}"
            )
        given |= dict.fromkeys(groups.get(name, [name]), who)
    return given


def learning_groups(config: PPOConfig, groups: Groups) -> list[str]:
    """Those with an agent that is not fixed."""
    fixed = by_agent(config.fixed, groups, [agent for each in groups.values() for agent in each])
    if not (names := [name for name, agents in groups.items() if set(agents) - fixed.keys()]):
        raise UsageError("fixed names every agent, so none is left to learn")
    return names


def describe_groups(groups: Groups, fixed: Mapping[str, Any] | None) -> str:
    """Such as "groups: wolf (wolf_0, wolf_1); sheep (sheep_0); fixed: sheep"."""
    each = [f"{name} ({', '.join(_few(agents))})" for name, agents in groups.items()]
    return "groups: " + "; ".join(each + ([f"fixed: {', '.join(fixed)}"] if fixed else []))


def _few(agents: Sequence[str]) -> Sequence[str]:
    return agents if len(agents) < 7 else [*agents[:3], f"and {len(agents) - 3:,} more"]
