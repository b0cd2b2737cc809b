"""Six envs of running things, in natural units.

Each has a `reference`: a sensible rule of the observation, which need not be the best one.
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class House(gym.Env):
    """Floor heating for two days, in steps of 20 minutes. The floor takes hours to warm the air.

    The reward is minus the euros paid for heat, and for discomfort from 6 to 23 o'clock.
    """

    HOURS = 1 / 3  # in a step
    COMFORT = 21.0  # °C

    def __init__(self):
        self.action_space = spaces.Box(0, 12_000, (1,))  # watts
        # The air's, the floor's and the outdoor temperature, and the hour of the day.
        self.observation_space = spaces.Box(
            np.float32([-20, -20, -30, 0]), np.float32([60, 80, 30, 24])
        )

    def observe(self):
        self.hour = self.t * self.HOURS % 24
        self.outdoors = self.weather - 4 * math.cos((self.hour - 3) * math.pi / 12)
        return np.float32([self.air, self.floor, self.outdoors, self.hour])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.weather = self.np_random.uniform(-8, 10)
        self.air = self.np_random.uniform(17, 21)
        self.floor = self.air + 3
        return self.observe(), {}

    def step(self, action):
        kw = min(max(float(action[0]), 0.0), 12_000.0) / 1000
        from_floor = 1.0 * (self.floor - self.air)  # kW
        lost = 0.25 * (self.air - self.outdoors)
        self.floor += (kw - from_floor) * self.HOURS / 3.0  # 3 kWh warm it by a degree
        self.air += (from_floor - lost) * self.HOURS / 1.5
        self.weather += self.np_random.normal(0, 0.15)
        discomfort = 0.3 * (self.air - self.COMFORT) ** 2 if 6 <= self.hour < 23 else 0.0
        cost = (0.08 * kw + discomfort) * self.HOURS
        self.t += 1
        return self.observe(), -cost, False, self.t == 144, {}

    @classmethod
    def reference(cls, observation):
        """Make up for the steady loss, and correct the air's and the floor's errors."""
        air, floor, outdoors, _ = observation
        loss = 0.25 * (cls.COMFORT - outdoors)
        kw = loss + 1.5 * (cls.COMFORT - air) + 1.5 * (cls.COMFORT + loss - floor)
        return [1000 * kw]


class Reservoir(gym.Env):
    """A dam, week by week for two years. If it is overtopped, the episode ends at a great cost.

    The reward is in euros: for power, less fines for a dry river and for a flooded one.
    """

    CAPACITY = 400e6  # m³
    WEEK = 604_800  # s

    def __init__(self):
        # The flows through the turbines and the spillway, in m³/s.
        self.action_space = spaces.Box(np.float32([0, 0]), np.float32([80, 200]))
        # The volume, last week's inflow, and the week of the year.
        self.observation_space = spaces.Box(
            np.float32([0, 0, 0]), np.float32([2 * self.CAPACITY, np.inf, 52])
        )

    def observe(self):
        return np.float32([self.volume, self.inflow, self.week % 52])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.week = 0
        self.volume = self.np_random.uniform(0.3, 0.7) * self.CAPACITY
        self.inflow = 20.0
        self.wetness = 0.0
        return self.observe(), {}

    def step(self, action):
        self.wetness = 0.8 * self.wetness + self.np_random.normal(0, 0.15)
        thaw = math.exp(-(((self.week % 52 - 20) / 6) ** 2))
        self.inflow = (20 + 110 * thaw) * math.exp(self.wetness)
        available = self.volume / self.WEEK + self.inflow
        turbines = min(max(float(action[0]), 0.0), 80.0, available)
        spilled = min(max(float(action[1]), 0.0), 200.0, available - turbines)
        head = 30 + 50 * self.volume / self.CAPACITY  # m
        megawatts = 0.9 * 9.81 * head * turbines / 1000
        river = turbines + spilled
        fines = 20_000 * max(25 - river, 0) + 5000 * max(river - 150, 0)
        self.volume = (available - river) * self.WEEK
        is_overtopped = self.volume > self.CAPACITY
        reward = 60 * 168 * megawatts - fines - 10e6 * is_overtopped
        self.week += 1
        return self.observe(), reward, is_overtopped, self.week == 104, {}

    @classmethod
    def reference(cls, observation):
        """Steer toward a level that leaves room for the thaw. Spill only when nearly full."""
        volume, inflow, week = observation
        level = volume / cls.CAPACITY
        wanted = 0.4 if 8 <= week < 20 else 0.8
        return [max(25, inflow + 200 * (level - wanted)), 1200 * max(level - 0.8, 0)]


class Servers(gym.Env):
    """Scales a pool of servers, minute by minute for four hours. A server takes five to boot.

    The actions stop one, do nothing, start one and start three. Servers and waiting cost dollars.
    """

    RATE = 600  # requests that a server answers in a minute
    MOST = 40

    def __init__(self):
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Dict(
            {
                "queue": spaces.Box(0, 50_000, (1,)),
                "arrivals": spaces.Box(0, np.inf, (1,)),
                "running": spaces.Box(0, self.MOST, (1,)),
                "booting": spaces.Box(0, 3, (5,)),
            }
        )

    def observe(self):
        return {
            "queue": np.float32([self.queue]),
            "arrivals": np.float32([self.arrivals]),
            "running": np.float32([self.running]),
            "booting": np.float32(self.booting),
        }

    def demand(self):
        return self.base * (1 + 0.6 * math.sin(self.phase + self.minute * math.pi / 60))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.minute = 0
        self.base = self.np_random.uniform(3000, 9000)
        self.phase = self.np_random.uniform(0, 2 * math.pi)
        self.arrivals = self.demand()
        self.queue = 0
        self.running = math.ceil(self.arrivals / self.RATE)
        self.booting = [0] * 5
        return self.observe(), {}

    def step(self, action):
        room = self.MOST - self.running - sum(self.booting)
        self.booting.append(min((0, 0, 1, 3)[action], room))
        self.running = max(self.running + self.booting.pop(0) - int(action == 0), 1)
        self.arrivals = self.np_random.poisson(self.demand())
        waiting = max(self.queue + self.arrivals - self.RATE * self.running, 0)
        self.queue = min(waiting, 50_000)  # the rest are turned away
        cost = 0.02 * (self.running + sum(self.booting)) + 1e-4 * waiting
        self.minute += 1
        return self.observe(), -cost, False, self.minute == 240, {}

    @classmethod
    def reference(cls, observation):
        """Keep a tenth in reserve, and enough more to clear the queue in ten minutes."""
        load = 1.1 * observation["arrivals"][0] + observation["queue"][0] / 10
        short = load / cls.RATE - observation["running"][0] - observation["booting"].sum()
        return 3 if short > 2 else 2 if short > 0 else 0 if short < -1.5 else 1


class Workshop(gym.Env):
    """Four machines that wear, for 200 days. Each day, each one runs, is serviced or is replaced.

    A service undoes most wear, but cannot mend a broken machine. The reward is the day's profit.
    """

    MACHINES = 4
    RUN, SERVICE, REPLACE = range(3)

    def __init__(self):
        self.action_space = spaces.MultiDiscrete([3] * self.MACHINES)
        # Each machine's vibration in mm/s, which is 0 if it is broken.
        self.observation_space = spaces.Box(0, np.inf, (self.MACHINES,))

    def observe(self):
        vibration = 2 + 10 * self.wear + self.np_random.uniform(-0.5, 0.5, self.MACHINES)
        return np.where(self.is_broken, 0, vibration).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        self.wear = self.np_random.uniform(0, 0.5, self.MACHINES)
        self.is_broken = np.zeros(self.MACHINES, bool)
        return self.observe(), {}

    def step(self, action):
        profit = 0.0
        for i, choice in enumerate(action):
            if choice == self.REPLACE:
                profit -= 6000
                self.wear[i] = 0.0
                self.is_broken[i] = False
            elif choice == self.SERVICE:
                profit -= 700
                self.wear[i] *= 0.3
            elif not self.is_broken[i]:
                profit += 400
                self.wear[i] += self.np_random.exponential(0.03)
                self.is_broken[i] = self.np_random.random() < 0.15 * self.wear[i] ** 4
        self.day += 1
        return self.observe(), profit, False, self.day == 200, {}

    @classmethod
    def reference(cls, observation):
        """Service a machine that shakes, and replace a broken one."""
        choices = np.where(observation > 7, cls.SERVICE, cls.RUN)
        return np.where(observation == 0, cls.REPLACE, choices)


class Tickets(gym.Env):
    """Prices the seats of a flight over its last 60 days. Late buyers will pay more.

    The episode ends when the plane leaves or is full. The reward is the day's takings.
    """

    PRICES = (59, 79, 99, 129, 159, 199, 249, 319, 399)

    def __init__(self):
        self.action_space = spaces.Discrete(len(self.PRICES))
        # The seats left, the days left, and how many people look at this flight in a day.
        self.observation_space = spaces.Box(np.float32([0, 0, 0]), np.float32([180, 60, 40]))

    def observe(self):
        return np.float32([self.seats, self.days, self.interest])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seats = int(self.np_random.integers(60, 181))
        self.days = 60
        self.interest = self.np_random.uniform(5, 25)
        return self.observe(), {}

    @staticmethod
    def usual_budget(days):
        return 50 + 200 * np.exp(-days / 12)

    @classmethod
    def share_who_buy(cls, price, days):
        return 1 / (1 + (price / cls.usual_budget(days)) ** 4)

    def step(self, action):
        price = self.PRICES[action]
        buyers = self.np_random.poisson(self.interest * self.share_who_buy(price, self.days))
        sold = min(buyers, self.seats)
        self.seats -= sold
        self.days -= 1
        return self.observe(), float(price * sold), self.seats == 0 or self.days == 0, False, {}

    @classmethod
    def reference(cls, observation):
        """Find what a seat must be worth for the rest to last, and maximise the margin over it."""
        seats, days, interest = observation
        prices = np.array(cls.PRICES)
        shares = cls.share_who_buy(prices, np.arange(days, 0, -1)[:, None])
        for worth in range(0, 400, 10):
            best = ((prices - worth) * shares).argmax(axis=1)
            if interest * shares[np.arange(len(best)), best].sum() <= seats:
                break
        return best[0]


class Docking(gym.Env):
    """A craft drifts near a port, and has five minutes to touch it slowly, in steps of 2 s.

    Docking pays 100, and a crash or leaving the area costs 20. Otherwise only fuel counts.
    """

    MASS = 500.0  # kg
    THRUST = 20.0  # N
    SECONDS = 2.0

    def __init__(self):
        self.action_space = spaces.Box(-self.THRUST, self.THRUST, (2,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))  # m from the port, and m/s

    def observe(self):
        return np.float32([*self.position, *self.velocity])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * math.pi)
        self.t = 0
        self.position = self.np_random.uniform(4, 15) * np.array([np.cos(angle), np.sin(angle)])
        self.velocity = self.np_random.normal(0, 0.05, 2)
        return self.observe(), {}

    def step(self, action):
        force = np.clip(action, -self.THRUST, self.THRUST)
        self.velocity += force / self.MASS * self.SECONDS
        self.position += self.velocity * self.SECONDS
        distance = math.hypot(*self.position)
        has_ended = distance < 2 or distance > 30
        reward = -0.002 * float(np.abs(force).sum())
        if has_ended:
            reward += 100 if distance < 2 and math.hypot(*self.velocity) < 0.2 else -20
        self.t += 1
        return self.observe(), reward, has_ended, self.t == 150, {}

    @classmethod
    def reference(cls, observation):
        """Head for the port at 0.15 m/s."""
        position, velocity = observation[:2], observation[2:]
        wanted = -0.15 * position / math.hypot(*position)
        return 0.5 * cls.MASS / cls.SECONDS * (wanted - velocity)


ENVS = {
    "house": House,
    "reservoir": Reservoir,
    "servers": Servers,
    "workshop": Workshop,
    "tickets": Tickets,
    "docking": Docking,
}
