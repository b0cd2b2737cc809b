"""Two tasks that are hard to explore: one with a curriculum, and one with a count-based bonus.

Each side has the same settings and steps. The score is the share of 100 greedy episodes that
succeed on the whole task.

    python benchmarks/steering.py [--seeds 0 1 2] [--task lock]
"""

import argparse

import gymnasium as gym
import numba
import numpy as np
from gymnasium import spaces

import trustclip as tc
from trustclip.envs import CompiledEnv

DIGITS, DEPTH = 20, 14
CODE = np.random.default_rng(0).integers(4, size=DIGITS)
RIGHT = np.random.default_rng(0).integers(2, size=(DEPTH, DEPTH))


class Lock(gym.Env):
    """Pays 1 for the last `level` digits of a code, each one of four. A wrong one ends the try."""

    observation_space, action_space = spaces.Discrete(DIGITS + 1), spaces.Discrete(4)

    def __init__(self):
        self.level = DIGITS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = DIGITS - self.level
        return self.position, {}

    def step(self, action):
        is_right = action == CODE[self.position]
        self.position += 1
        is_open = is_right and self.position == DIGITS
        return (
            self.position,
            float(is_open),
            is_open or not is_right,
            False,
            {"is_success": is_open},
        )


class Curriculum(tc.Callback):
    def on_start(self, training):
        training.envs.set_attr("level", training.state.setdefault("level", 1))

    def on_iteration(self, training):
        if training.metrics.info.get("is_success", 0) > 0.5 and training.state["level"] < DIGITS:
            training.state["level"] += 1
            training.envs.set_attr("level", training.state["level"])
            training.forget_episodes()


@numba.njit
def reset(state, rng):
    pass


@numba.njit
def dive(state, action, rng):
    """Deep Sea (Osband et al. 2019): only going right at every depth pays, and each try costs."""
    depth, column = int(state[0]), int(state[1])
    goes_right = action == RIGHT[depth, column]
    state[0], state[1] = depth + 1, column + 1 if goes_right else max(column - 1, 0)
    state[2] = state[1] == DEPTH
    return state[2] - 0.01 / DEPTH * goes_right, state[0] == DEPTH


@numba.njit
def observe(state, out):
    if state[0] < DEPTH:
        out[int(state[0]) * DEPTH + int(state[1])] = 1


CompiledEnv(
    reset=reset,
    step=dive,
    observe=observe,
    state_size=3,
    info={"is_success": 2},
    observation_space=spaces.Box(0, 1, (DEPTH * DEPTH,)),
    action_space=spaces.Discrete(2),
).register("DeepSea-v0")


class CountBonus(tc.Callback):
    """Adds 1 / sqrt(n) for an action that has been taken n times in its place.

    The bonus fades out, since it would go on luring the agent from the best path.
    """

    def on_rollout(self, training):
        counts = training.state.setdefault("counts", np.zeros((DEPTH * DEPTH, 2)))
        taken = training.rollout.observations.argmax(axis=-1), training.rollout.actions
        np.add.at(counts, taken, 1)
        weight = 0.1 * max(0, 1 - training.agent.steps / 50_000)
        training.rollout.rewards += weight / np.sqrt(counts[taken])


SHARED = {"n_envs": 16, "n_steps": 64, "batch_size": 256, "learning_rate": 1e-3, "ent_coef": 0.01}
TASKS = {
    "lock": (Lock, tc.PPOConfig(**SHARED, n_workers=2), Curriculum, 150_000),
    "sea": ("DeepSea-v0", tc.PPOConfig(**SHARED), CountBonus, 100_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--task", choices=TASKS)
    options = parser.parse_args()
    for name in [options.task] if options.task else TASKS:
        env, config, callback, steps = TASKS[name]
        for seed in options.seeds:
            for side, callbacks in ("plain PPO", []), (callback.__name__, [callback()]):
                agent = tc.PPO(env, config, seed)
                success = agent.learn(steps, callbacks).evaluate(100).mean_info["is_success"]
                agent.close()
                print(f"{name}, seed {seed}, {side}: {success:.0%}", flush=True)


if __name__ == "__main__":
    main()
