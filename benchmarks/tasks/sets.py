"""Tasks whose action picks a row of a set, each with a rule to compare with."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Tour(gym.Env):
    """A travelling salesman. A row is a city: x and y in km, is unvisited, is here, is home."""

    def __init__(self, fewest=10, most=20):
        self.fewest, self.most = fewest, most
        self.observation_space = spaces.Box(0, 100, (most, 5))
        self.action_space = spaces.Discrete(most)

    def action_masks(self):
        return self.rows[:, 2] > 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n = self.np_random.integers(self.fewest, self.most + 1)
        self.xy, self.at = self.np_random.uniform(0, 100, (n, 2)), 0
        self.rows = np.zeros((self.most, 5), np.float32)
        self.rows[:n, :2], self.rows[1:n, 2], self.rows[0, 3:] = self.xy, 1, 1
        return self.rows.copy(), {}

    def step(self, city):
        km = np.hypot(*self.xy[city] - self.xy[self.at])
        self.rows[self.at, 3], self.rows[city, 2:4], self.at = 0, (0, 1), int(city)
        is_done = not self.rows[:, 2].any()
        km += is_done * np.hypot(*self.xy[city] - self.xy[0])
        return self.rows.copy(), -float(km), is_done, False, {}

    def rule(self):
        """The nearest neighbour."""
        km = np.hypot(*(self.xy - self.xy[self.at]).T)
        return np.where(self.action_masks()[: len(km)], km, np.inf).argmin()


class Knapsack(gym.Env):
    """Pack items, of so many grams and euros, until none fits. The room left is a plain entry."""

    def __init__(self, fewest=10, most=20):
        self.fewest, self.most = fewest, most
        items = spaces.Sequence(spaces.Box(0, 5000, (2,)), stack=True)
        self.observation_space = spaces.Dict(items=items, room=spaces.Box(0, np.inf, (1,)))
        self.action_space = spaces.Discrete(most)

    def action_masks(self):
        return self.items[:, 0] <= self.room

    def _observe(self):
        return {"items": self.items, "room": np.float32([self.room])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n = self.np_random.integers(self.fewest, self.most + 1)
        self.items = self.np_random.uniform((200, 1), (5000, 100), (n, 2)).astype(np.float32)
        self.room = n * self.np_random.uniform(500, 1000)
        return self._observe(), {}

    def step(self, item):
        grams, euros = self.items[item].tolist()
        self.items, self.room = np.delete(self.items, item, axis=0), self.room - grams
        return self._observe(), euros, not self.action_masks().any(), False, {}

    def rule(self):
        """The most euros for each gram."""
        return (self.items[:, 1] / self.items[:, 0] * self.action_masks()).argmax()


class Dispatch(gym.Env):
    """Send a taxi to each of 20 calls, one after another. Taxis are the set, and the call is plain.

    A row is x and y in metres, and metres a second. The cost is the caller's wait, in seconds.
    """

    def __init__(self, fewest=4, most=12):
        self.fewest, self.most = fewest, most
        taxis, call = spaces.Box(0, 9000, (most, 3)), spaces.Box(0, 9000, (2,))
        self.observation_space = spaces.Dict(taxis=taxis, call=call)
        self.action_space = spaces.Discrete(most)

    def _observe(self):
        self.call = self.np_random.uniform(0, 9000, 2).astype(np.float32)
        return {"taxis": self.taxis.copy(), "call": self.call}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n, self.calls = self.np_random.integers(self.fewest, self.most + 1), 0
        self.taxis = np.zeros((self.most, 3), np.float32)
        self.taxis[: self.n] = self.np_random.uniform((0, 0, 5), (9000, 9000, 15), (self.n, 3))
        return self._observe(), {}

    def _waits(self):
        return np.hypot(*(self.taxis[: self.n, :2] - self.call).T) / self.taxis[: self.n, 2]

    def step(self, taxi):
        wait = float(self._waits()[taxi])
        self.taxis[taxi, :2], self.calls = self.np_random.uniform(0, 9000, 2), self.calls + 1
        return self._observe(), -wait, False, self.calls == 20, {}

    def rule(self):
        """The shortest wait."""
        return self._waits().argmin()


def score(agent, task, episodes=200, **sizes):
    """The mean return of an agent or, for None, of the task's rule. All get the same episodes."""
    envs, total = [task(**sizes) for _ in range(episodes)], 0.0
    playing = {env: env.reset(seed=10_000 + at)[0] for at, env in enumerate(envs)}
    while playing:
        masks = [env.action_masks() for env in playing] if hasattr(task, "action_masks") else None
        if agent is None:
            actions = [env.rule() for env in playing]
        else:
            actions = agent.predict_batch([*playing.values()], action_masks=masks).actions
        steps = {env: env.step(action) for env, action in zip(playing, actions, strict=True)}
        total += sum(step[1] for step in steps.values())
        playing = {env: step[0] for env, step in steps.items() if not (step[2] or step[3])}
    return total / episodes
