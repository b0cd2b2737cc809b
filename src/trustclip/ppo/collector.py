"""Collects a rollout: act, record, step the envs, record.

A row's results do not depend on the rows beside it. So the envs are cut into a shard for each
thread, and the cut changes no bit.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from trustclip.backends.cpu.loops.bundles import Bundle, compiled
from trustclip.backends.cpu.loops.calls import Task, no_task
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.cpu.loops.heartbeat import Heartbeat
from trustclip.backends.cpu.loops.team import Team, all_of, threads_for
from trustclip.backends.tensors import Array
from trustclip.envs.stepping.batch import EnvBatch, Episode
from trustclip.envs.stepping.episodes import return_key
from trustclip.envs.stepping.screen import LARGEST
from trustclip.errors import diverged
from trustclip.policies.base import Policy
from trustclip.policies.player import Player
from trustclip.ppo.recent import RecentEpisodes
from trustclip.ppo.rollout import Rollout
from trustclip.ppo.window import STEPS_BETWEEN_MOVES, Window

# A thread costs a step this many times what it costs a minibatch: the envs' results cross between
# the cores, to be counted in order.
_DEARER_THREADS = 4
_FEWEST_ENVS = 4  # in a shard, which reads all the weights at each step
# A Python env, or its workers, may want the cores. So the team is woken at each step, if the
# networks take at least this many multiply-adds.
_WORTH_WAKING = 8_000_000


class EnvShard(Bundle):
    """Plays and records the envs from `first` to `stop`."""

    player: Player
    envs: EnvBatch
    rollout: Rollout
    record: Rollout  # where steps are written: the rollout itself, or in a game its window
    first: int
    stop: int
    is_compiled: bool
    step_envs: Task  # if they are compiled
    step: int
    lengths: Array  # of each env's rows so far, without the steps that it spent waiting

    def __init__(
        self, player: Player, envs: EnvBatch, rollout: Rollout, record: Rollout, rows: slice
    ) -> None:
        self.player, self.envs, driver = player, envs, envs.driver
        self.rollout, self.record = rollout, record
        self.first, self.stop, self.is_compiled = rows.start, rows.stop, driver.traits.is_compiled
        self.step_envs = driver.shard_stepper(envs.actions, rows) if self.is_compiled else no_task
        self.lengths = np.zeros(rows.stop - rows.start, np.int64)

    @compiled
    def play(self) -> None:
        """Record what came of the last step, and take the next. So threads meet once a step."""
        player, envs, rollout, rows = self.player, self.envs, self.rollout, self.record.rows
        batch, decided, seen = player.batch, player.distribution.arrays, player.seen
        first, stop, step = self.first, self.stop, self.step
        n_steps, n_envs = rollout.rewards.shape
        n_slots = len(self.record.rewards)
        self.step += 1
        if step > 0:
            row = (step - 1) % n_slots * n_envs + first
            for env in range(stop - first):
                rows.rewards[row + env] = envs.rewards[first + env]
                rows.terminated[row + env] = envs.terminated[first + env]
                rows.truncated[row + env] = envs.truncated[first + env]
                rows.valid[row + env] = envs.valid[first + env]
                self.lengths[env] += envs.valid[first + env] or not seen.can_wait
            player.look_ahead(step == n_steps)
            copy(rows.next_values[row:], player.next_values)
            player.observe()
        if step == n_steps:
            return

        if batch.memory.shape[1]:
            for env in range(stop - first):
                chunk = rollout.chunk_at[self.lengths[env]]
                if chunk >= 0:
                    copy(rollout.memories[chunk, first + env], batch.memory[env])
        player.act()
        row = step % n_slots * n_envs + first
        copy(rows.inputs[row:], batch.inputs)
        for at in range(len(rollout.raw_columns)):
            for env in range(stop - first):
                rows.raw[row + env, at] = seen.observations[env, rollout.raw_columns[at]]
        copy(rows.states[row:], batch.states)
        copy(rows.masks[row:], seen.masks)
        copy(rows.starts[row:], seen.starts)
        copy(rows.actions[row:], decided.actions)
        copy(rows.values[row:], player.values)
        if rows.outputs.shape[1]:
            copy(rows.outputs[row:], decided.outputs)
            copy(rows.features[row:], decided.features)
        for env in range(stop - first):
            rows.log_probs[row + env] = decided.log_probs[env]
        copy(envs.actions[first:], decided.actions)
        if envs.screen.n_bad:
            envs.make_harmless(first, stop)
        if self.is_compiled:
            self.step_envs()


class Collector(Bundle):
    envs: EnvBatch
    rollout: Rollout
    is_compiled: bool
    play_shards: Task
    horizon: int  # noise is drawn for this many steps at a time
    draw_noise: Task
    move_rows: Task  # from a game's window to the rollout
    heartbeat: Heartbeat

    def __init__(
        self,
        policy: Policy,
        envs: EnvBatch,
        rng: np.random.Generator,
        team: Team,
    ) -> None:
        config, n_envs = policy.config, envs.n_envs
        self.envs, self.heartbeat, self._rng, self._team = envs, Heartbeat(), rng, team
        self.rollout = Rollout(policy, config.n_steps, n_envs)
        self._window = Window(policy, self.rollout) if envs.seen.can_wait else None
        record = self._window.steps if self._window else self.rollout
        self.move_rows = self._window.move if self._window else no_task
        self.is_compiled, work = envs.driver.traits.is_compiled, n_envs * policy.work
        wants_team = self.is_compiled or work >= _WORTH_WAKING
        n_threads = threads_for(work // _DEARER_THREADS) if wants_team else 1
        n_shards = 1 if policy.splits_passes else max(1, min(n_threads, n_envs // _FEWEST_ENVS))
        edges = [shard * n_envs // n_shards for shard in range(n_shards + 1)]
        self._rows = [slice(*each) for each in pairwise(edges)]
        # A lone shard has the team run its two networks side by side, or its CNN's jobs.
        for_one = n_threads if policy.splits_passes else min(2, n_threads)
        self._n_threads, spare = (for_one, team) if n_shards == 1 else (n_shards, None)
        self.players, self._shards = list[Player](), list[EnvShard]()
        for rows in self._rows:
            player = Player(policy, envs.seen.of_rows(rows), rng, config.n_steps, spare)
            self.players.append(player)
            self._shards.append(EnvShard(player, envs, self.rollout, record, rows))
        self.play_shards = self._play_all = all_of([shard.play for shard in self._shards], team)
        if n_threads > 1 and not self.is_compiled:
            self.play_shards = self._wake_and_play_all
        self.horizon, self.draw_noise = player.horizon, self._draw_noise
        self._noise = np.zeros((self.horizon, n_envs, policy.layout.action_size))
        self.episodes: list[Episode] = []
        """The episodes that ended in the last rollout."""
        self.stale: set[int] = set()
        """The envs whose episode began before `forget_episodes`."""
        seating = envs.driver.seating
        seat_keys = [*map(return_key, seating.agents)] if seating else []
        self.recent = RecentEpisodes(n_envs, config.info_keys, seat_keys)
        self._largest_return = LARGEST if config.on_bad_step == "skip" else math.inf
        self._numba_type_  # noqa: B018 - so that a first run compiles all of this side by side
        for player in self.players:
            player.observe()

    @compiled
    def play(self) -> None:
        """A Python env, or a torch network, is one call back into Python a step."""
        for step in range(len(self.rollout.rewards)):
            if step % self.horizon == 0:
                self.draw_noise()
            self.play_shards()
            if self.envs.seen.can_wait and step > 0 and step % STEPS_BETWEEN_MOVES == 0:
                self.move_rows()
            if not self.is_compiled:
                self.envs.step_driver()
            self.envs.count_step()
            self.heartbeat.tick()
        self.play_shards()

    def _wake_and_play_all(self) -> None:
        with self._team.awake(self._n_threads):
            self._play_all()

    def _draw_noise(self) -> None:
        """The numbers that one player would draw for all the envs."""
        self.players[0].policy.layout.draw_noise(self._rng, self._noise)
        for player, rows in zip(self.players, self._rows, strict=True):
            arrays, player.age = player.distribution.arrays, 0
            arrays.noise[...] = self._noise[:, rows]
            self._rng.standard_normal(dtype=np.float32, out=arrays.directions)

    def collect(self) -> Rollout:
        rollout = self.rollout
        for shard in self._shards:
            shard.step = shard.lengths[:] = 0
        if self._window:
            self._window.start()
        try:
            with self._team.awake(self._n_threads if self.is_compiled else 1):
                self.play()
        except Exception as error:
            if not np.isfinite(self.envs.actions).all():  # then the env is not to blame
                raise diverged("the actions are not finite") from error
            raise
        rollout.log_std[...] = self.players[0].distribution.arrays.log_std
        if self._window:
            self._window.finish()
        else:  # where an episode went on, the next decision has valued what the step led to
            np.copyto(rollout.next_values[:-1], rollout.values[1:], where=~rollout.starts[1:])

        ended = self.envs.drain_episodes()
        self.episodes = [each for each in ended if abs(each.score) < self._largest_return]
        self.recent.add(self._without_stale(self.episodes))
        return rollout

    def keep_observations(self) -> None:
        for rollout in self.rollout, self._shards[0].record:
            rollout.keep_observations(self.players[0].policy)

    def forget_episodes(self) -> None:
        self.stale = set(range(self.envs.n_envs))
        self.recent.clear()

    def _without_stale(self, episodes: list[Episode]) -> list[Episode]:
        if not self.stale:
            return episodes
        fresh = []
        for episode in episodes:
            if episode.env not in self.stale:
                fresh.append(episode)
            self.stale.discard(episode.env)
        return fresh

    def save_state(self) -> dict[str, Any]:
        states = [player.save_state() for player in self.players]
        joined = {name: np.concatenate([each[name] for each in states]) for name in states[0]}
        return {
            "envs": self.envs.save_state(),
            "player": joined,
            "recent": self.recent.save_state(),
            "stale": sorted(self.stale),
        }

    def load_players(self, state: dict[str, Array]) -> None:
        for player, rows in zip(self.players, self._rows, strict=True):
            player.load_state({name: array[rows] for name, array in state.items()})
