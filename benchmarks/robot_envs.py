"""The envs of benchmarks/robots.py."""

import time

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict

READINGS, PRIVILEGED_READINGS, MOTORS = 48, 123, 12


class Motors:
    """Workload Q: damped motors that should reach a pose. The critic also sees a terrain."""

    num_actions, device, max_episode_length = MOTORS, "cpu", 1000

    def __init__(self, num_envs):
        self.num_envs, self.cfg = num_envs, {}
        self.episode_length_buf = torch.randint(self.max_episode_length, (num_envs,))
        self.angles, self.speeds, self.actions = torch.zeros(3, num_envs, MOTORS)
        self.goals = torch.randn(num_envs, MOTORS)
        self.terrain = torch.randn(num_envs, PRIVILEGED_READINGS - READINGS)

    def get_observations(self):
        readings = torch.cat([self.angles, self.speeds, self.actions, self.goals], 1)
        groups = {"policy": readings, "critic": torch.cat([readings, self.terrain], 1)}
        return TensorDict(groups, [self.num_envs])

    def step(self, actions):
        self.actions = actions.clamp(-3, 3)
        self.speeds = 0.8 * self.speeds + 0.2 * (self.actions - self.angles)
        self.angles = self.angles + 0.2 * self.speeds
        error = (self.angles - self.goals).square().mean(1)
        self.episode_length_buf += 1
        dones = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf.masked_fill_(dones, 0)
        self.angles.masked_fill_(dones[:, None], 0)
        extras = {"time_outs": dones, "log": {"/error": error.mean()}}
        return self.get_observations(), 0.02 * (-error).exp(), dones.long(), extras


class Replay:
    """Gives the same step again and again, so all the time between two steps is the trainer's."""

    def replay(self, result):
        self.gaps.append(time.perf_counter() - self.left_at)
        self.left_at = time.perf_counter()
        return result

    def start_timing(self):
        self.gaps, self.left_at = [], time.perf_counter()


class ReplayedMotors(Motors, Replay):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.episode_length_buf = torch.arange(num_envs) % self.max_episode_length
        self.result = super().step(self.actions)
        self.start_timing()

    def step(self, actions):
        return self.replay(self.result)


class ReplayedVectorEnv(gym.vector.VectorEnv, Replay):
    """The actor's readings alone, through Gymnasium's interface."""

    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (READINGS,))
    single_action_space = gym.spaces.Box(-1, 1, (MOTORS,))

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        groups, rewards, dones, _ = ReplayedMotors(num_envs).result
        info = {"final_obs": groups["policy"] + 1}
        self.result = groups["policy"], rewards, dones < 0, dones > 0, info
        self.start_timing()

    def reset(self, *, seed=None, options=None):
        return self.result[0], {}

    def step(self, actions):
        return self.replay(self.result)


class PoolForRslRl:
    """An EnvPool behind rsl_rl's interface. As with us, a reset costs no step."""

    device = "cpu"

    def __init__(self, pool):
        self.pool, self.num_envs, self.cfg = pool, pool.num_envs, {}
        (self.num_actions,), self.observations = pool.action_space.shape, pool.reset()[0]
        self.returns, self.last_returns = np.zeros((2, self.num_envs))

    def get_observations(self):
        readings = torch.tensor(self.observations, dtype=torch.float32)
        return TensorDict({"policy": readings}, [self.num_envs])

    def step(self, actions):
        result = self.pool.step(actions.clamp(-1, 1).numpy())
        self.observations, rewards, terminated, truncated, _ = result
        self.returns += rewards
        if len(ended := np.flatnonzero(dones := terminated | truncated)):
            self.observations[ended] = self.pool.reset(ended)[0]
            self.last_returns[ended], self.returns[ended] = self.returns[ended], 0
        extras = {"time_outs": torch.tensor(truncated)}
        return self.get_observations(), torch.tensor(rewards).float(), torch.tensor(dones), extras


class TaskForRslRl:
    """A MujocoTask's vector env behind rsl_rl's interface, with its first episodes staggered."""

    device = "cpu"

    def __init__(self, envs, seed):
        self.envs, self.num_envs, self.cfg = envs, envs.num_envs, {}
        (self.num_actions,) = envs.single_action_space.shape
        self.observations, _ = envs.reset(seed=1000 * seed)
        envs.task.steps[:] = np.arange(self.num_envs) * envs.task.max_episode_steps // self.num_envs

    @staticmethod
    def as_groups(observations):
        groups = {name: torch.from_numpy(each) for name, each in observations.items()}
        return TensorDict(groups, [len(groups["policy"])])

    def get_observations(self):
        return self.as_groups(self.observations)

    def step(self, actions):
        self.observations, rewards, terminated, truncated, _ = self.envs.step(actions.numpy())
        rewards = torch.from_numpy(np.nan_to_num(rewards)).float()
        extras = {"time_outs": torch.from_numpy(truncated & ~terminated)}
        return self.get_observations(), rewards, torch.from_numpy(terminated | truncated), extras
