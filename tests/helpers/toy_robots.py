"""A batch of envs with rsl_rl's interface, whose every value can be worked out by hand."""

import copy

import pytest
import torch


class Clocks:
    """Env i has episodes of `3 + i` steps, each paying `1 + i`. Even envs time out; odd ones fall.

    The actor's group holds (step, i), and the critic's holds ten times the step.
    """

    num_actions, device, max_episode_length = 2, "cpu", 10

    def __init__(self, num_envs=4, final_obs=False, log=lambda calls: {}):
        self.num_envs, self.cfg, self.gives_finals, self.log = num_envs, {}, final_obs, log
        self.numbers, self.actions = torch.arange(num_envs), []
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)

    def get_observations(self):
        steps = self.episode_length_buf.float()
        return {"policy": torch.stack([steps, self.numbers], 1), "critic": 10 * steps[:, None]}

    def step(self, actions):
        self.actions.append(actions)
        self.episode_length_buf += 1
        dones = self.episode_length_buf >= 3 + self.numbers
        # As in legged_gym, the flags of envs that go on are stale.
        extras = {"time_outs": self.numbers % 2 == 0, "log": self.log(len(self.actions))}
        if self.gives_finals:
            extras["final_obs"] = self.get_observations()
        self.episode_length_buf[dones] = 0
        return self.get_observations(), 1.0 + self.numbers, dones.long(), extras


def for_rsl_rl(env):
    """The env as a true subclass of rsl_rl's `VecEnv`, which gives TensorDicts."""
    base = pytest.importorskip("rsl_rl.env").VecEnv
    from tensordict import TensorDict

    class Wrapped(base):
        def __getattr__(self, name):
            return getattr(env, name)

        def get_observations(self):
            return TensorDict(env.get_observations(), [env.num_envs])

        def step(self, actions):
            groups, *rest = env.step(actions)
            return TensorDict(groups, [env.num_envs]), *rest

    return Wrapped()


def their_algorithm(env, train_cfg):
    runners = pytest.importorskip("rsl_rl.runners")
    return runners.OnPolicyRunner(env, copy.deepcopy(train_cfg)).alg
