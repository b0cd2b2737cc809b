"""One PettingZoo env, played game after game, with a row of the driver's arrays for each seat.

A seat's transition runs from its decision to its next turn, or to its end. In between, the row is
`waiting`. The step that completes the transition marks it `valid`, and gives its summed reward.
"""

import dataclasses
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs import checks
from trustclip.envs.adapters.pettingzoo.seating import Format, GameArrays, Seating, state_of
from trustclip.envs.adapters.pettingzoo.table import Table
from trustclip.envs.checks import MASK, InterfaceError, shown
from trustclip.envs.drivers import DriverConfig
from trustclip.envs.saving import (
    has_protocol,
    load_np_random,
    load_own_state,
    own_state,
    save_np_random,
)
from trustclip.envs.stepping.episodes import EpisodeEnd, GameEnd, SeatResult, read_end
from trustclip.envs.stepping.info_keys import Tally
from trustclip.errors import users_code

_MOST_EMPTY_GAMES = 1000
_MOST_MOVES_KEPT = 10_000
_SHOWN = ("observations", "masks", "states")
_TURNS = ("deciding", "waiting", "game_numbers")
_STATELESS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "ClipOutOfBoundsWrapper")
_NO_INFO: Mapping[str, Any] = {}


class GameRunner(ABC):
    """Plays one env. Each game has a seed of its own, so its moves are enough to replay it."""

    def __init__(
        self,
        env: Any,
        config: DriverConfig,
        formats: Sequence[Format],
        episodes: list[EpisodeEnd],
        games: list[GameEnd],
    ) -> None:
        """`config` has this env's number and rows. What ends is appended to the two lists."""
        assert isinstance(config.roster, Seating)
        assert isinstance(config.arrays, GameArrays)
        arrays, encoders = config.arrays, [each.encoder for each in formats]
        self.env, self.number, self.arrays = env, config.first, arrays
        self._seating, self._formats = config.roster, formats
        self._info_keys = config.info_keys
        self._episode_ends = episodes
        self._game_ends = games
        self._tally = Tally(config.info_keys)
        self._seats = {agent: seat for seat, agent in enumerate(env.possible_agents)}
        self._observations, self._finals = (
            [row.ravel()[: x.size].reshape(x.shape) for row, x in zip(rows, encoders, strict=True)]
            for rows in (arrays.observations, arrays.final_observations)
        )
        self._plain_rows = [*map(np.reshape, self._observations, (x.plain_shape for x in encoders))]
        self._masks = [arrays.masks[at, : each.codec.mask_size] for at, each in enumerate(formats)]
        # Memory views assign in a third of NumPy's time.
        self._views: Any = arrays.map(memoryview)
        self._evaluating = config.evaluating
        self.has_masks: bool | None = None
        """Whether every turn comes with a mask. At a `Table`, each seat has its own habit."""
        self._seat_has_masks: list[bool | None] = [None] * len(formats)
        self.n_steps = self.seed = self.games = 0
        self.to_move: list[int] = []
        self._moves: list[Array] = []
        """Every seat's sampled action, at each move of this game so far."""
        self.results: dict[int, SeatResult] = {}
        """The result so far of each seat that has been in this game."""
        self._state: Array | None = None

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """Reset the env, and call `_show` for each seat that is to move."""

    @abstractmethod
    def _step(self, seats: list[int], actions: Sequence[Any]) -> None:
        """Take the actions of `seats`, `_complete` any transitions, and `_show` who moves next."""

    def start(self, seed: int, games: int = 0) -> None:
        """Start the game that follows `games` others since the reset with this seed."""
        self.seed, self.games, self.to_move, self._moves = seed, games, [], []
        self._tally.clear()
        self.arrays.waiting.fill(False)
        self.arrays.deciding.fill(False)
        for _ in range(_MOST_EMPTY_GAMES):
            self.results = {}
            self._state = None
            self._reset(zlib.crc32(b"%d %d" % (seed, self.games)) >> 1 if self.games else seed)
            if self.to_move:
                self.arrays.game_numbers.fill(self.games)
                return
            self._note_game()
        raise InterfaceError("no agent is ever to move after a reset: fill the env's agents")

    def move(self, actions: Sequence[Any], sampled: Array) -> None:
        """`actions` has one for each seat. Only those of the seats to move are used."""
        seats = self.to_move
        self.to_move = []
        self._state = None
        self.n_steps += 1
        if not seats:  # it has played its game of an evaluation
            return
        if len(self._moves) <= _MOST_MOVES_KEPT:
            self._moves.append(sampled)
        for seat in seats:
            self._views.waiting[seat] = True
            self.results[seat].decisions += 1
        self._step(seats, actions)
        if not self.to_move:
            for seat in self.results:  # an agent removed with no flag set has ended too
                if self._views.waiting[seat]:
                    self._complete(seat, 0.0, True, False, None, _NO_INFO)
            self._note_game()
            if not self._evaluating:
                self.start(self.seed, self.games)

    def save_state(self) -> dict[str, Any] | None:
        saved = {name: getattr(self.arrays, name).copy() for name in (*_SHOWN, *_TURNS)}
        saved |= {"seed": self.seed, "games": self.games}
        if (layer := _layer_with_state(self.env)) is not None and (state := own_state(layer)):
            results = [(seat, dataclasses.asdict(result)) for seat, result in self.results.items()]
            saved |= {"env": state["state"], "random": save_np_random(self.env)}
            saved["tallies"] = [*map(self._tally.save_state, map(self._row, self._seats.values()))]
            return saved | {"results": results, "moves": []}
        if len(self._moves) > _MOST_MOVES_KEPT:
            return None
        return saved | {"moves": np.array(self._moves, np.float32)}

    def load_state(self, saved: dict[str, Any]) -> bool:
        """Restore the env's own state if it gave one, and else play the game's moves again."""
        layer = _layer_with_state(self.env)
        if "moves" not in saved or ("env" in saved and layer is None):
            return False
        seed, games = saved["seed"], saved["games"]
        with users_code():
            self.start(seed, games)
        if "env" not in saved:
            return self._replay(saved)
        load_own_state(layer, saved["env"])
        load_np_random(self.env, saved.get("random"))
        for name in *_SHOWN, *_TURNS:
            getattr(self.arrays, name)[...] = saved[name]
        for seat, tally in enumerate(saved.get("tallies", ())):
            self._tally.load_state(self._row(seat), tally)
        self.to_move = np.flatnonzero(saved["deciding"]).tolist()
        self.results = {seat: SeatResult(**result) for seat, result in saved["results"]}
        return True

    def _replay(self, saved: dict[str, Any]) -> bool:
        arrays, deciding = self.arrays, self.arrays.deciding
        for move in saved["moves"]:
            # In an env that does not follow its seed, the same move may now be illegal.
            for seat in self.to_move:
                codec = self._formats[seat].codec
                if not codec.allows(move[[seat], : codec.action_size], self._masks[seat][None]):
                    return False
            deciding[:] = False
            actions = self._seating.decode(self._formats, move)
            with users_code():
                self.move(actions, move)
            self.n_steps -= 1  # ends are sorted by step, so every env must count the same ones
        seated = deciding | arrays.waiting
        return all(np.array_equal(getattr(arrays, name), saved[name]) for name in _TURNS) and all(
            np.array_equal(getattr(arrays, name)[seated], saved[name][seated]) for name in _SHOWN
        )

    def _note_game(self) -> None:
        self._game_ends.append(GameEnd(self.n_steps, self.number, self.results))
        self.games += 1

    def _row(self, seat: int) -> int:
        return self.number * len(self._seats) + seat

    def _seat_of(self, agent: Any) -> int:
        if (seat := self._seats.get(agent)) is None:
            raise InterfaceError(f"the agent {shown(agent)} is not in possible_agents: add it")
        if seat not in self.results:
            self.results[seat] = SeatResult()
        return seat

    def _show(self, seat: int, observation: Any, info: Mapping[str, Any]) -> None:
        """Show a seat what it is to decide on."""
        seating, encoder, codec = self._formats[seat]
        inner, mask = seating.split(observation)
        if encoder.is_plain(inner):
            self._plain_rows[seat][...] = inner
        else:
            encoder.write(inner, self._observations[seat])
        mask = info.get(MASK) if mask is None else mask
        if self._seat_has_masks[seat] is not (mask is not None):
            self._note_first_turn(seat, mask is not None)
        if mask is not None and codec.mask_size:
            codec.write_mask(mask, self._masks[seat])
        if self._seating.state_size:
            self.arrays.states[seat] = self._read_state()
        self._views.deciding[seat] = True
        self.to_move.append(seat)

    def _note_first_turn(self, seat: int, has_mask: bool) -> None:
        is_first = self._seat_has_masks[seat] is None
        if not is_first or self.has_masks not in (None, has_mask):
            raise InterfaceError(f"{MASK} must come with every turn, or with none")
        if not isinstance(self._seating, Table):
            self.has_masks = has_mask
        self._seat_has_masks[seat] = has_mask
        self.arrays.has_moved[seat] = True
        self.arrays.has_info_mask[seat] = has_mask and not self._formats[seat].seating.beside_mask

    def _complete(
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
        reward = checks.as_reward(reward)
        result.score += reward
        if not views.waiting[seat]:
            return
        views.waiting[seat], views.valid[seat], views.rewards[seat] = False, True, reward
        if self._tally.keys:
            self._tally.add(self._row(seat), info)
        if not (terminated or truncated):
            return
        views.terminated[seat], views.truncated[seat] = terminated, truncated
        if not terminated:
            seating, encoder, _ = self._formats[seat]
            encoder.write(seating.split(observation)[0], self._finals[seat])
            if self._seating.state_size:
                self.arrays.final_states[seat] = self._read_state()
        end = read_end(self.n_steps, self._row(seat), info, self._info_keys, False, self._tally)
        self._episode_ends.append(end)
        result.info = end.info

    def _read_state(self) -> Array:
        if self._state is None:
            self._state = state_of(self.env)
            if (size := len(self._state)) != (needed := self._seating.state_size):
                raise InterfaceError(f"state() gave {size} numbers, but the critic reads {needed}")
        return self._state


class AecRunner(GameRunner):
    """Plays an `AECEnv`, whose `last` gives an agent's rewards since its own last move."""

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
            terminated, truncated = checks.as_flags(terminated, truncated)
            info = checks.as_info("step", info)
            if seat in retired and (terminated or truncated):
                raise InterfaceError(
                    f"{shown(agent)} has ended, and is still to move after step(None): have step "
                    "call self._was_dead_step(action) for such an agent"
                )
            self._complete(seat, reward, terminated, truncated, observation, info)
            if not (terminated or truncated):
                self._show(seat, observation, info)
                return
            retired.append(seat)
            env.step(None)


class ParallelRunner(GameRunner):
    """Plays a `ParallelEnv`. Its dicts are read by name, so their order does not matter."""

    def _reset(self, seed: int) -> None:
        observations, infos = checks.results_of("reset", self.env.reset(seed=seed))
        self._show_all(self.env.agents, _by_agent("observations", observations), infos)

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
            flags = terminations.get(agent, False), truncations.get(agent, False)
            terminated, truncated = checks.as_flags(*flags)
            terminated = terminated or not (truncated or agent in staying)
            last = observations.get(agent)
            info = checks.as_info("step", infos.get(agent, _NO_INFO))
            self._complete(seat, rewards[agent], terminated, truncated, last, info)
        self._show_all(staying, observations, infos)

    def _show_all(self, agents: Sequence[Any], observations: Any, infos: Any) -> None:
        for seat in sorted(map(self._seat_of, agents)):
            agent = self.env.possible_agents[seat]
            if agent not in observations:
                raise InterfaceError(f"{shown(agent)} is in agents, but has no observation")
            self._show(seat, observations[agent], _by_agent("infos", infos).get(agent) or _NO_INFO)


def _layer_with_state(env: Any) -> Any:
    """The layer to ask for the game's state, or None. Wrappers forward the methods unaware."""
    while type(env).__name__ in _STATELESS:
        env = env.env
    return env if has_protocol(env) else None


def _by_agent(name: str, values: Any) -> Mapping[Any, Any]:
    if type(values) is dict or isinstance(values, Mapping):
        return values
    raise InterfaceError(f"the {name} are {shown(values)}: return a dict with a key for each agent")
