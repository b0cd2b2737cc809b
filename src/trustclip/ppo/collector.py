"""Collects a rollout: act, record, step the envs, record."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.copying import copy
from trustclip.backends.cpu.heartbeat import Heartbeat
from trustclip.backends.tensors import Array
from trustclip.envs.batch import RECENT_EPISODES, EnvBatch, Episode
from trustclip.errors import diverged
from trustclip.policies.player import Player
from trustclip.ppo.rollout import Rollout


class Collector(Bundle):
    player: Player
    envs: EnvBatch
    rollout: Rollout
    heartbeat: Heartbeat
    lengths: Array  # of each env's rows so far, without the gaps that will be closed

    def __init__(self, player: Player, envs: EnvBatch, saved_info: Iterable[Any] = ()) -> None:
        config, saved = player.policy.config, dict(saved_info)
        self.player, self.envs, self.heartbeat = player, envs, Heartbeat()
        self.rollout = Rollout(player.policy, config.n_steps, envs.n_envs)
        self.lengths = np.zeros(envs.n_envs, np.int64)
        self.episodes: list[Episode] = []
        """The episodes that ended in the last rollout."""
        self.recent_info = {
            key: deque[float](saved.get(key, ()), RECENT_EPISODES) for key in config.info_keys
        }

    @compiled
    def play(self) -> None:
        """A Python env, or a torch network, is one call back into Python a step."""
        player, envs, rollout = self.player, self.envs, self.rollout
        batch, decided = player.batch, player.distribution.arrays
        n_steps, n_envs = rollout.rewards.shape
        for step in range(n_steps):
            if batch.memory.shape[1]:
                for env in range(n_envs):
                    chunk = rollout.chunk_at[self.lengths[env]]
                    if chunk >= 0:
                        copy(rollout.memories[chunk, env], batch.memory[env])
            player.act()
            copy(rollout.inputs[step], batch.inputs)
            copy(rollout.states[step], batch.states)
            copy(rollout.masks[step], envs.seen.masks)
            copy(rollout.starts[step], envs.seen.starts)
            copy(rollout.actions[step], decided.actions)
            copy(rollout.values[step], player.values)
            for env in range(n_envs):
                rollout.log_probs[step, env] = decided.log_probs[env]

            copy(envs.actions, decided.actions)
            envs.step()
            copy(rollout.rewards[step], envs.rewards)
            copy(rollout.terminated[step], envs.terminated)
            copy(rollout.truncated[step], envs.truncated)
            copy(rollout.valid[step], envs.valid)
            for env in range(n_envs):
                self.lengths[env] += envs.valid[env] or not envs.seen.can_wait

            player.look_ahead(step == n_steps - 1)
            copy(rollout.next_values[step], player.next_values)
            player.observe()
            self.heartbeat.tick()

    def collect(self) -> Rollout:
        rollout = self.rollout
        self.player.forget_noise()
        self.lengths[:] = 0
        try:
            self.play()
        except Exception as error:
            if not np.isfinite(self.player.actions).all():  # then the env is not to blame
                raise diverged("the actions are not finite") from error
            raise
        # Where an episode went on, the next decision has valued what the step led to.
        np.copyto(rollout.next_values[:-1], rollout.values[1:], where=~rollout.starts[1:])
        if self.envs.seen.can_wait:
            rollout.close_gaps()

        self.episodes = self.envs.drain_episodes()
        for episode in self.episodes:
            for key, value in episode.info.items():
                if math.isfinite(value):
                    self.recent_info[key].append(value)
        return rollout

    def save_state(self) -> dict[str, Any]:
        info = [(key, list(values)) for key, values in self.recent_info.items()]
        return {"envs": self.envs.save_state(), "player": self.player.save_state(), "info": info}
