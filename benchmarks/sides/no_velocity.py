"""Registers Gymnasium's CartPole with its two velocities hidden, as RL Zoo hides them."""

import gymnasium as gym
import numpy as np

SHOWN = np.float32([1, 0, 1, 0])


def make(render_mode=None, can_fail=True):
    env = gym.make("CartPole-v1", render_mode=render_mode)
    if not can_fail:  # so every episode lasts all 500 steps, as a trained agent's does
        env.unwrapped.x_threshold = env.unwrapped.theta_threshold_radians = np.inf
    return gym.wrappers.TransformObservation(env, SHOWN.__mul__, env.observation_space)


gym.register("CartPoleNoVel-v1", make)
gym.register("CartPoleNoVelLong-v1", make, kwargs={"can_fail": False})
