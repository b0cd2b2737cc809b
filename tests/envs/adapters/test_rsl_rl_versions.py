"""Envs with the interfaces of rsl_rl 1 (legged_gym's) and 2, and bare ones of Isaac Lab."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_robots import Clocks

import trustclip as tc
from trustclip.errors import UsageError

SMALL = tc.PPOConfig(n_steps=12, batch_size=48, n_epochs=1)


class Legged(Clocks):
    """As in legged_gym, it shows only zeros until the runner resets it, which takes a step."""

    def __init__(self, has_critic=True):
        super().__init__()
        self.has_critic, self.n_resets = has_critic, 0
        self.groups = {"policy": torch.zeros(4, 2), "critic": torch.zeros(4, 1)}

    def get_observations(self):
        return self.groups["policy"]

    def get_privileged_observations(self):
        return self.groups["critic"] if self.has_critic else None

    def reset(self):
        self.n_resets += 1
        self.episode_length_buf[:] = 0
        return self.step(torch.zeros(4, 2))[:2]

    def step(self, actions):
        _, rewards, dones, extras = super().step(actions)
        self.groups = super().get_observations()
        extras = {"time_outs": extras["time_outs"], "episode": {"level": torch.tensor(2.0)}}
        return self.get_observations(), self.get_privileged_observations(), rewards, dones, extras


class Second(Clocks):
    def __init__(self, has_critic=True):
        super().__init__()
        self.names = ["policy", "critic"] if has_critic else []

    def get_observations(self):
        groups = super().get_observations()
        return groups["policy"], {"observations": {name: groups[name] for name in self.names}}

    def get_privileged_observations(self):
        """Envs that were ported from legged_gym keep this."""

    def step(self, actions):
        (observations, groups), rewards, dones, extras = super().step(actions)
        return observations, rewards, dones, extras | groups


@pytest.mark.parametrize("has_critic", [True, False])
@pytest.mark.parametrize(("kind", "first_step"), [(Legged, 1), (Second, 0)])
def test_an_older_interface_gives_the_same_transitions(kind, first_step, has_critic):
    agent = tc.PPO(kind(has_critic), SMALL).learn(48)
    rollout, lengths = agent.core.trainer.rollout, 3 + np.arange(4)
    steps = (first_step + np.arange(12))[:, None] % lengths
    np.testing.assert_array_equal(rollout.inputs, np.dstack(np.broadcast_arrays(steps, range(4))))
    np.testing.assert_array_equal(rollout.states, np.dstack([10 * steps])[..., : int(has_critic)])
    np.testing.assert_array_equal(rollout.truncated, (steps == lengths - 1) & [1, 0, 1, 0])
    np.testing.assert_array_equal(rollout.terminated, (steps == lengths - 1) & [0, 1, 0, 1])
    assert agent.config.critic_keys == ("critic" if has_critic else "policy",)
    assert agent.evaluate(4).returns.tolist() == [3, 8, 15, 24]


def test_legged_gyms_env_is_reset_once_and_its_log_is_read():
    env, seen = Legged(), []
    tc.PPO(env, SMALL).learn(48, seen.append)
    tc.PPO(env, SMALL).learn(48)
    assert (env.n_resets, len(env.actions)) == (1, 1 + 24)
    assert seen[0].episodes == 3 + 2 + 1 + 1  # the reset took a step of each first episode
    assert seen[0].logged == {"env/level": 2}


def test_an_env_last_stepped_in_inference_mode_trains_and_answers_a_callback():
    class Rebinding(Clocks):
        def get_observations(self):
            self.episode_length_buf += 0
            return super().get_observations()

        def step(self, actions):
            self.rewind(0)
            self.episode_length_buf = self.episode_length_buf.clone()
            return super().step(actions)

        def rewind(self, steps):
            self.episode_length_buf -= steps

    class Rewinding(tc.Callback):
        def on_iteration(self, training):
            training.envs.call("rewind", 1)

    with torch.inference_mode():
        (env := Rebinding()).step(torch.zeros(4, 2))
    tc.PPO(env, SMALL).learn(48, Rewinding())
    assert env.episode_length_buf.tolist() == [13 % length - 1 for length in (3, 4, 5, 6)]


class Bare:
    is_vector_env, num_envs = True, 4
    observation_space = gym.spaces.Dict(policy=gym.spaces.Box(-np.inf, np.inf, (4, 2)))
    action_space = gym.spaces.Box(-np.inf, np.inf, (4, 2))


class IsaacLabs(Bare, gym.Env):
    pass


@pytest.mark.parametrize("env", [IsaacLabs, IsaacLabs(), gym.Wrapper(IsaacLabs()), Bare()])
def test_a_bare_simulator_is_told_to_use_its_wrapper(env):
    with pytest.raises(UsageError, match=r"as RslRlVecEnvWrapper\(env\)"):
        tc.PPO(env)


def test_a_simulator_inside_its_wrapper_trains():
    env = Clocks()
    env.unwrapped, env.action_space = IsaacLabs(), IsaacLabs.action_space
    assert tc.PPO(env, SMALL).learn(48).steps == 48
