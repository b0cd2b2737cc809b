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
    """MiniGrid's, as the 56 x 56 colour picture of what the agent sees."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")))
