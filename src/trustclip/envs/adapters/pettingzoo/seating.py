"""Who plays a PettingZoo env, and what their policy is shown of it."""

import sys
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from trustclip.backends.tensors import Array, to_numpy
from trustclip.envs.checks import MASK, InterfaceError, shown
from trustclip.envs.generators import GlobalGenerators
from trustclip.envs.roster import Roster
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Space, same_layout, stored_key
from trustclip.envs.stepping.arrays import StepArrays
from trustclip.errors import UsageError

_ROLES = ("observation", "action")
_STORED = ("agents", "beside_mask", "agent_index", "state_size")


def takes_turns(game: Any) -> bool:
    return isinstance(game, sys.modules["pettingzoo"].AECEnv)


@dataclass
class GameArrays(StepArrays):
    """A row for each seat of each env."""

    waiting: Array
    """The seat has decided, and what comes of that is not known yet."""
    game_numbers: Array
    has_moved: Array
    has_info_mask: Array
    """Whether the seat has had a turn since its driver was made, and if that came with one."""


class Format(NamedTuple):
    """How one seat's observations, masks and actions lie in its row."""

    seating: "Seating"
    encoder: ObservationEncoder
    """Without the agent's index."""
    codec: ActionCodec


@dataclass(frozen=True)
class Seating(Roster):
    """The agents of a PettingZoo env. Seat s of env i has row i * n_seats + s."""

    agents: tuple[str, ...]
    """The names of `possible_agents`. An agent's place here is its seat."""
    beside_mask: tuple[str, ...]
    """If an observation is a dict that holds the mask, its other keys."""
    agent_index: bool
    """Whether the policy is shown the seat."""
    state_size: int
    spaces: tuple[tuple[Space, Space], ...] = field(default=(), repr=False, compare=False)
    """Each agent's observation and action space. A checkpoint does not keep them."""

    @classmethod
    def of(cls, game: Any, agent_index: bool, critic_state: bool) -> Self:
        each = spaces_of(game)
        state_size = 0
        if critic_state:
            with GlobalGenerators().in_use():
                game.reset(seed=0)
                state_size = len(state_of(game))
        agents = tuple(map(str, game.possible_agents))
        return cls(agents, keys_beside_mask(each[0][0]), agent_index, state_size, each)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        agents, beside_mask = tuple(stored["agents"]), stored_key(list(stored["beside_mask"]))
        return cls(agents, beside_mask, bool(stored["agent_index"]), int(stored["state_size"]))

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    def alike(self) -> list[list[int]]:
        """The seats, in sets whose spaces are the same."""
        sets: list[list[int]] = []
        for seat, own in enumerate(self.spaces):
            same = (x for x in sets if all(map(same_layout, own, self.spaces[x[0]], _ROLES)))
            if not (found := next(same, [])):
                sets.append(found)
            found.append(seat)
        return sets

    def refuse_different_spaces(self) -> None:
        for seat, *_ in self.alike()[1:]:
            for role, one, other in zip(_ROLES, self.spaces[0], self.spaces[seat], strict=True):
                if not same_layout(other, one, role):
                    raise UsageError(
                        f"{self.agents[0]!r} and {self.agents[seat]!r} share a policy, but their "
                        f"{role} spaces are {shown(one)} and {shown(other)}: they need a group each"
                    )

    def formats(self, encoder: ObservationEncoder, codec: ActionCodec) -> list[Format]:
        """For each seat, in a driver that has this encoder and codec."""
        if self.agent_index:
            room = {path[1:]: n_rows for path, n_rows in encoder.room.items()}
            encoder = ObservationEncoder(encoder.space["observation"], room=room)  # type: ignore[index]
        return [Format(self, encoder, codec)] * len(self.agents)

    def decode(self, formats: Sequence[Format], actions: Array) -> Sequence[Any]:
        """The rows of one or more games, as the env takes them."""
        return formats[0].codec.each(actions)

    def with_state_size(self, size: int) -> Self:
        return replace(self, state_size=size)

    def blank_arrays(
        self, n_rows: int, encoder: ObservationEncoder, codec: ActionCodec
    ) -> GameArrays:
        return GameArrays(
            **vars(StepArrays.blank(n_rows, encoder, codec, self.state_size)),
            waiting=np.zeros(n_rows, bool),
            game_numbers=np.zeros(n_rows, np.int64),
            has_moved=np.zeros(n_rows, bool),
            has_info_mask=np.zeros(n_rows, bool),
        )

    def name_of(self, row: int) -> str:
        env, seat = divmod(row, len(self.agents))
        return f"env {env}, for {shown(self.agents[seat])},"

    def mask_columns(self, encoder: ObservationEncoder, codec: ActionCodec) -> list[int]:
        return []  # `split` has taken the mask out

    def policy_space(self, space: Any) -> Space:
        kept = self.split(space)[0]
        inner: Space = spaces.Dict(list(kept.items())) if isinstance(kept, dict) else kept
        if not self.agent_index:
            return inner
        return spaces.Dict([("observation", inner), ("agent", spaces.Discrete(len(self.agents)))])

    def split(self, observation: Any) -> tuple[Any, Any]:
        """An observation as the env gives it, without its mask, and that mask if it held one."""
        if not self.beside_mask:
            return observation, None
        try:
            if len(self.beside_mask) == 1:
                return observation[self.beside_mask[0]], observation[MASK]
            return {key: observation[key] for key in self.beside_mask}, observation[MASK]
        except (LookupError, TypeError) as error:
            raise InterfaceError(
                f"the observation is {shown(observation)}, but observation_space declares a dict "
                f"of {', '.join(map(str, [*self.beside_mask, MASK]))}"
            ) from error

    def as_seen(self, observation: Any, action_mask: Any, agent: Any) -> tuple[Any, Any]:
        keys = {*map(str, observation)} if isinstance(observation, Mapping) else set()
        if keys and keys <= {*self.agents}:
            raise UsageError(
                "this holds several agents' observations: pass one, observations[agent]"
            )
        inner, mask = self.split(observation)
        mask = mask if action_mask is None else action_mask
        if not self.agent_index:
            return inner, mask
        if str(agent) not in self.agents:
            raise UsageError(
                f"this agent trained with agent_index, so it must be told whose observation this "
                f"is: agent must be one of {shown(self.agents)}, not {shown(agent)}"
            )
        return {"observation": inner, "agent": self.agents.index(str(agent))}, mask

    def batch_as_seen(self, observations: Any, action_masks: Any, agents: Any) -> tuple[Any, Any]:
        if isinstance(observations, Mapping) or not isinstance(observations, Sized):
            raise UsageError("expected a list of observations, such as list(observations.values())")
        n_rows = len(observations)
        masks, names = ([None] * n_rows if x is None else x for x in (action_masks, agents))
        if isinstance(names, str) or not n_rows == len(masks) == len(names):
            raise UsageError(
                f"action masks and agents must be lists of {n_rows}, like the observations"
            )
        seen = [*map(self.as_seen, observations, masks, names)]  # type: ignore[call-overload]
        has_masks = any(mask is not None for _, mask in seen)
        return [each for each, _ in seen], [mask for _, mask in seen] if has_masks else None


def spaces_of(game: Any) -> tuple[tuple[Space, Space], ...]:
    """Each agent's observation and action space."""
    agents = getattr(game, "possible_agents", None)
    if not agents:
        raise UsageError("the env has no possible_agents: list every agent that may ever play")

    def checked(agent: Any, role: str) -> Space:
        if not isinstance(space := getattr(game, f"{role}_space")(agent), spaces.Space):
            raise UsageError(f"{role}_space({agent!r}) is {shown(space)}: give a Gymnasium space")
        return space

    return tuple((checked(agent, "observation"), checked(agent, "action")) for agent in agents)


def keys_beside_mask(space: Space) -> tuple[str, ...]:
    holds_mask = isinstance(space, spaces.Dict) and MASK in space.spaces
    return tuple(key for key in space if key != MASK) if holds_mask else ()  # type: ignore[attr-defined]


def state_of(game: Any) -> Array:
    try:
        given = game.state()
    except (NotImplementedError, TypeError) as error:
        # Some envs keep something else under that name, which hides the method.
        if isinstance(error, TypeError) and callable(game.unwrapped.state):
            raise
        raise InterfaceError("critic_state needs a state() method, and the env has none") from error
    state = to_numpy(given).ravel()
    if state.dtype.kind not in "biuf" or not (state.size and np.isfinite(state).all()):
        raise InterfaceError(f"state() gave {shown(given)}: return an array of finite numbers")
    return state
