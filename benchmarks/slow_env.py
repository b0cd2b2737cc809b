"""CartPole that computes for a millisecond in each step."""

import time

import gymnasium as gym


class Costly(gym.Wrapper):
    def step(self, action):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        return super().step(action)
