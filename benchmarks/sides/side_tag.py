"""Stable-Baselines3 as the predators of simple_tag. It shares no code with trustclip."""

import numpy as np
import torch
from sides.fast_tag import AGENTS, PREY, FastTag
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecNormalize


class Predators(VecEnv):
    """Each predator of each game is one env. The prey moves at random."""

    render_mode = None

    def __init__(self, n_games, seed):
        self._games = [FastTag() for _ in range(n_games)]
        self._rng = np.random.default_rng(seed)
        spaces = self._games[0].observation_space(AGENTS[0]), self._games[0].action_space(AGENTS[0])
        super().__init__(PREY * n_games, *spaces)

    def reset(self):
        seen = [game.reset(int(self._rng.integers(2**31)))[0] for game in self._games]
        return np.array([each[agent] for each in seen for agent in AGENTS[:PREY]])

    def step_async(self, actions):
        self._actions = np.column_stack(
            [actions.reshape(-1, PREY), self._rng.integers(5, size=len(self._games))]
        )

    def step_wait(self):
        steps = [
            game.step(dict(zip(AGENTS, actions, strict=True)))
            for game, actions in zip(self._games, self._actions, strict=True)
        ]
        seen, rewards = (
            np.array([step[at][agent] for step in steps for agent in AGENTS[:PREY]])
            for at in (0, 1)
        )
        if self._games[0].agents:  # all games have the same length
            return seen, rewards, np.zeros(len(seen), bool), [{} for _ in seen]
        infos = [{"terminal_observation": row, "TimeLimit.truncated": True} for row in seen]
        return self.reset(), rewards, np.ones(len(seen), bool), infos

    def get_attr(self, name, indices=None):
        return [getattr(self, name)] * self.num_envs

    set_attr = env_method = env_is_wrapped = close = None


def train_sb3_predators(steps, seed):
    """Gives the greedy policy, as a script."""
    torch.set_num_threads(1)
    env = VecNormalize(Predators(16, seed), gamma=0.95)
    sizes = {"n_steps": 50, "batch_size": 400, "n_epochs": 6}
    model = PPO(
        "MlpPolicy", env, lambda left: 1e-3 * left, gamma=0.95, ent_coef=0.01, seed=seed, **sizes
    )
    model.learn(steps)
    return lambda seen, agent: model.predict(env.normalize_obs(seen), deterministic=True)[0]
