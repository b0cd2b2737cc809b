"""Envs and callbacks for the tests of steering."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import trustclip as tc


class Stairs(gym.Env):
    """An episode lasts `level` steps, and pays 1 for each action 1. Its state lacks the level."""

    observation_space, action_space = spaces.Box(0, 100, (2,)), spaces.Discrete(2)

    def __init__(self, level=1):
        self.level, self.left = level, 0

    def plus(self, amount, times=1):
        return self.level + amount * times

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.level
        return self._seen(), {}

    def step(self, action):
        self.left -= 1
        info = {"is_success": True, "cost": self.left + 1, "terms": {"ctrl": 0.5, "a.b": 2}}
        info |= {"odd": self.left} if self.left % 2 else {}
        return self._seen(), float(action), self.left == 0, False, info

    def _seen(self):
        return np.array([self.left, self.np_random.random()], np.float32)

    def save_state(self):
        return {"left": self.left}

    def load_state(self, state):
        self.left = state["left"]


def wrapped_stairs():
    return gym.wrappers.TimeLimit(Stairs(), 100)


class Curriculum(tc.Callback):
    """Uses all that must survive a resume."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def on_start(self, training):
        training.envs.set_attr("level", training.state.setdefault("level", 2))

    def on_rollout(self, training):
        counts = training.state.setdefault("counts", np.zeros(2))
        np.add.at(counts, training.rollout.actions, 1)
        so_far = training.metrics.iteration if training.metrics else 0
        training.rollout.rewards += so_far / np.sqrt(counts[training.rollout.actions])

    def on_iteration(self, training):
        if training.metrics.info.get("is_success", 0) > 0.5 and training.metrics.iteration % 2:
            training.state["level"] += 1
            training.envs.set_attr("level", training.state["level"])
            training.forget_episodes()
            training.change(ent_coef=0.1 * training.state["level"], gamma=0.9)
        training.log("level", training.state["level"])
        training.log("paid", training.rollout.rewards.sum())
        if training.evaluation:
            training.log("score", training.evaluation.mean_return)
        if training.metrics.iteration == self.stop_at:
            training.stop()


def hooks(**functions):
    """A `Callback` with these functions of `training` as its hooks."""
    return type("Hooks", (tc.Callback,), {k: staticmethod(v) for k, v in functions.items()})()
