"""Small tasks with known answers, in the units that people would write them in."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Timed(gym.Env):
    """An episode is `length` steps. A subclass gives `start`, `look` and `act`."""

    length = 20
    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def start(self):
        pass

    def look(self):
        return [0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.start()
        return np.array(self.look(), np.float32), {}

    def step(self, action):
        reward = float(self.act(action))
        self.t += 1
        return np.array(self.look(), np.float32), reward, False, self.t == self.length, {}


class Dial(Timed):
    """Pays minus the distance of the action from `best`, on top of each episode's own luck."""

    def __init__(self, space, best, luck=0.0):
        self.action_space, self.best, self.most_luck = space, best, luck

    def start(self):
        self.luck = self.most_luck * self.np_random.random()

    def look(self):
        return [self.luck]

    def act(self, action):
        assert self.action_space.contains(action)
        parts = action.values() if isinstance(action, dict) else [action]
        return self.luck - abs(np.concatenate([*map(np.ravel, parts)]) - self.best).sum()


class Cues(Timed):
    """Pays 1 for repeating the cue, in the first 20 steps. It ends only if given a `length`."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self, length=20):
        self.length = length

    def look(self):
        self.cue = self.np_random.integers(4) if self.t < 20 else -1
        return np.arange(4) == self.cue

    def act(self, action):
        return action == self.cue


class Cart(Timed):
    """A push costs its square. Pushing back pays, but only after a long push has found the load."""

    length = 50
    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def start(self):
        self.at, self.is_loaded = 0.0, False

    def look(self):
        return [self.at, self.is_loaded]

    def act(self, action):
        self.at = 0.95 * self.at + 0.1 * action[0]
        self.is_loaded |= self.at > 1
        return 5 * (self.is_loaded and action[0] < 0) - 0.3 * action[0] ** 2
