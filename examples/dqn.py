"""DQN on FrozenLake without slipping, with `DQNLoss`, replay and a target network."""

import gymnasium as gym
import numpy as np

import trustclip as tc
from trustclip import nn

ONE_HOT = np.eye(16, dtype=np.float32)


def greedy_return(network, env):
    state, ended = env.reset()[0], False
    while not ended:
        state, reward, terminated, truncated, _ = env.step(
            network.forward(ONE_HOT[[state]]).argmax()
        )
        ended = terminated or truncated
    return reward


def main(steps=10_000, seed=0):
    env, rng = gym.make("FrozenLake-v1", is_slippery=False), np.random.default_rng(seed)
    network, target = (nn.MLP([16, 64, 4], "relu", output_gain=0.01, rng=seed) for _ in range(2))
    optimizer, loss = nn.Adam(network, learning_rate=1e-3), tc.DQNLoss()
    replay = np.zeros((steps, 5), int)
    before, (state, _) = greedy_return(network, env), env.reset(seed=seed)

    for step in range(steps):
        explores = rng.random() < 1 - 0.5 * step / steps
        action = rng.integers(4) if explores else network.forward(ONE_HOT[[state]]).argmax()
        reached, reward, terminated, truncated, _ = env.step(action)
        replay[step] = state, action, reward, reached, terminated
        state = env.reset()[0] if terminated or truncated else reached

        states, actions, rewards, next_states, over = replay[rng.integers(step + 1, size=64)].T
        targets = rewards + 0.9 * (1 - over) * target.forward(ONE_HOT[next_states]).max(axis=1)
        loss.forward(network.forward(ONE_HOT[states]), actions, targets)
        network.backward(loss.backward())
        optimizer.step()
        if step % 200 == 0:
            target.parameters[:] = network.parameters
    return before, greedy_return(network, env)


if __name__ == "__main__":
    print("the greedy return went from {:.0f} to {:.0f}".format(*main()))
