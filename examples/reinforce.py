"""REINFORCE on CartPole: a torch network, trained through `PolicyGradientLoss`."""

import gymnasium as gym
import numpy as np
import torch

import trustclip as tc


def main(updates=40, episodes_per_update=8, seed=0):
    torch.manual_seed(seed)
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimizer, loss = torch.optim.Adam(network.parameters(), lr=0.02), tc.PolicyGradientLoss()
    lengths = []

    for _ in range(updates):
        observations, actions, returns = [], [], []
        for _ in range(episodes_per_update):
            observation, _ = env.reset(seed=int(rng.integers(2**31)))
            length, ended = 0, False
            while not ended:
                logits = network(torch.tensor(observation)).detach().numpy()
                observations.append(observation)
                actions.append(int((logits + rng.gumbel(size=2)).argmax()))
                observation, _, terminated, truncated, _ = env.step(actions[-1])
                length, ended = length + 1, terminated or truncated
            returns.extend(np.cumsum(0.99 ** np.arange(length))[::-1])  # every reward is 1
            lengths.append(length)

        logits = network(torch.tensor(np.array(observations)))
        loss.forward(logits, actions, (returns - np.mean(returns)) / np.std(returns))
        optimizer.zero_grad()
        logits.backward(loss.backward())
        optimizer.step()
    return np.mean(lengths[:20]), np.mean(lengths[-20:])


if __name__ == "__main__":
    print("mean return went from {:.0f} to {:.0f}".format(*main()))
