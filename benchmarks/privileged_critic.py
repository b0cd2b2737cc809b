"""Does a critic that sees the whole task learn sooner than one that sees what the actor does?

python benchmarks/privileged_critic.py [--seeds 5]
"""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import trustclip as tc

N_JOINTS, LENGTH, COST = 4, 48, 3.0
STEPS = 100_000, 200_000, 300_000
CONFIG = tc.PPOConfig(
    n_steps=24,
    batch_size="1/4",
    n_epochs=5,
    learning_rate=1e-3,
    gamma=0.95,
    normalize=True,
    actor_keys=["body"],
)


class RoughGround(gym.vector.VectorEnv):
    """Joints follow a command. Hidden slopes push them, and cost or give energy."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_action_space = spaces.Box(-1, 1, (N_JOINTS,))
    single_observation_space = spaces.Dict(
        body=spaces.Box(-np.inf, np.inf, (2 * N_JOINTS,)),
        ground=spaces.Box(-np.inf, np.inf, (N_JOINTS,)),
    )

    def __init__(self, num_envs=128):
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
        rewards = -errors - COST * self.ground.sum(axis=1)
        self.steps, self.errors = self.steps + 1, self.errors + errors / LENGTH
        observations, ended, info = self._observations(), self.steps == LENGTH, {}
        if ended:
            rows = zip(*observations.values(), strict=True)
            finals = [dict(zip(observations, row, strict=True)) for row in rows]
            info = {"final_obs": finals, "final_info": {"error": self.errors}}
            observations, _ = self.reset()
        no_env = np.zeros(self.num_envs, bool)
        return observations, rewards, no_env, no_env | ended, info


def errors(critic_keys, seed):
    """The joints' mean squared error in the last training episodes, at each of `STEPS`."""
    config, logged = CONFIG.replace(critic_keys=critic_keys, info_keys=["error"]), []
    tc.PPO(RoughGround(), config, seed).learn(STEPS[-1], logged.append)
    return [next(m.info["error"] for m in logged if m.steps >= steps) for steps in STEPS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    for name, keys in ("plain", ["body"]), ("privileged", ["body", "ground"]):
        found = np.percentile([errors(keys, seed) for seed in seeds], [50, 0, 100], axis=0)
        print(name, *("{:.2f} ({:.2f} to {:.2f})".format(*each) for each in found.T), sep=" | ")
