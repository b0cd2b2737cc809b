"""Small games with images, for the ready CNNs."""

import gymnasium as gym
import numpy as np


def breakout():
    """MinAtar's, whose 10 x 10 x 4 booleans become bytes of 0 and 255."""
    from minatar.gym import BaseEnv

    env = BaseEnv("breakout", use_minimal_action_set=True)
    pixels = gym.spaces.Box(0, 255, env.observation_space.shape, np.uint8)
    return gym.wrappers.TransformObservation(env, lambda board: board * np.uint8(255), pixels)


def door_key():
    """MiniGrid's 7 x 7 x 3 `image`, whose codes of up to 10 are spread over the range of a byte."""
    import minigrid  # noqa: F401 - registers its envs

    env = gym.make("MiniGrid-DoorKey-5x5-v0")
    pixels = env.observation_space["image"]
    return gym.wrappers.TransformObservation(env, lambda seen: seen["image"] * np.uint8(25), pixels)
