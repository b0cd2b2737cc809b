"""One task, behind every interface of env and with every kind of action.

An episode is cut after four steps. The observation and the picture show the step, and the reward
is the sum of the action's numbers. Where there is a mask, each choice may not be the step modulo 3.
"""

from functools import cache, partial

import gymnasium as gym
import numba
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec
from stable_baselines3.common import vec_env
from toy_envs import MIXED_ACTIONS

from trustclip.envs import CompiledEnv, MujocoTask

LENGTH, N_ENVS = 4, 2
READINGS = spaces.Box(-1, 1, (2,))
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary(3),
    "box": spaces.Box(-2, 1, (2,)),
    "gsde": spaces.Box(-2, 1, (2,)),
    "composite": MIXED_ACTIONS,
    "masked": spaces.MultiDiscrete([3, 3]),
    "mask_in_observation": spaces.Discrete(3),
}
DRAWING = {"render_modes": ["rgb_array"], "render_fps": 10}


def numbers_of(action):
    if isinstance(action, dict | tuple):
        parts = action.values() if isinstance(action, dict) else action
        return np.concatenate([numbers_of(part) for part in parts])
    return np.ravel(action).astype(float)


def picture(step):
    return np.full((4, 4, 3), 50 * step, np.uint8)


def shown(kind, step):
    """The observation and the info."""
    readings, mask = np.float32([step / LENGTH, -1]), np.int8(np.arange(3) != step % 3)
    if kind == "mask_in_observation":
        return {"action_mask": mask, "readings": readings}, {}
    return readings, {"action_mask": np.tile(mask, 2)} if kind == "masked" else {}


class Task(gym.Env):
    metadata, render_mode = DRAWING, "rgb_array"

    def __init__(self, kind):
        self.kind, self.steps = kind, 0
        self.action_space, self.observation_space = ACTIONS[kind], READINGS
        if kind == "mask_in_observation":
            mask = spaces.Box(0, 1, (3,), np.int8)
            self.observation_space = spaces.Dict(action_mask=mask, readings=READINGS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return shown(self.kind, 0)

    def step(self, action):
        assert action in self.action_space
        assert "mask" not in self.kind or self.steps % 3 not in numbers_of(action)
        self.steps += 1
        observation, info = shown(self.kind, self.steps)
        return observation, numbers_of(action).sum(), False, self.steps == LENGTH, info

    def render(self):
        return picture(self.steps)

    def save_state(self):
        return {"steps": self.steps}

    def load_state(self, state):
        self.steps = state["steps"]


def vector(kind):
    """The wrapper keeps trustclip from stepping the envs inside by itself."""
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([partial(Task, kind)] * N_ENVS))


def sb3(kind):
    """So does this one."""
    return vec_env.VecMonitor(vec_env.DummyVecEnv([partial(Task, kind)] * N_ENVS))


class Robots:
    """rsl_rl's interface. Its actions have no bounds, so it clips them."""

    num_envs, num_actions, device, max_episode_length = N_ENVS, 2, "cpu", LENGTH
    render_mode = "rgb_array"

    def __init__(self, kind):
        self.kind, self.episode_length_buf = kind, torch.zeros(N_ENVS, dtype=torch.long)

    def get_observations(self):
        rows = [shown(self.kind, step)[0] for step in self.episode_length_buf.tolist()]
        return {"policy": torch.from_numpy(np.array(rows))}

    def step(self, actions):
        self.episode_length_buf = (self.episode_length_buf + 1) % LENGTH
        dones = self.episode_length_buf == 0
        return self.get_observations(), actions.sum(1), dones, {"time_outs": dones}

    def render(self):
        return picture(int(self.episode_length_buf[0]))


class Simulated(MujocoTask):
    """The model only has to be stepped."""

    model = "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
    max_episode_steps, action_space = LENGTH, ACTIONS["box"]

    def setup(self):
        self.paid = np.zeros(self.num_envs)

    def act(self, actions):
        self.paid[:] = actions.sum(axis=1)

    def reward(self):
        return self.paid.copy()

    def observe(self):
        return np.array([shown("box", step)[0] for step in self.steps])


class Pair(pettingzoo.ParallelEnv):
    """Two agents, each with the task to itself."""

    metadata, render_mode = DRAWING | {"name": "pair"}, "rgb_array"

    def __init__(self, kind):
        self.tasks = {"left": Task(kind), "right": Task(kind)}
        self.possible_agents = list(self.tasks)

    def observation_space(self, agent):
        return self.tasks[agent].observation_space

    def action_space(self, agent):
        return self.tasks[agent].action_space

    def _by_agent(self, results):
        return tuple(
            dict(zip(self.tasks, each, strict=True)) for each in zip(*results, strict=True)
        )

    def reset(self, seed=None, options=None):
        self.agents = list(self.tasks)
        return self._by_agent([task.reset() for task in self.tasks.values()])

    def step(self, actions):
        results = self._by_agent([task.step(actions[name]) for name, task in self.tasks.items()])
        self.agents = [name for name, is_truncated in results[3].items() if not is_truncated]
        return results

    def render(self):
        return self.tasks["left"].render()


def in_turns(kind):
    return parallel_to_aec(Pair(kind))


@numba.njit(cache=True)
def _reset(state, rng):
    state[1] = -1


@numba.njit(cache=True)
def _step(state, action, rng):
    state[0] += 1 / LENGTH
    return float(np.sum(np.asarray(action))), False


@numba.njit(cache=True)
def _mask(state, out):
    out[int(state[0] * LENGTH) % 3] = out[3 + int(state[0] * LENGTH) % 3] = False


@cache
def _definition(kind):
    definition = CompiledEnv(
        reset=_reset,
        step=_step,
        mask=_mask if kind == "masked" else None,
        render=lambda state: picture(int(state[0] * LENGTH)),
        state_size=2,
        observation_space=READINGS,
        action_space=ACTIONS[kind],
        max_episode_steps=LENGTH,
    )
    definition.register(f"table/{kind}-v0")
    return definition


def compiled_id(kind):
    _definition(kind)
    return f"table/{kind}-v0"


def ready_compiled(kind):
    return _definition(kind).make_vec(N_ENVS, render_mode="rgb_array")
