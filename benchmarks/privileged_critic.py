"""Does a critic that sees the whole task learn sooner than one that sees what the actor does?

python benchmarks/privileged_critic.py [--seeds 5]
"""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import trustclip as tc

N_JOINTS, LENGTH, GOOD_ERROR = 4, 100, 0.3
CONFIG = tc.PPOConfig(n_steps=24, batch_size="1/4", n_epochs=5, normalize=True, actor_keys=["body"])


class RoughGround(gym.vector.VectorEnv):
    """Joints follow a command. The ground pushes them and costs energy, and no sensor shows it."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_action_space = spaces.Box(-1, 1, (N_JOINTS,))
    single_observation_space = spaces.Dict(
        body=spaces.Box(-np.inf, np.inf, (2 * N_JOINTS,)),
        ground=spaces.Box(-np.inf, np.inf, (N_JOINTS,)),
    )

    def __init__(self, num_envs=64):
        self.num_envs = num_envs
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def _observations(self):
        body = np.hstack([self.joints, self.command], dtype=np.float32)
        return {"body": body, "ground": self.ground.astype(np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        drawn = self.np_random.uniform(-1, 1, (3, self.num_envs, N_JOINTS))
        (self.joints, self.command, self.ground), self.steps, self.errors = drawn, 0, 0.0
        return self._observations(), {}

    def step(self, actions):
        self.joints += 0.1 * (actions + 0.2 * self.ground - 0.5 * self.joints)
        errors = np.square(self.joints - self.command).sum(axis=1)
        rewards = -errors - 10 * np.abs(self.ground).sum(axis=1)
        self.steps, self.errors = self.steps + 1, self.errors + errors / LENGTH
        observations, ended, info = self._observations(), self.steps == LENGTH, {}
        if ended:
            rows = zip(*observations.values(), strict=True)
            finals = [dict(zip(observations, row, strict=True)) for row in rows]
            info = {"final_obs": finals, "final_info": {"error": self.errors}}
            observations, _ = self.reset()
        no_env = np.zeros(self.num_envs, bool)
        return observations, rewards, no_env, no_env | ended, info


def steps_to_learn(critic_keys, seed, most=2_000_000):
    """Until the joints' mean squared error in training episodes is low."""
    config = CONFIG.replace(critic_keys=critic_keys, info_keys=["error"])
    agent = tc.PPO(RoughGround(), config, seed)
    return agent.learn(most, lambda m: m.info.get("error", np.inf) > GOOD_ERROR).steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    for name, keys in ("plain", ["body"]), ("privileged", ["body", "ground"]):
        steps = sorted(steps_to_learn(keys, seed) for seed in seeds)
        print(f"{name}: median {np.median(steps):,.0f} steps, of {steps}")
