"""An env of a set of jobs, which can be declared in each of the ways that attention reads."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import trustclip as tc

SMALL = tc.PPOConfig(
    policy="attention",
    pointer=True,
    n_envs=2,
    n_steps=16,
    batch_size=16,
    n_epochs=1,
    normalize=True,
)
ROW = spaces.Box(0, 1000, (2,))


class Jobs(gym.Env):
    """Take a job, which pays its first entry. The queue runs empty, or is cut short."""

    def __init__(self, rows=5, kind="box", mask=None, action="pointer", extras=False, idles=False):
        self.rows, self.kind, self.mask, self.action, self.extras = rows, kind, mask, action, extras
        self.idles = idles
        jobs = spaces.Sequence(ROW, stack=kind == "stacked")
        entries = {"jobs": spaces.Box(0, 1000, (rows, 2)) if kind == "box" else jobs}
        if extras:
            entries |= {"clock": spaces.Box(0, 1e4, (1,)), "shift": spaces.Discrete(2)}
            entries |= {"machines": spaces.Box(0, 1000, (3, 2))}
        if mask == "entry":
            entries["action_mask"] = spaces.MultiBinary(rows)
        if mask in ("method", "short"):
            self.action_masks = self._mask
        self.observation_space = spaces.Dict(entries) if len(entries) > 1 else entries["jobs"]
        pick, speed = spaces.Discrete(rows), spaces.Box(-1, 1, (2,))
        both = spaces.Dict(a=spaces.MultiBinary(2), jobs=pick, speed=speed, z=spaces.Discrete(3))
        self.action_space = {"pointer": pick, "reals": speed, "mixed": both}[action]

    def _legal(self):
        """All but the job with the largest second entry, unless it is the last."""
        is_legal = self.jobs[:, 1] < self.jobs[:, 1].max(initial=0)
        return is_legal | (len(self.jobs) == 1 or not self.mask)

    def _mask(self):
        mask = self._legal()
        mask = mask if self.mask == "short" else np.pad(mask, (0, self.rows - len(mask)))
        return np.r_[[True] * 4, mask, False, True, True] if self.action == "mixed" else mask

    def _observe(self):
        jobs = np.pad(self.jobs, ((0, self.rows - len(self.jobs)), (0, 0)))
        entries = {"jobs": {"box": jobs, "stacked": self.jobs}.get(self.kind, tuple(self.jobs))}
        if self.extras:
            entries |= {"clock": np.float32([100 * self.time]), "shift": self.time % 2}
            entries |= {"machines": self.machines}
        if self.mask == "entry":
            entries["action_mask"] = self._mask().astype(np.int8)
        return entries if len(entries) > 1 else entries["jobs"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        n_jobs = self.np_random.integers(self.rows - 2, self.rows + 1)
        self.jobs, self.machines = (
            self.np_random.uniform(1, 1000, (n, 2)).astype(np.float32) for n in (n_jobs, 3)
        )
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        if not len(self.jobs):
            return self._observe(), 0.0, True, False, {}
        at = {"pointer": lambda: action, "mixed": lambda: action["jobs"]}.get(self.action, int)()
        assert self._legal()[at]
        reward = float(self.jobs[at, 0]) / 100 / self.time
        self.jobs = np.delete(self.jobs, at, axis=0)
        return self._observe(), reward, False, not (len(self.jobs) or self.idles), {}

    def save_state(self):
        return {name: getattr(self, name) for name in ("jobs", "machines", "time")}

    def load_state(self, state):
        vars(self).update(state)


class Market(ParallelEnv):
    """Each agent picks a row of its own set, once. The seller's rows are wider."""

    possible_agents = ("a", "b", "c")

    def __init__(self, rows=5):
        self.rows, self.metadata = rows, {}

    def observation_space(self, agent):
        return spaces.Box(0, 1000, (self.rows, 3)) if agent == "c" else spaces.Sequence(ROW)

    def action_space(self, agent):
        return spaces.Discrete(self.rows)

    def state(self):
        return self.offers.ravel()[:4]

    def _observe(self):
        jobs = tuple(self.offers[:, :2])
        return {"a": jobs, "b": jobs[1:], "c": np.pad(self.offers, ((0, 2), (0, 0)))}

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.offers = np.random.default_rng(seed).uniform(1, 1000, (self.rows - 2, 3))
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        shown, self.agents = self._observe(), []
        rewards = {agent: float(shown[agent][at][0]) for agent, at in actions.items()}
        assert all(rewards.values())  # or it picked padding
        flags = dict.fromkeys(actions, True), dict.fromkeys(actions, False)
        return shown, rewards, *flags, {agent: {} for agent in actions}


def trained(env=Jobs, seed=0, **settings):
    """Two iterations, after which no two rows are scored alike."""
    return tc.PPO(env, SMALL.replace(**settings), seed).learn(64)
