"""Short runs of each kind of action, whose gradients and weights commit 90d8afd recorded."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_envs import ACTION_SPACES

import trustclip as tc


class Drift(gym.Env):
    """Actions push a point about. Episodes terminate far from the origin, or are truncated."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, action_space, mask_size=0):
        self.action_space, self.mask_size = action_space, mask_size

    def _info(self):
        legal = (np.arange(self.mask_size) + self.elapsed) % 3 != 0
        return {"action_mask": legal} if self.mask_size else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.elapsed = self.np_random.uniform(-1, 1, 3), 0
        return self.point.astype(np.float32), self._info()

    def step(self, action):
        flat = spaces.flatten(self.action_space, action)
        push = np.sin(np.outer([1, 2, 3], np.arange(1, len(flat) + 1))) @ flat
        self.point, self.elapsed = self.point + 0.3 * push, self.elapsed + 1
        distance = float(np.linalg.norm(self.point))
        ends = distance > 2.5, self.elapsed == 7
        return self.point.astype(np.float32), -distance, *ends, self._info()


_MASK_SIZES = {"discrete": 4, "multi_discrete": 11, "multi_binary": 6, "mixed": 13}
_PLAIN = {"ent_coef": 0.02}
_VARIED = {"activation": "relu", "normalize": True, "clip_range_vf": 0.05, "log_std_init": -0.5}
CASES = {name: (space, 0, _PLAIN) for name, space in ACTION_SPACES.items()}
CASES |= {
    f"{name}, varied": (space, _MASK_SIZES.get(name, 0), _PLAIN | _VARIED)
    for name, space in ACTION_SPACES.items()
}


def three_updates(case):
    space, mask_size, settings = CASES[case]
    config = tc.PPOConfig(
        n_envs=3,
        n_steps=20,
        batch_size=25,
        n_epochs=3,
        learning_rate="lin_0.01",
        net_arch=[12, 7],
        **settings,
    )
    history = []
    return tc.PPO(partial(Drift, space, mask_size), config).learn(180, history.append), history
