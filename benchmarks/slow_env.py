"""A wrapper that computes for a while in each step."""

import time

import gymnasium as gym


class Costly(gym.Wrapper):
    def __init__(self, env, seconds=0.001):
        super().__init__(env)
        self.seconds = seconds

    def step(self, action):
        until = time.thread_time() + self.seconds
        while time.thread_time() < until:
            pass
        return super().step(action)
