"""One PettingZoo env, played game after game, with a row of the driver's arrays for each seat.

A seat's transition runs from its decision to its next turn, or to its end. In between, the row is
`waiting`. The step that completes the transition marks it `valid`, and gives its summed reward.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from trustclip.backends.tensors import Array
from trustclip.envs import checks
from trustclip.envs.adapters.pettingzoo.seating import Seating, state_of
from trustclip.envs.checks import MASK, InterfaceError, shown
from trustclip.envs.drivers import StepArrays
from trustclip.envs.episodes import EpisodeEnd, GameEnd, SeatResult, read_end
from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder

_MOST_EMPTY_GAMES = 1000
_NO_INFO: Mapping[str, Any] = {}


class Table(ABC):
    """Each game has a seed of its own, so that its moves are enough to play it again."""

    def __init__(
        self,
        env: Any,
        number: int,
        seating: Seating,
        encoder: ObservationEncoder,
        codec: ActionCodec,
        info_keys: Sequence[str],
        arrays: StepArrays,
    ) -> None:
        """`encoder` is that of an observation alone, and `arrays` are this table's rows."""
        self.env, self.number, self.arrays = env, number, arrays
        self._seating, self._encoder, self._codec = seating, encoder, codec
        self._info_keys = info_keys
        self._seats = {agent: seat for seat, agent in enumerate(env.possible_agents)}
        self._observations, self._finals = (
            [row.reshape(-1)[: encoder.size].reshape(encoder.shape) for row in rows]
            for rows in (arrays.observations, arrays.final_observations)
        )
        self._plain_rows = [row.reshape(encoder.plain_shape) for row in self._observations]
        self._masks = list(arrays.masks)
        # Memory views assign in a third of NumPy's time.
        self._views: Any = StepArrays._make(each.data for each in arrays)
        self.has_masks: bool | None = None
        self.n_steps = self.seed = self.games = 0
        self.to_move: list[int] = []
        self.results: dict[int, SeatResult] = {}
        """So far, of each seat that has been in this game."""
        self.episode_ends: list[EpisodeEnd] = []
        self.game_ends: list[GameEnd] = []
        self._state: Array | None = None

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """Reset the env, and `_ask` those who are to move."""

    @abstractmethod
    def _step(self, seats: list[int], actions: Sequence[Any]) -> None:
        """Take the actions of `seats`, `_settle` what has come of any, and `_ask` who is next."""

    def start(self, seed: int, games: int = 0) -> None:
        """Start the game that follows `games` others since the reset with this seed."""
        self.seed, self.games, self.to_move = seed, games, []
        self.arrays.waiting.fill(False)
        self.arrays.deciding.fill(False)
        for _ in range(_MOST_EMPTY_GAMES):
            self.results, self._state = {}, None
            self._reset(zlib.crc32(b"%d %d" % (seed, self.games)) >> 1 if self.games else seed)
            if self.to_move:
                self.arrays.game_numbers.fill(self.games)
                return
            self._note_game()
        raise InterfaceError("no agent is ever to move after a reset: fill the env's agents")

    def move(self, actions: Sequence[Any]) -> None:
        """`actions` has one for each seat. Only those who are to move are heard."""
        seats, self.to_move, self._state = self.to_move, [], None
        self.n_steps += 1
        for seat in seats:
            self._views.waiting[seat] = True
            self.results[seat].decisions += 1
        self._step(seats, actions)
        if not self.to_move:
            for seat in self.results:  # whoever was removed without a word has ended too
                if self._views.waiting[seat]:
                    self._settle(seat, 0.0, True, False, None, _NO_INFO)
            self._note_game()
            self.start(self.seed, self.games)

    def _note_game(self) -> None:
        self.game_ends.append(GameEnd(self.n_steps, self.number, self.results))
        self.games += 1

    def _seat_of(self, agent: Any) -> int:
        if (seat := self._seats.get(agent)) is None:
            raise InterfaceError(f"the agent {shown(agent)} is not in possible_agents: add it")
        if seat not in self.results:
            self.results[seat] = SeatResult()
        return seat

    def _ask(self, seat: int, observation: Any, info: Mapping[str, Any]) -> None:
        """Show a seat what it is to decide on."""
        own, mask = self._seating.split(observation)
        if self._encoder.is_plain(own):
            self._plain_rows[seat][...] = own
        else:
            self._encoder.write(own, self._observations[seat])
        mask = info.get(MASK) if mask is None else mask
        if self.has_masks is None:
            self.has_masks = mask is not None
        if self.has_masks != (mask is not None):
            raise InterfaceError(f"{MASK} must come with every turn, or with none")
        if self.has_masks and self._codec.mask_size:
            self._codec.write_mask(mask, self._masks[seat])
        if self._seating.state_size:
            self.arrays.states[seat] = self._read_state()
        self._views.deciding[seat] = True
        self.to_move.append(seat)

    def _settle(
        self,
        seat: int,
        reward: Any,
        terminated: bool,
        truncated: bool,
        observation: Any,
        info: Mapping[str, Any],
    ) -> None:
        """Complete a seat's transition. With none open, the reward counts only in the result."""
        views, result = self._views, self.results[seat]
        reward = float(reward) if type(reward) in checks.PLAIN_NUMBERS else checks.as_reward(reward)
        result.score += reward
        if not views.waiting[seat]:
            return
        views.waiting[seat], views.valid[seat], views.rewards[seat] = False, True, reward
        if not (terminated or truncated):
            return
        views.terminated[seat], views.truncated[seat] = terminated, truncated
        if not terminated:
            self._encoder.write(self._seating.split(observation)[0], self._finals[seat])
            if self._seating.state_size:
                self.arrays.final_states[seat] = self._read_state()
        row = self.number * len(self._seats) + seat
        self.episode_ends.append(read_end(self.n_steps, row, info, self._info_keys, False))
        result.info = self.episode_ends[-1].info

    def _read_state(self) -> Array:
        if self._state is None:
            self._state = state_of(self.env)
            if (size := len(self._state)) != (needed := self._seating.state_size):
                raise InterfaceError(f"state() gave {size} numbers, but the critic reads {needed}")
        return self._state


class TurnTable(Table):
    """Of an `AECEnv`, whose `last` gives an agent's rewards since its own last move."""

    def _reset(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self._find_next_turn()

    def _step(self, seats: list[int], actions: Sequence[Any]) -> None:
        self.env.step(actions[seats[0]])
        self._find_next_turn()

    def _find_next_turn(self) -> None:
        env, retired = self.env, []
        while env.agents:
            seat = self._seat_of(agent := env.agent_selection)
            observation, reward, terminated, truncated, info = env.last()
            terminated, truncated, info = _checked(terminated, truncated, info)
            if seat in retired and (terminated or truncated):
                raise InterfaceError(
                    f"{shown(agent)} has ended, and is still to move after step(None): have step "
                    "call self._was_dead_step(action) for such an agent"
                )
            self._settle(seat, reward, terminated, truncated, observation, info)
            if not (terminated or truncated):
                self._ask(seat, observation, info)
                return
            retired.append(seat)
            env.step(None)


class ParallelTable(Table):
    """Of a `ParallelEnv`. Its dicts are read by name, so their order is of no account."""

    def _reset(self, seed: int) -> None:
        observations, infos = checks.results_of("reset", self.env.reset(seed=seed))
        self._ask_all(self.env.agents, _by_agent("observations", observations), infos)

    def _step(self, seats: list[int], actions: Sequence[Any]) -> None:
        agents = self.env.possible_agents
        result = self.env.step({agents[seat]: actions[seat] for seat in seats})
        names = "observations", "rewards", "terminations", "truncations", "infos"
        observations, rewards, terminations, truncations, infos = map(
            _by_agent, names, checks.results_of("step", result)
        )
        staying = [
            agent
            for agent in self.env.agents
            if not (terminations.get(agent) or truncations.get(agent))
        ]
        for seat in seats:
            agent = agents[seat]
            if agent not in rewards:
                raise InterfaceError(f"{shown(agent)} has moved, but is not in the rewards")
            terminated, truncated, info = _checked(
                terminations.get(agent, False),
                truncations.get(agent, False),
                infos.get(agent, _NO_INFO),
            )
            terminated = terminated or not (truncated or agent in staying)
            self._settle(seat, rewards[agent], terminated, truncated, observations.get(agent), info)
        self._ask_all(staying, observations, infos)

    def _ask_all(self, agents: Sequence[Any], observations: Any, infos: Any) -> None:
        for seat in sorted(map(self._seat_of, agents)):
            agent = self.env.possible_agents[seat]
            if agent not in observations:
                raise InterfaceError(f"{shown(agent)} is in agents, but has no observation")
            self._ask(seat, observations[agent], _by_agent("infos", infos).get(agent) or _NO_INFO)


def _checked(terminated: Any, truncated: Any, info: Any) -> tuple[bool, bool, Mapping[str, Any]]:
    if type(terminated) is not bool or type(truncated) is not bool:
        terminated = checks.as_flag("terminated", terminated)
        truncated = checks.as_flag("truncated", truncated)
    return terminated, truncated, info if type(info) is dict else checks.as_info("step", info)


def _by_agent(name: str, values: Any) -> Mapping[Any, Any]:
    if type(values) is dict or isinstance(values, Mapping):
        return values
    raise InterfaceError(f"the {name} are {shown(values)}: return a dict with a key for each agent")
