"""Lets a policy play outside training."""

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.stepping.batch import EnvBatch
from trustclip.games.player import player_for
from trustclip.policies.base import Policy
from trustclip.policies.masks import require_env_masks


class PolicyActor:
    """The `Actor` of a policy, in envs that have been reset. With no `rng` it is greedy."""

    def __init__(
        self, policy: Policy, envs: EnvBatch, rng: np.random.Generator | None = None
    ) -> None:
        require_env_masks(policy, envs.driver)
        self.player = player_for(policy, envs, rng)

    def observe(self) -> None:
        self.player.observe()

    def __call__(self) -> Array:
        self.observe()
        self.player.act()
        return self.player.actions
