"""Collects a rollout: act, record, step the envs, record.

A row's results do not depend on the rows beside it. So the envs are cut into a shard for each
thread, and the cut changes no bit.
"""

import math
from collections.abc import Sequence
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
from trustclip.envs.stepping.recent import RecentEpisodes
from trustclip.envs.stepping.screen import LARGEST
from trustclip.errors import diverged
from trustclip.policies.base import Policy
from trustclip.policies.player import Player
from trustclip.ppo.rollout import Rollout
from trustclip.ppo.valuation import Valuation

# A thread costs a step this many times what it costs a minibatch: the envs' results cross between
# the cores, to be counted in order.
_ROLLOUT_THREAD_COST = 4
_MIN_ENVS_PER_SHARD = 4  # since a shard reads all the weights at each step
# A Python env, or its workers, may want the cores. So the team is woken at each step, if the
# networks take at least this many multiply-adds.
_MIN_WORK_TO_WAKE = 8_000_000


class EnvShard(Bundle):
    """Plays and records the envs from `first` to `stop`."""

    player: Player
    envs: EnvBatch
    rollout: Rollout
    first: int
    stop: int
    is_compiled: bool
    step_envs: Task  # if they are compiled
    step: int

    def __init__(self, player: Player, envs: EnvBatch, rollout: Rollout, rows: slice) -> None:
        self.player, self.envs, self.rollout = player, envs, rollout
        self.first, self.stop = rows.start, rows.stop
        self.is_compiled = is_compiled = envs.driver.is_compiled
        self.step_envs = envs.driver.shard_stepper(envs.actions, rows) if is_compiled else no_task

    @compiled
    def play(self) -> None:
        """Record what came of the last step, and take the next. So threads meet once a step."""
        player, envs, rollout, rows = self.player, self.envs, self.rollout, self.rollout.rows
        batch, decided, seen = player.batch, player.distribution.arrays, player.seen
        first, stop, step = self.first, self.stop, self.step
        n_envs = rollout.rewards.shape[1]
        self.step += 1
        if step > 0:
            row = (step - 1) * n_envs + first
            for env in range(stop - first):
                rows.rewards[row + env] = envs.rewards[first + env]
                rows.terminated[row + env] = envs.terminated[first + env]
                rows.truncated[row + env] = envs.truncated[first + env]
                rows.valid[row + env] = envs.valid[first + env]
            player.look_ahead(step == rollout.depth)
            copy(rows.next_values[row:], player.next_values)
            player.observe()
        if step == rollout.depth:
            return

        chunk = rollout.chunk_at[step]
        if chunk >= 0:
            copy(rollout.memories[chunk][first:], batch.memory)
        player.act()
        row = step * n_envs + first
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
            envs.sanitize_actions(first, stop)
        if self.is_compiled:
            self.step_envs()


class Collector(Bundle):
    """Fills a rollout, by having every shard play each of its steps."""

    envs: EnvBatch
    record: Rollout  # where the shards write
    is_compiled: bool
    play_shards: Task
    step: int  # of the rollout
    horizon: int  # noise is drawn for this many steps at a time
    draw_noise: Task
    heartbeat: Heartbeat

    def __init__(
        self,
        policy: Policy,
        envs: EnvBatch,
        rng: np.random.Generator,
        team: Team,
        record: Rollout | None = None,
    ) -> None:
        """A subclass may give a `record` of its own, and fill `rollout` from that."""
        config, n_envs = policy.config, envs.n_envs
        self.envs, self._rng, self._team = envs, rng, team
        self.heartbeat = Heartbeat()
        self.rollout = self.record = record or Rollout(policy, config.n_steps, n_envs)
        self.is_compiled = envs.driver.is_compiled
        self._valuation, work = None, policy.work
        if policy.critic_work and not record:
            self._valuation = Valuation(policy, self.record.rows, team)
            work -= policy.critic_work

        self._n_threads, self._rows = _plan_shards(policy, n_envs, work, self.is_compiled)
        players_team = team if len(self._rows) == 1 else None
        self.players, self._shards = list[Player](), list[EnvShard]()
        for rows in self._rows:
            self.players.append(player := self._new_player(policy, rows, players_team))
            self._shards.append(EnvShard(player, envs, self.record, rows))
        self.play_shards = self._play_all = all_of([shard.play for shard in self._shards], team)
        if self._n_threads > 1 and not self.is_compiled:
            self.play_shards = self._wake_and_play_all
        self.horizon, self.draw_noise = player.horizon, self._draw_noise
        self._noise = np.zeros((self.horizon, n_envs, policy.layout.action_size))

        self.followers: Sequence[Collector] = ()
        """In a game, those of the other groups. This one's `collect` fills their rollouts too."""
        self.episodes: list[Episode] = []
        """The episodes that ended in the last rollout."""
        self.stale: set[int] = set()
        """The envs whose episode began before `forget_episodes`."""
        self.recent = RecentEpisodes(n_envs, config.info_keys)
        self._largest_return = LARGEST if config.on_bad_step == "skip" else math.inf
        self._numba_type_  # noqa: B018 - so that a first run compiles all of this side by side
        for player in self.players:
            player.observe()

    @property
    def parts(self) -> list["Collector"]:
        """One for each group of the trainer."""
        return [self, *self.followers]

    def _new_player(self, policy: Policy, rows: slice, team: Team | None) -> Player:
        seen, needs_values = self.envs.seen.of_rows(rows), self._valuation is None
        return Player(policy, seen, self._rng, policy.config.n_steps, team, needs_values)

    @compiled
    def play(self) -> None:
        """A Python env, or a torch network, is one call back into Python a step."""
        for _ in range(self.record.depth):
            if self.step % self.horizon == 0:
                self.draw_noise()
            self.step += 1
            self.play_shards()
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
            arrays = player.distribution.arrays
            player.age = 0
            arrays.noise[...] = self._noise[:, rows]
            if arrays.directions.size:
                self._rng.standard_normal(dtype=np.float32, out=arrays.directions)

    def collect(self) -> Rollout:
        self.step = 0
        try:
            with self._team.awake(self._n_threads if self.is_compiled else 1):
                self._fill_rollout()
        except Exception as error:
            if not all(np.isfinite(each.envs.actions).all() for each in self.parts):
                raise diverged("the actions are not finite") from error  # the env is not to blame
            raise
        for each in self.parts:
            each._close_rollout()
        return self.rollout

    def _close_rollout(self) -> None:
        self.rollout.log_std[...] = self.players[0].distribution.arrays.log_std

        ended = self.envs.drain_episodes()
        self.episodes = [each for each in ended if abs(each.score) < self._largest_return]
        self.recent.add(self._without_stale(self.episodes))

    def _fill_rollout(self) -> None:
        self._rewind()
        self.play()
        if self._valuation:
            self._valuation.run()
        self._fill_next_values()

    def _rewind(self) -> None:
        for shard in self._shards:
            shard.step = 0

    @compiled
    def _fill_next_values(self) -> None:
        """Where an episode went on, the next decision has valued what the step led to."""
        rows, n_envs = self.record.rows, self.record.values.shape[1]
        next_values, values, starts = rows.next_values, rows.values[n_envs:], rows.starts[n_envs:]
        for row in range((self.record.depth - 1) * n_envs):
            if not starts[row]:
                next_values[row] = values[row]

    def keep_observations(self) -> None:
        for each in self.parts:
            for rollout in each.rollout, each.record:
                rollout.keep_observations(each.players[0].policy)

    def forget_episodes(self) -> None:
        for each in self.parts:
            each.stale = set(range(each.envs.n_envs))
            each.recent.clear()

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


def _plan_shards(
    policy: Policy, n_envs: int, work_per_env: int, is_compiled: bool
) -> tuple[int, list[slice]]:
    """How many threads a step can pay for, and each shard's envs."""
    work = n_envs * work_per_env
    wants_team = is_compiled or work >= _MIN_WORK_TO_WAKE
    n_threads = threads_for(work // _ROLLOUT_THREAD_COST) if wants_team else 1
    if policy.splits_passes:  # a CNN cuts its own passes into jobs
        return n_threads, [slice(0, n_envs)]
    n_shards = max(1, min(n_threads, n_envs // _MIN_ENVS_PER_SHARD))
    edges = [shard * n_envs // n_shards for shard in range(n_shards + 1)]
    # A lone shard has the team run its two networks side by side.
    return min(n_threads, max(2, n_shards)), [slice(*each) for each in pairwise(edges)]
