"""Small PettingZoo envs whose right transitions are known."""

import copy
import random

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Toy:
    possible_agents, metadata, render_mode = ("A", "B"), {"name": "toy"}, None
    observations, actions = spaces.Box(-99, 99, (2,), np.float32), spaces.Discrete(2)

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def observe(self, agent):
        return np.array([self.possible_agents.index(agent), self.time], np.float32)

    def state(self):
        return np.array([10.0 * self.time, -1, 2])


class Shifts(Toy, ParallelEnv):
    """Each agent acts from its first to its last step, counted from 1, and earns 1 a step."""

    def __init__(self, a=(1, 2), b=(1, 5), backwards=False, truncates=False):
        self.shifts, self.backwards, self.truncates = {"A": a, "B": b}, backwards, truncates

    def _each(self, agents, value):
        return {agent: value(agent) for agent in sorted(agents, reverse=self.backwards)}

    def _call_roll(self):
        present = [agent for agent, (x, y) in self.shifts.items() if x <= self.time + 1 <= y]
        self.agents = sorted(present, reverse=self.backwards)

    def reset(self, seed=None, options=None):
        self.time = 0
        self._call_roll()
        return self._each(self.agents, self.observe), self._each(self.agents, lambda _: {})

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        self.time += 1
        self._call_roll()
        told = {*actions, *self.agents}
        left = self._each(told, lambda agent: agent not in self.agents)
        never = self._each(told, lambda _: False)
        return (
            self._each(told, self.observe),
            self._each(told, lambda _: 1.0),
            *((never, left) if self.truncates else (left, never)),
            self._each(told, lambda agent: {"is_success": agent == "A"}),
        )


class Turns(Toy, AECEnv):
    """Agents move in `order`. After move k, A and B get `pay[k]`."""

    def __init__(self, order="AB", pay=((0, 0), (-1, 1)), truncates=False):
        self.order, self.pay, self.truncates = order, pay, truncates

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.agent_selection = 0, list(self.possible_agents), self.order[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def _play(self, action):
        """Gives the rewards, and who is next or None."""
        return self.pay[self.time - 1], (self.order[self.time :] or [None])[0]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self.time, self._cumulative_rewards[mover] = self.time + 1, 0
        rewards, following = self._play(action)
        self.rewards = dict(zip(self.agents, rewards, strict=True))
        self._accumulate_rewards()
        if following is None:
            ended = self.truncations if self.truncates else self.terminations
            ended.update(dict.fromkeys(self.agents, True))
        self.agent_selection = following or mover


class Nim(Turns):
    """Take 1 to 3 from a heap of random size. Whoever takes the last wins. Masks are in `info`."""

    actions, observations = spaces.Discrete(3), spaces.Box(0, 1, (12,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset()
        self.heap = self._deal(seed)
        self._show_masks()

    def _deal(self, seed):
        return int(np.random.default_rng(seed).choice([5, 6, 7, 9, 10, 11]))

    def _show_masks(self):
        self.infos = {agent: {"action_mask": np.arange(3) < self.heap} for agent in self.agents}

    def observe(self, agent):
        return np.eye(12, dtype=np.float32)[self.heap]

    def state(self):
        return np.array([self.heap, self.time], np.float32)

    def _play(self, action):
        assert action < self.heap
        self.heap -= action + 1
        self._show_masks()
        if self.heap:
            return (0, 0), "AB"[self.time % 2]
        return ((1, -1) if self.agent_selection == "A" else (-1, 1)), None


class UnseededNim(Nim):
    """Its deals follow no seed, so playing the same moves again gives another game."""

    dealer = random.Random(0)

    def _deal(self, seed):
        return self.dealer.randint(5, 11)


class SavedNim(Nim):
    """Its deals depend on how many came before, which only its own state can tell."""

    n_deals = 0

    def _deal(self, seed):
        self.n_deals += 1
        return 5 + self.n_deals % 7

    def save_state(self):
        return {name: each for name, each in vars(self).items() if name not in ("order", "pay")}

    def load_state(self, state):
        vars(self).update(copy.deepcopy(state))


class Roles(Shifts):
    """Both see the same. A is paid for action 0, and B for action 1."""

    def observe(self, agent):
        return np.zeros(2, np.float32)

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {x: float(actions[x] == "AB".index(x)) for x in actions}, *rest


class Hunt(ParallelEnv):
    """Two wolves and a sheep, whose spaces differ. Each step shows a cue, for four steps.

    A wolf earns 1 for each wolf that names the cue, and costs the sheep as much. The sheep earns
    by how near its number is to 10 + 2 * cue. `log` gets (agent, cue, action, reward).
    """

    possible_agents, metadata, render_mode = ("wolf_0", "sheep", "wolf_1"), {"name": "hunt"}, None

    def __init__(self, log=None):
        self.log = [] if log is None else log

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "sheep" else spaces.Box(-9, 9, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Box(8, 16, (1,), np.float32) if agent == "sheep" else spaces.Discrete(3)

    def state(self):
        return np.array([self.cue, self.time, 7.0])

    def _deal(self):
        self.cue = int(self.rng.integers(3))
        wolfs = np.float32([self.cue - 1, abs(self.cue - 1)])
        return {agent: self.cue if agent == "sheep" else wolfs for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, [*self.possible_agents]
        return self._deal(), {agent: {} for agent in self.agents}

    def _pay(self, actions):
        hits = sum(actions[agent] == self.cue for agent in ("wolf_0", "wolf_1"))
        miss = abs(float(actions["sheep"][0]) - 10 - 2 * self.cue)
        return {"wolf_0": float(hits), "sheep": -miss - hits, "wolf_1": float(hits)}

    def step(self, actions):
        assert all(self.action_space(agent).contains(x) for agent, x in actions.items())
        rewards, self.time = self._pay(actions), self.time + 1
        self.log += [(x, self.cue, np.ravel(actions[x])[0], rewards[x]) for x in actions]
        is_over = self.time == 4
        self.agents = [] if is_over else self.agents
        flags = (dict.fromkeys(actions, each) for each in (False, is_over))
        return self._deal(), rewards, *flags, {agent: {} for agent in actions}


class UnevenNim(Nim):
    """B may take only 1 or 2. It sees the heap as a number, in a dict with its mask."""

    def observation_space(self, agent):
        own = {"heap": spaces.Discrete(12), "action_mask": spaces.MultiBinary(2)}
        return spaces.Dict(own) if agent == "B" else self.observations

    def action_space(self, agent):
        return spaces.Discrete(2) if agent == "B" else self.actions

    def _show_masks(self):
        self.infos = {"A": {"action_mask": np.arange(3) < self.heap}, "B": {}}

    def observe(self, agent):
        own = {"heap": self.heap, "action_mask": np.int8(np.arange(2) < self.heap)}
        return own if agent == "B" else super().observe(agent)
