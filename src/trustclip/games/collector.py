"""Collects a game's rollout, which is as small as its decisions, however many seats waited."""

from collections.abc import Sequence

import numpy as np

from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import GameArrays
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.envs.stepping.episodes import return_key
from trustclip.envs.stepping.recent import RecentEpisodes
from trustclip.games.player import GamePlayer
from trustclip.policies.base import Policy
from trustclip.policies.player import Player
from trustclip.ppo.collector import Collector
from trustclip.ppo.rollout import COLUMNS, Rollout

_WINDOW_STEPS = 32


class GameCollector(Collector):
    """Plays a series of short rollouts, or windows, and lays each seat's valid rows end to end.

    The rollout has room for one seat to make every decision. The system gives memory only to the
    part that is written, so nothing should write past `rollout.depth`.
    """

    def __init__(
        self, policy: Policy, envs: EnvBatch, rng: np.random.Generator, team: Team
    ) -> None:
        config = policy.config
        # Any step may turn out to start a chunk, so the window keeps the memory before each.
        window = Rollout(policy, min(config.n_steps, _WINDOW_STEPS), envs.n_envs, chunk_steps=1)
        super().__init__(policy, envs, rng, team, window)
        self.rollout = Rollout(policy, config.n_steps, envs.n_envs)
        self.rollout.depth = 1
        self.recent = _RecentBySeat(envs.n_envs, config.info_keys, envs.driver.roster.agents)

    def _new_player(self, policy: Policy, rows: slice, team: Team | None) -> Player:
        arrays = self.envs.driver.arrays
        assert isinstance(arrays, GameArrays)
        seen, waiting = self.envs.seen.of_rows(rows), arrays.waiting[rows]
        return GamePlayer(policy, seen, waiting, self._rng, policy.config.n_steps, team)

    def _fill_rollout(self) -> None:
        parts, n_steps = self.parts, len(self.rollout.valid)
        lengths = [np.zeros(each.rollout.n_envs, np.int64) for each in parts]
        for each in parts:
            each.rollout.valid[...] = False
            each.step = 0
        for first in range(0, n_steps, _WINDOW_STEPS):
            for each in parts:
                each.record.depth = min(_WINDOW_STEPS, n_steps - first)
                each._rewind()
            if self.followers:
                self._play_together()
            else:
                self.play()
            for each, own in zip(parts, lengths, strict=True):
                each._fill_next_values()
                own += _append(each.record, each.rollout, own)
        for each, own in zip(parts, lengths, strict=True):
            _trim(each.rollout, depth=max(1, int(own.max())))

    def _play_together(self) -> None:
        """`play`, for groups that share each step. The first one's driver takes it."""
        parts = self.parts
        for _ in range(self.record.depth):
            for each in parts:
                if each.step % each.horizon == 0:
                    each._draw_noise()
                each.step += 1
                each._play_all()
            for each in reversed(parts):
                each.envs.step_driver()
            for each in parts:
                each.envs.count_step()
        for each in parts:
            each._play_all()


def _append(window: Rollout, rollout: Rollout, lengths: Array) -> Array:
    """Copy each seat's valid rows to follow its first `lengths`. Gives how many those were."""
    valid = window.valid[: window.depth]
    steps, seats = np.nonzero(valid)
    places = (lengths + valid.cumsum(axis=0) - 1)[steps, seats]
    for name in COLUMNS:
        getattr(rollout, name)[places, seats] = getattr(window, name)[steps, seats]
    if rollout.memories.size:
        chunks = rollout.chunk_at[places]
        first = chunks >= 0
        rollout.memories[chunks[first], seats[first]] = window.memories[steps[first], seats[first]]
    return np.asarray(valid.sum(axis=0))


def _trim(rollout: Rollout, depth: int) -> None:
    """Blank what earlier rollouts left after each seat's own rows."""
    written = max(depth, rollout.depth)
    unused = ~rollout.valid[:written]
    for name in COLUMNS:
        getattr(rollout, name)[:written][unused] = name == "masks"  # some action must be legal
    rollout.depth = depth


class _RecentBySeat(RecentEpisodes):
    """The latest episodes, with each seat's mean return beside the means of `info`."""

    def __init__(self, n_rows: int, info_keys: Sequence[str], agents: Sequence[str]) -> None:
        super().__init__(n_rows, info_keys)
        self._agents = agents

    def info_means(self) -> dict[str, Array]:
        return super().info_means() | {
            return_key(agent): self.results.means(slice(seat, None, len(self._agents)))[:, 0]
            for seat, agent in enumerate(self._agents)
        }
