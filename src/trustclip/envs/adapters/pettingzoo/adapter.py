"""PettingZoo's envs. A step is one move in each env: one agent's, or all at once."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.adapters.base import Adapter, identity_of
from trustclip.envs.adapters.pettingzoo.runners import AecRunner, GameRunner, ParallelRunner
from trustclip.envs.adapters.pettingzoo.seating import Seating, spaces_of, takes_turns
from trustclip.envs.checks import MASK_COMES_AND_GOES, InterfaceError, calling
from trustclip.envs.drivers import Driver, DriverConfig
from trustclip.envs.saving import all_or_none
from trustclip.envs.spaces.tree import Space
from trustclip.envs.stepping.episodes import GameEnd, drained
from trustclip.errors import UsageError

GAME_PACKAGES = ("pettingzoo", "mpe2")
_REGISTRIES = "pettingzoo.env_registry.registration"


class PettingZooAdapter(Adapter):
    """An `AECEnv` or a `ParallelEnv`."""

    registries = (f"{_REGISTRIES}:aec_registry", f"{_REGISTRIES}:parallel_registry")

    @staticmethod
    def accepts(thing: Any) -> bool:
        pettingzoo = sys.modules.get("pettingzoo")  # whoever has such an env has imported it
        return bool(pettingzoo and isinstance(thing, pettingzoo.AECEnv | pettingzoo.ParallelEnv))

    @staticmethod
    def make(env_id: str, n_envs: int, kwargs: Mapping[str, Any]) -> Any:
        return _make(spec, **kwargs) if (spec := _spec_of(env_id)) else None

    def spaces(self) -> tuple[Space, Space]:
        """The first agent's. The roster has those of all."""
        return spaces_of(self.env)[0]

    def driver(self, envs: Sequence[Any], config: DriverConfig) -> Driver:
        return GameDriver(envs, config)

    def identity(self) -> dict[str, str]:
        return identity_of(self.env.unwrapped)

    def roster(self, agent_index: bool, critic_state: bool) -> Seating:
        return Seating.of(self.env, agent_index, critic_state)

    def time_limit(self) -> int:
        cycles = getattr(self.env.unwrapped, "max_cycles", 0)
        return cycles * len(self.env.possible_agents) if isinstance(cycles, int) else 0


def _spec_of(env_id: str) -> Any:
    """The id's entry in PettingZoo's registry, or None. Agents move at once where they can."""
    module, _, name = env_id.rpartition(":")
    pettingzoo = sys.modules.get("pettingzoo")
    if not pettingzoo or (name in gym.registry and module not in GAME_PACKAGES):
        return None
    for kind in "parallel", "aec":
        try:
            return pettingzoo.spec(kind, name)
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
            problem = error
    if module in GAME_PACKAGES:
        raise UsageError(problem)
    return None


def _make(spec: Any, /, **kwargs: Any) -> Any:
    try:
        return spec.make(**kwargs)
    except ImportError as error:
        raise UsageError(f"{error}; try pip install 'pettingzoo[{spec.namespace}]'") from error
    except AssertionError as error:  # PettingZoo's envs check their arguments with assert
        raise UsageError(error) from error


class GameDriver(Driver):
    """Steps a runner for each env."""

    def __init__(self, envs: Sequence[Any], config: DriverConfig) -> None:
        encoder, seating = config.encoder, config.roster
        assert isinstance(seating, Seating)
        n_seats = len(seating.agents)
        super().__init__(len(envs) * n_seats, encoder, config.codec, config.arrays, seating)
        self.envs = envs
        if seating.agent_index:  # a row's seat never changes, so it is written once
            for array in self.observations, self.final_observations:
                array[:, -n_seats:] = np.tile(np.eye(n_seats), (len(envs), 1))
        self._formats = seating.formats(encoder, config.codec)
        self._decode = seating.decode
        kind = AecRunner if takes_turns(envs[0]) else ParallelRunner
        self._rows = [slice(at, at + n_seats) for at in range(0, self.n_envs, n_seats)]
        self._runners: list[GameRunner] = []
        self._game_ends: list[GameEnd] = []
        for number, (env, rows) in enumerate(zip(envs, self._rows, strict=True), config.first):
            arrays = self.arrays.map(itemgetter(rows))
            part = config._replace(arrays=arrays, first=number)
            self._runners.append(kind(env, part, self._formats, self._episodes, self._game_ends))

    def reset(self, seed: int | None) -> None:
        seed = secrets.randbits(31) if seed is None else int(seed)
        for runner in self._runners:
            with calling("reset", runner.number):
                runner.start(seed + runner.number)
                if runner.has_masks != self._runners[0].has_masks:
                    raise InterfaceError(MASK_COMES_AND_GOES)
        self._forget_ends()
        self._expect_masks(bool(self._runners[0].has_masks))

    def step(self, actions: Array) -> None:
        for flags in self.valid, self.deciding, self.terminated, self.truncated, self.rewards:
            flags.fill(0)
        sampled, decoded = actions.copy(), self._decode(self._formats, actions)
        for runner, rows in zip(self._runners, self._rows, strict=True):
            try:
                runner.move(decoded[rows], sampled[rows])
            except BaseException:  # a `with` around every move would cost too much
                with calling("step", runner.number):
                    raise

    def drain_games(self) -> list[GameEnd]:
        return drained(self._game_ends)

    def _forget_ends(self) -> None:
        super()._forget_ends()
        self._game_ends.clear()

    def save_state(self) -> Any:
        return all_or_none([runner.save_state() for runner in self._runners])

    def load_state(self, state: Any) -> bool:
        fits = isinstance(state, list) and len(state) == len(self._runners)
        restored = fits and all(map(GameRunner.load_state, self._runners, state))
        self._forget_ends()
        return restored
