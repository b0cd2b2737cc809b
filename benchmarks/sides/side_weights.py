"""Trains small seeded agents through the public interface alone, so that any version can run it.

python side_weights.py FOLDER CASE...

For each case, FOLDER gets a checkpoint, and a JSON file of what training and evaluation reported.
"""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium import spaces

import trustclip as tc

SEED, ITERATIONS, EPISODES = 7, 4, 6
# The figures of an iteration that do not depend on the clock.
FIGURES = (
    *("steps", "episodes", "mean_return", "mean_length", "policy_loss", "value_loss"),
    *("entropy", "approx_kl", "clip_fraction", "explained_variance", "minibatches"),
)


class Gather(pettingzoo.ParallelEnv):
    """Three agents on a line are paid for staying close. Each sees only its own place, and they
    leave one by one: the first two by termination, and the last at the time limit."""

    possible_agents, metadata, render_mode = ("a", "b", "c"), {"name": "gather"}, None

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.float32([*self.places.values(), self.time])

    def reset(self, seed=None, options=None):
        rng = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.places = {agent: rng.normal() for agent in self.agents}
        self.ends = dict(zip(self.agents, rng.integers(3, 9, 3).cumsum(), strict=True))
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        for agent, action in actions.items():
            self.places[agent] += 0.3 * (action - 1)
        centre = np.mean(list(self.places.values()))
        self.agents = [agent for agent in self.agents if self.time < self.ends[agent]]
        return (
            self._observe(actions),
            {agent: -abs(self.places[agent] - centre) for agent in actions},
            {agent: agent not in self.agents and agent != "c" for agent in actions},
            {agent: agent not in self.agents and agent == "c" for agent in actions},
            {agent: {} for agent in actions},
        )

    def _observe(self, agents):
        return {agent: np.float32([self.places[agent], self.time]) for agent in agents}


def tic_tac_toe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def pictured_cart_pole():
    """Each of CartPole's readings is the brightness of one band of an image."""

    def draw(observation):
        bands = np.clip(128 + 100 * observation, 0, 255).astype(np.uint8)
        return np.broadcast_to(bands.repeat(3)[:, None, None], (12, 12, 3)).copy()

    image = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), draw, image)


def torch_module():
    import torch

    torch.manual_seed(SEED)
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh())


COMMON = {"n_envs": 4, "n_steps": 32, "batch_size": 32, "n_epochs": 3, "ent_coef": 0.01}
LSTM = {"policy": "lstm", "lstm_hidden_size": 16, "net_arch": [24]}
SMOOTH = {"normalize": True, "frame_stack": 3, "use_sde": True, "sde_sample_freq": 8}
TEAM = {"critic_state": True, "agent_index": True, "normalize": True}
# Name -> (env, settings).
CASES = {
    "mlp": ("CartPole-v1", {"learning_rate": "lin_0.001", "clip_range_vf": 0.5}),
    "mlp-compiled-env": ("trustclip/CartPole-v1", {"batch_size": 48, "target_kl": 1e-4}),
    "mlp-two-threads": ("trustclip/CartPole-v1", {"n_envs": 64, "batch_size": 500}),
    "mlp-continuous": ("Pendulum-v1", {"n_steps": 64, "normalize": True}),
    "mlp-gsde": ("Pendulum-v1", {"n_steps": 64, **SMOOTH}),
    "lstm": ("CartPole-v1", LSTM),
    "lstm-shared": ("CartPole-v1", {**LSTM, "shared_lstm": True, "enable_critic_lstm": False}),
    "lstm-linear-critic": ("CartPole-v1", {**LSTM, "enable_critic_lstm": False}),
    "lstm-short-minibatch": ("CartPole-v1", {**LSTM, "batch_size": 48, "chunk_length": 8}),
    "tic-tac-toe": (tic_tac_toe, {"snapshot_share": 0.5, "snapshot_every": 100}),
    "team": (Gather, TEAM),
    "team-lstm": (Gather, {**TEAM, **LSTM}),
    "torch-module": ("CartPole-v1", {}),
    # In float32 a CNN is now compiled, and so starts from other weights than the release's.
    "cnn-on-torch": (pictured_cart_pole, {"bfloat16": True}),
}


def train(name, folder):
    env, settings = CASES[name]
    module = torch_module() if name == "torch-module" else None
    agent = tc.PPO(env, tc.PPOConfig(**COMMON | settings), SEED, module)
    history = []
    agent.learn(ITERATIONS * agent.config.n_envs * agent.config.n_steps, history.append)
    agent.save(folder / f"{name}.safetensors")

    results = {figure: [getattr(each, figure) for each in history] for figure in FIGURES}
    evaluations = {"greedy": {}, "sampled": {"deterministic": False}}
    if env is tic_tac_toe:
        evaluations["against random"] = {"opponent": "random"}
        # Greedy, since the release also played games that it did not score, and a sampling
        # opponent drew numbers for those.
        evaluations["against itself"] = {"opponent": agent}
    for label, options in evaluations.items():
        found = agent.evaluate(EPISODES, seed=SEED, **options)
        results[f"{label} returns"] = found.returns.tolist()
        results[f"{label} lengths"] = found.lengths.tolist()
        results[f"{label} seats"] = dict(found.seats)
    (folder / f"{name}.json").write_text(json.dumps(results))
    agent.close()


if __name__ == "__main__":
    for name in sys.argv[2:]:
        train(name, Path(sys.argv[1]))
