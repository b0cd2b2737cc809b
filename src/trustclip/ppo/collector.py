"""Collects a rollout. The loop never asks which policy, env or kind of action it has."""

import numpy as np

from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.copying import copy
from trustclip.backends.cpu.heartbeat import Heartbeat
from trustclip.backends.tensors import Array
from trustclip.envs.batch import EnvBatch
from trustclip.policies.player import Player
from trustclip.ppo.advantages import compute_gae
from trustclip.ppo.learner import diverged
from trustclip.ppo.rollout import Rollout
from trustclip.settings.config import PPOConfig


class Collector(Bundle):
    player: Player
    envs: EnvBatch
    rollout: Rollout
    heartbeat: Heartbeat
    lengths: Array  # of the columns, without the gaps that will be closed

    def __init__(self, player: Player, envs: EnvBatch, rollout: Rollout) -> None:
        self.player, self.envs, self.rollout, self.heartbeat = player, envs, rollout, Heartbeat()
        self.lengths = np.zeros(envs.n_envs, np.int64)

    @compiled
    def play(self) -> None:
        """A Python env, or a torch network, is one call back into Python a step."""
        player, envs, rollout = self.player, self.envs, self.rollout
        n_steps, n_envs = rollout.rewards.shape
        for step in range(n_steps):
            for env in range(n_envs if player.memory.shape[1] else 0):
                chunk = rollout.chunk_at[self.lengths[env] if envs.seen.can_wait else step]
                if chunk >= 0:
                    copy(rollout.memories[chunk, env], player.memory[env])
            player.act()
            copy(rollout.inputs[step], player.inputs)
            copy(rollout.states[step], player.states)
            copy(rollout.masks[step], envs.seen.masks)
            copy(rollout.starts[step], envs.seen.starts)
            copy(rollout.actions[step], player.distribution.arrays.actions)
            copy(rollout.values[step], player.values)
            for env in range(n_envs):
                rollout.log_probs[step, env] = player.distribution.arrays.log_probs[env]

            copy(envs.actions, player.distribution.arrays.actions)
            envs.step()
            copy(rollout.rewards[step], envs.rewards)
            copy(rollout.terminated[step], envs.terminated)
            copy(rollout.truncated[step], envs.truncated)
            copy(rollout.valid[step], envs.valid)
            for env in range(n_envs if envs.seen.can_wait else 0):
                self.lengths[env] += envs.valid[env]

            player.look_ahead(step == n_steps - 1)
            copy(rollout.next_values[step], player.next_values)
            player.observe()
            self.heartbeat.tick()

    def collect(self, config: PPOConfig) -> None:
        """Fill the rollout, advantages included."""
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
        if not (np.isfinite(rollout.values).all() and np.isfinite(rollout.next_values).all()):
            raise diverged("the critic's values are not finite")
        rollout.advantages[...], rollout.returns[...] = compute_gae(
            rollout.rewards,
            rollout.values,
            rollout.next_values,
            rollout.terminated,
            rollout.truncated,
            config.gamma,
            config.gae_lambda,
        )
