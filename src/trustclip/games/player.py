"""Lets a policy play seats that take turns."""

import numpy as np

from trustclip.backends.cpu.loops.bundles import compiled
from trustclip.backends.cpu.loops.copying import copy
from trustclip.backends.cpu.loops.team import Team
from trustclip.backends.tensors import Array
from trustclip.envs.adapters.pettingzoo.seating import GameArrays
from trustclip.envs.stepping.batch import EnvBatch, Observed
from trustclip.policies.base import Policy
from trustclip.policies.masks import require_env_masks
from trustclip.policies.player import Player, decide, observe_env


class GamePlayer(Player):
    """A player whose waiting seats repeat their last decision until its outcome is known.

    The decision keeps the probability that it had when it was made. So a rollout finds all of a
    transition in the step that completes it.
    """

    waiting: Array
    held_memory: Array  # from before the decision
    held_actions: Array
    held_log_probs: Array

    def __init__(
        self,
        policy: Policy,
        seen: Observed,
        waiting: Array,
        rng: np.random.Generator | None,
        horizon: int = 1,
        team: Team | None = None,
    ) -> None:
        super().__init__(policy, seen, rng, horizon, team)
        self.waiting = waiting
        self.held_memory = np.zeros_like(self.batch.memory)
        self.held_actions = np.zeros_like(self.actions)
        self.held_log_probs = np.zeros_like(self.distribution.arrays.log_probs)

    @compiled
    def observe(self) -> None:
        for row in range(len(self.waiting)):
            if self.waiting[row]:
                copy(self.batch.memory[row], self.held_memory[row])
            else:
                observe_env(self, row)

    @compiled
    def act(self) -> None:
        copy(self.held_memory, self.batch.memory)
        decide(self)
        actions, log_probs = self.distribution.arrays.actions, self.distribution.arrays.log_probs
        for row in range(len(self.waiting)):
            if self.waiting[row]:
                copy(actions[row], self.held_actions[row])
                log_probs[row] = self.held_log_probs[row]
        copy(self.held_actions, actions)
        copy(self.held_log_probs, log_probs)

    def _lasting_arrays(self) -> dict[str, Array]:
        return super()._lasting_arrays() | {
            "inputs": self.batch.inputs,
            "states": self.batch.states,
            "held_actions": self.held_actions,
            "held_log_probs": self.held_log_probs,
        }


class PolicyActor:
    """The `Actor` of a policy, in envs that have been reset. With no `rng` it is greedy."""

    def __init__(
        self, policy: Policy, envs: EnvBatch, rng: np.random.Generator | None = None
    ) -> None:
        require_env_masks(policy, envs.driver)
        if isinstance(arrays := envs.driver.arrays, GameArrays):
            self.player: Player = GamePlayer(policy, envs.seen, arrays.waiting, rng)
        else:
            self.player = Player(policy, envs.seen, rng)

    def observe(self) -> None:
        self.player.observe()

    def __call__(self) -> Array:
        self.observe()
        self.player.act()
        return self.player.actions
