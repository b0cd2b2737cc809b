"""Six envs in natural units that were written once the recipe was fixed. Do not tune on them.

Each has a `reference`: a sensible rule of the observation, which need not be the best one.
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cruise(gym.Env):
    """Follows a car whose speed wanders, for a minute. Running into it ends the episode."""

    SECONDS = 0.2  # in a step

    def __init__(self):
        self.action_space = spaces.Box(-6, 2.5, (1,))  # m/s²
        # The gap in m, and our speed and the other car's in m/s.
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def observe(self):
        return np.float32([self.gap, self.speed, self.ahead])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.gap = self.np_random.uniform(25, 70)
        self.speed, self.ahead = self.np_random.uniform(18, 28, 2)
        self.its_push = 0.0
        return self.observe(), {}

    def step(self, action):
        push = min(max(float(action[0]), -6.0), 2.5)
        self.its_push = 0.95 * self.its_push + self.np_random.normal(0, 0.25)
        self.ahead = min(max(self.ahead + self.its_push * self.SECONDS, 5), 33)
        self.speed = max(self.speed + push * self.SECONDS, 0)
        self.gap += (self.ahead - self.speed) * self.SECONDS
        error = self.gap - (5 + 1.5 * self.speed)
        has_crashed = self.gap <= 0
        reward = 1 - min(abs(error) / 20, 1) - 0.02 * push**2 - 100 * has_crashed
        self.t += 1
        return self.observe(), reward, has_crashed, self.t == 300, {}

    @staticmethod
    def reference(observation):
        gap, speed, ahead = observation
        return [0.25 * (gap - 5 - 1.5 * speed) + 0.6 * (ahead - speed)]


class Fishery(gym.Env):
    """Sets a yearly quota for 60 years. A stock that is fished too low never recovers."""

    CAPACITY = 800_000.0  # tonnes

    def __init__(self):
        self.action_space = spaces.Box(0, 300_000, (1,))
        self.observation_space = spaces.Box(0, np.inf, (1,))  # a survey of the stock

    def observe(self):
        return np.float32([self.stock * math.exp(self.np_random.normal(0, 0.05))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.year = 0
        self.stock = self.np_random.uniform(0.25, 0.9) * self.CAPACITY
        return self.observe(), {}

    def step(self, action):
        catch = min(max(float(action[0]), 0.0), self.stock)
        self.stock -= catch
        growth = 0.4 * self.stock * (1 - self.stock / self.CAPACITY)
        self.stock += growth * math.exp(self.np_random.normal(0, 0.3))
        self.year += 1
        return self.observe(), 1.2e-3 * catch, self.stock < 40_000, self.year == 60, {}

    @classmethod
    def reference(cls, observation):
        """Leave half of the capacity, where the stock grows fastest."""
        return [min(max(observation[0] - cls.CAPACITY / 2, 0), 300_000)]


class Junction(gym.Env):
    """Chooses which of two roads has green, every 5 s. A change loses one step to amber."""

    def __init__(self):
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Dict(
            {"queues": spaces.Box(0, 60, (2,)), "green": spaces.Discrete(2)}
        )

    def observe(self):
        return {"queues": np.float32(self.queues), "green": self.green}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.green = 0
        self.queues = np.zeros(2)
        self.rates = self.np_random.uniform(0.4, 1.2, 2)
        return self.observe(), {}

    def step(self, action):
        if action == self.green:
            self.queues[self.green] = max(self.queues[self.green] - 3, 0)
        self.green = int(action)
        self.queues = np.minimum(self.queues + self.np_random.poisson(self.rates), 60)
        self.t += 1
        return self.observe(), -5 * float(self.queues.sum()), False, self.t == 180, {}

    @staticmethod
    def reference(observation):
        """Nearly clear one road before changing."""
        green, queues = observation["green"], observation["queues"]
        return 1 - green if queues[green] < 2 <= queues[1 - green] else green


class Mixer(gym.Env):
    """Holds a tank at 1.5 m and 45 °C with a hot and a cold tap, while water is drawn off."""

    AREA = 0.5  # m²
    SECONDS = 10.0

    def __init__(self):
        self.action_space = spaces.Box(0, 4, (2,))  # litres a second, at 80 and at 10 °C
        self.observation_space = spaces.Box(0, np.inf, (3,))  # level, temperature and outflow

    def observe(self):
        return np.float32([self.level, self.heat, self.drawn])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.level, self.heat, self.drawn = self.np_random.uniform([0.8, 25, 1], [2.2, 60, 4])
        return self.observe(), {}

    def step(self, action):
        hot, cold = (min(max(float(each), 0.0), 4.0) * self.SECONDS / 1000 for each in action)
        volume = self.level * self.AREA
        self.heat = (volume * self.heat + 80 * hot + 10 * cold) / (volume + hot + cold)
        volume += hot + cold - self.drawn * self.SECONDS / 1000
        self.level = min(max(volume / self.AREA, 0.05), 3)
        if self.np_random.random() < 0.05:
            self.drawn = self.np_random.uniform(1, 4)
        cost = abs(self.heat - 45) + 10 * abs(self.level - 1.5)
        self.t += 1
        return self.observe(), -cost, False, self.t == 120, {}

    @staticmethod
    def reference(observation):
        level, heat, drawn = observation
        flow = max(drawn + 20 * (1.5 - level), 0)
        return [flow / 2 + 0.4 * (45 - heat), flow / 2 - 0.4 * (45 - heat)]


class Campaign(gym.Env):
    """Bids in 100 auctions from one budget. It ends with the auctions or with the money."""

    BIDS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.5)

    def __init__(self):
        self.action_space = spaces.Discrete(len(self.BIDS))
        # The dollars and the auctions that are left, and the chance that this viewer clicks.
        self.observation_space = spaces.Box(np.float32([0, 0, 0]), np.float32([60, 100, 1]))

    def observe(self):
        return np.float32([self.budget, self.left, self.chance])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.budget = self.np_random.uniform(15, 60)
        self.left = 100
        self.chance = self.np_random.beta(1, 30)
        return self.observe(), {}

    def step(self, action):
        price, clicks = self.np_random.lognormal(0.2, 0.5), 0.0
        if price <= min(self.BIDS[action], self.budget):
            self.budget -= price
            clicks = self.chance
        self.left -= 1
        self.chance = self.np_random.beta(1, 30)
        return self.observe(), clicks, not self.left or self.budget < 0.5, False, {}

    @classmethod
    def reference(cls, observation):
        """Bid in proportion to the chance, and more when there is money to spare."""
        budget, left, chance = observation
        wanted = 50 * chance * (budget / left) ** 0.7
        return int(np.abs(np.array(cls.BIDS) - wanted).argmin())


class Crane(gym.Env):
    """Carries a load on a 10 m rope to its place, and stills it. Only arriving is paid for."""

    SECONDS = 0.25

    def __init__(self):
        self.action_space = spaces.Box(-0.5, 0.5, (1,))  # the trolley's m/s²
        # The trolley's distance from the place and its speed, and the rope's angle and its rate.
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.state = self.np_random.uniform([-20, 0, -0.05, 0], [-5, 0, 0.05, 0]).tolist()
        return np.float32(self.state), {}

    def step(self, action):
        push = min(max(float(action[0]), -0.5), 0.5)
        place, speed, angle, rate = self.state
        speed = min(max(speed + push * self.SECONDS, -2), 2)
        rate -= (9.81 * math.sin(angle) + push * math.cos(angle)) / 10 * self.SECONDS
        place, angle = place + speed * self.SECONDS, angle + rate * self.SECONDS
        self.state = [place, speed, angle, rate]
        has_arrived = abs(place) < 0.5 and abs(speed) < 0.2 and math.hypot(angle, rate) < 0.02
        reward = 50 * has_arrived - 0.1 - 0.01 * abs(place)
        self.t += 1
        return np.float32(self.state), reward, has_arrived, self.t == 240, {}

    @staticmethod
    def reference(observation):
        place, speed, _, rate = observation
        return [-0.08 * place - 0.5 * speed + 4 * rate]


ENVS = {
    "cruise": Cruise,
    "fishery": Fishery,
    "junction": Junction,
    "mixer": Mixer,
    "campaign": Campaign,
    "crane": Crane,
}
