"""Collects a rollout. The loop never asks which policy, env or kind of action it has."""

import numpy as np

from trustclip.backends.cpu.bundles import Bundle, compiled
from trustclip.backends.cpu.copying import copy
from trustclip.backends.cpu.heartbeat import Heartbeat
from trustclip.envs.batch import EnvBatch
from trustclip.policies.player import Player
from trustclip.ppo.gae import compute_gae
from trustclip.ppo.learner import diverged
from trustclip.ppo.rollout import Rollout
from trustclip.settings.config import PPOConfig


class Collector(Bundle):
    player: Player
    envs: EnvBatch
    rollout: Rollout
    heartbeat: Heartbeat

    def __init__(self, player: Player, envs: EnvBatch, rollout: Rollout) -> None:
        self.player, self.envs, self.rollout, self.heartbeat = player, envs, rollout, Heartbeat()

    @compiled
    def play(self) -> None:
        """A Python env, or a torch network, is one call back into Python a step."""
        player, envs, rollout = self.player, self.envs, self.rollout
        n_steps, n_envs = rollout.rewards.shape
        for step in range(n_steps):
            if rollout.chunk_at[step] >= 0:
                copy(rollout.memories[rollout.chunk_at[step]], player.memory)
            player.act()
            copy(rollout.inputs[step], player.inputs)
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

            player.look_ahead(step == n_steps - 1)
            copy(rollout.next_values[step], player.next_values)
            player.observe()
            self.heartbeat.tick()

    def collect(self, config: PPOConfig) -> None:
        """Fill the rollout, advantages included."""
        rollout = self.rollout
        self.player.forget_noise()
        self.play()
        # Where an episode went on, the next decision has valued what the step led to.
        np.copyto(rollout.next_values[:-1], rollout.values[1:], where=~rollout.starts[1:])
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
