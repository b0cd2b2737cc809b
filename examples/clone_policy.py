"""Clones a trained CartPole agent into a much smaller network, with `CrossEntropyLoss`."""

import gymnasium as gym
import numpy as np

import trustclip as tc
from trustclip import nn


def play(act, episodes):
    """Every observation met, and the mean return."""
    env, seen = gym.make("CartPole-v1"), []
    for seed in range(episodes):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            seen.append(observation)
            observation, _, terminated, truncated, _ = env.step(act(observation))
            ended = terminated or truncated
    return np.array(seen), len(seen) / episodes


def main(seed=0):
    teacher = tc.PPO("CartPole-v1", tc.PPOConfig.preset("CartPole-v1"), seed).learn(100_000)
    observations, _ = play(
        lambda observation: teacher.predict(observation, deterministic=False), 10
    )
    targets = [teacher.predict(observation) for observation in observations]

    student = nn.Sequential(nn.Linear(4, 8, rng=seed), nn.ReLU(), nn.Linear(8, 2, gain=0.0))
    optimizer, loss = nn.Adam(student, learning_rate=0.03), tc.CrossEntropyLoss()

    def score():
        return play(lambda observation: student.forward([observation]).argmax(), 5)[1]

    before = score()
    for _ in range(500):
        loss.forward(student.forward(observations), targets)
        student.backward(loss.backward())
        optimizer.step()
    return before, score()


if __name__ == "__main__":
    print("the student's mean return went from {:.0f} to {:.0f}".format(*main()))
