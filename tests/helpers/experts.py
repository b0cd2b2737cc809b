"""Demonstrations, and envs whose experts are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from trustclip.envs.spaces.actions import ActionCodec


def demonstrate(make, expert, n_episodes=10):
    """`expert` maps the env and its observation to an action."""
    env, episodes = make(), []
    for seed in range(n_episodes):
        observation, info = env.reset(seed=seed)
        steps, ends = [], (False, False)
        while not any(ends):
            action, mask = expert(env.unwrapped, observation), info.get("action_mask")
            following, reward, *ends, info = env.step(action)
            steps.append((observation, action, reward, *ends, mask))
            observation = following
        keys = "observations", "actions", "rewards", "terminations", "truncations", "action_masks"
        episodes.append(dict(zip(keys, map(list, zip(*steps, strict=True)), strict=True)))
        if mask is None:
            del episodes[-1]["action_masks"]
    return episodes


def at_random(seed=0):
    """An expert for `Drift`, which takes any legal action."""
    rng = np.random.default_rng(seed)

    def expert(env, _):
        codec, mask = ActionCodec(env.action_space), env._info().get("action_mask")
        while True:
            row = np.concatenate(
                [
                    rng.integers(n, size=1) if kind == "choice" else rng.random(n) - 0.5
                    for kind, n in codec.parts
                ]
            )[None]
            is_bit = [
                kind == "bits" for kind, n in codec.parts for _ in range(kind == "choice" or n)
            ]
            row[:, is_bit] = row[:, is_bit] > 0
            if mask is None or codec.allows(row, mask[None]):
                return codec.each(row)[0]

    return expert


class Recall(gym.Env):
    """Shows a sign near 100 at each step, and pays for naming the one of two steps ago."""

    observation_space, action_space = spaces.Box(90, 110, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs, self.length = [0, 0], self.np_random.integers(5, 12)
        return self._show(), {}

    def _show(self):
        self.signs.append(int(self.np_random.integers(2)))
        return np.array([99 + 2 * self.signs[-1]], np.float32)

    def step(self, action):
        reward = -float(action != self.signs[-3])
        return self._show(), reward, len(self.signs) > self.length + 2, False, {}


def recall(env, _):
    return env.signs[-3]


def balance(_, observation):
    """Keeps CartPole up for good."""
    return int(observation @ [0.1, 0.5, 10, 2] > 0)
