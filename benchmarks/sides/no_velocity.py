"""Registers Gymnasium's CartPole with its two velocities hidden, as RL Zoo hides them."""

import gymnasium as gym
import numpy as np

SHOWN = np.float32([1, 0, 1, 0])


def make(render_mode=None):
    env = gym.make("CartPole-v1", render_mode=render_mode)
    return gym.wrappers.TransformObservation(env, SHOWN.__mul__, env.observation_space)


gym.register("CartPoleNoVel-v1", make)
