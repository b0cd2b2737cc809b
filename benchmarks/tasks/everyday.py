"""Three envs as people write them, in natural units, each with a rule that scores well."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Battery(gym.Env):
    """A home battery on a time-of-use tariff, for three days. The reward is minus the bill."""

    CAPACITY = 13.5  # kWh
    POWER = 5.0  # kW
    EFFICIENCY = 0.95
    HOURS = 0.25  # in a step
    EXPORT_PRICE = 0.05  # euros a kWh
    STEPS = 288

    def __init__(self):
        self.action_space = spaces.Box(-self.POWER, self.POWER, (1,))  # positive charges
        # The charge, the hour of the day, the price, and the load less solar power.
        self.observation_space = spaces.Box(
            np.float32([0, 0, 0, -10]), np.float32([self.CAPACITY, 24, 1, 10])
        )

    def observe(self):
        return np.float32([self.charge, self.hour[self.t], self.price[self.t], self.net[self.t]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.hour = np.arange(self.STEPS + 1) * self.HOURS % 24

        def bump(at, width):
            return np.exp(-(((self.hour - at) / width) ** 2))

        self.price = 0.22 - 0.10 * bump(3, 2.5) + 0.10 * bump(8, 1.5) + 0.25 * bump(19, 2)
        self.price += rng.normal(0, 0.005, self.hour.size)
        load = 0.5 + bump(7.5, 1.2) + 2.5 * bump(19, 2.2) + rng.normal(0, 0.1, self.hour.size)
        self.net = load - rng.uniform(0.5, 3.0) * bump(13, 2.5)
        self.t = 0
        self.charge = 0.0
        return self.observe(), {}

    def step(self, action):
        room = (self.CAPACITY - self.charge) / self.EFFICIENCY / self.HOURS
        stored = self.charge * self.EFFICIENCY / self.HOURS
        kw = max(min(float(action[0]), self.POWER, room), -self.POWER, -stored)
        self.charge += kw * self.HOURS * (self.EFFICIENCY if kw > 0 else 1 / self.EFFICIENCY)
        self.charge = min(max(self.charge, 0.0), self.CAPACITY)
        bought = (self.net[self.t] + kw) * self.HOURS
        bill = bought * (self.price[self.t] if bought > 0 else self.EXPORT_PRICE)
        self.t += 1
        return self.observe(), -float(bill), False, self.t == self.STEPS, {}

    @classmethod
    def reference(cls, observation):
        """Charge in the night's trough, soak up spare solar power, and cover dear hours."""
        charge, _, price, net = observation
        if price < 0.135:
            return [cls.POWER if charge < 10 else 0.0]
        return [-net if net < 0 or price > 0.23 else 0.0]


class Inventory(gym.Env):
    """One item, for 120 days. Orders take four days, and unmet demand waits at a cost."""

    LEAD_DAYS = 4
    DEMAND = 30.0  # units a day
    HOLDING_COST = 25.0
    BACKORDER_COST = 250.0

    def __init__(self):
        self.action_space = spaces.Box(0, 100, (1,))  # units ordered today
        # The net stock, then the orders in transit, oldest first.
        self.observation_space = spaces.Box(-np.inf, np.inf, (1 + self.LEAD_DAYS,))

    def observe(self):
        return np.float32([self.stock, *self.coming])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        self.stock = float(self.np_random.integers(0, 60))
        self.coming = [self.DEMAND] * self.LEAD_DAYS
        return self.observe(), {}

    def step(self, action):
        self.coming.append(min(max(float(action[0]), 0.0), 100.0))
        self.stock += self.coming.pop(0) - self.np_random.poisson(self.DEMAND)
        cost = max(self.HOLDING_COST * self.stock, -self.BACKORDER_COST * self.stock)
        self.day += 1
        return self.observe(), -cost, False, self.day == 120, {}

    @staticmethod
    def reference(observation):
        """The optimum: order up to the 250/275 quantile of five days' demand."""
        return [166 - observation.sum()]


class Shop(gym.Env):
    """An order costs 1, and sells for 2 when it arrives ten steps later."""

    LEAD = 10

    def __init__(self):
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Box(0, 1, (self.LEAD,))  # the orders on their way

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.coming = np.zeros(self.LEAD, np.float32)
        return self.coming, {}

    def step(self, action):
        reward = 2 * float(self.coming[0]) - float(action)
        self.coming = np.append(self.coming[1:], np.float32(action))
        self.t += 1
        return self.coming, reward, False, self.t == 100, {}

    @staticmethod
    def reference(observation):
        return 1


ENVS = {"battery": Battery, "inventory": Inventory, "shop": Shop}
