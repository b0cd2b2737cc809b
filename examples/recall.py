"""A task that needs memory: a cue, two blank steps, and then the question "which was it?".

An MLP can only guess. The built-in LSTM remembers, and so does a GRU of your own.
"""

import gymnasium as gym
import numpy as np
import torch

import trustclip as tc


class Recall(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (3,))  # cue 0, cue 1, the question
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.elapsed = int(self.np_random.integers(2)), 0
        return np.eye(3, dtype=np.float32)[self.cue], {}

    def step(self, action):
        self.elapsed += 1
        answered = self.elapsed == 4
        observation = np.float32([0, 0, self.elapsed == 3])
        return observation, float(answered and action == self.cue), answered, False, {}


class RecurrentNetwork(torch.nn.Module):
    """Any module with a `memory_size` is run one step at a time, and given its memory back."""

    memory_size = 16

    def __init__(self, n_inputs):
        super().__init__()
        self.cell = torch.nn.GRUCell(n_inputs, self.memory_size)

    def forward(self, observations, memory):
        memory = self.cell(observations, memory)
        return memory, memory  # the features, and the next memory


def trained_agents():
    config = tc.PPOConfig(
        n_envs=8,
        n_steps=32,
        batch_size=256,
        n_epochs=4,
        learning_rate=0.01,
        # Once every answer is right, advantages are noise, which must not be scaled up.
        normalize_advantage=False,
    )
    torch.manual_seed(0)
    agents = {
        "MLP": tc.PPO(Recall, config),
        "GRU": tc.PPO(Recall, config, policy=RecurrentNetwork(3)),
        "LSTM": tc.PPO(Recall, config.replace(policy="lstm", lstm_hidden_size=16)),
    }
    return {name: agent.learn(6000) for name, agent in agents.items()}


def main():
    agents = trained_agents()
    for name, agent in agents.items():
        print(f"{name}: {agent.evaluate(200).mean_return:.0%} right")

    for cue in 0, 1:
        why = agents["LSTM"].explain([np.eye(3)[cue], [0, 0, 0], [0, 0, 0], [0, 0, 1]])
        print(f"answer {why.action}, relevance by step: {why.by_step.sum(axis=1).round(2)}")


if __name__ == "__main__":
    main()
