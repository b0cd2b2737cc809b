"""Trains with `--preset auto`: beside the defaults, in other units, and with a part left out.

python benchmarks/auto.py [TABLE[:TASK[:VARIANT]] ...] [--seeds 3] [--results FILE] [--write]

A run that is in FILE already is not repeated, and `--seeds 0` only shows what is there.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from reporting import publish, table

import trustclip as tc

# Env -> its steps and its target.
TASKS = {
    "CartPole-v1": (100_000, 475),
    "Acrobot-v1": (300_000, -90),
    "MountainCar-v0": (1_000_000, -120),
    "Pendulum-v1": (200_000, -200),
    "MountainCarContinuous-v0": (300_000, 85),
    "FrozenLake8x8-v1": (500_000, 0.75),
    "Taxi-v4": (1_000_000, 7),
    "LunarLander-v3": (1_000_000, 200),
    "InvertedDoublePendulum-v5": (300_000, 9000),
    "Reacher-v5": (500_000, -4.5),
    "Hopper-v5": (1_000_000, 2000),
    "Swimmer-v5": (1_000_000, 200),
    "HalfCheetah-v5": (1_000_000, 3000),
    "MinAtar/Breakout-v1": (2_000_000, 15),
}
HELD_OUT = {"Blackjack-v1": 100_000, "InvertedPendulum-v5": 100_000, "Inventory": 100_000}
"""No setting was chosen by these."""
UNITS = {"times 1,000": (1e3, 0), "over 1,000": (1e-3, 0), "plus 1,000": (1, 1e3)}
LEFT_OUT = [
    ("Pendulum-v1", "center_rewards", False, "plus 1,000"),
    ("Pendulum-v1", "rescale_actions", False, "times 1,000"),
    ("CartPole-v1", "norm_epsilon", 1e-8, "plus 1,000"),
    ("Pendulum-v1", "gamma", 0.995, None),
    ("MountainCarContinuous-v0", "noise_correlation", 0.0, None),
    ("Swimmer-v5", "gamma", 0.99, None),
    ("InvertedDoublePendulum-v5", "learning_rate", "lin_0.001", None),
]
"""An env, a setting, its value without auto's rule, and the env's units."""
DEFAULTS = {"preset": False}


class Inventory(gym.Env):
    """Orders arrive the next day. A unit costs 2, sells for 5, and costs 0.2 a night to keep."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Box(0, 60, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, 30.0
        return self.observe(), {}

    def observe(self):
        return np.array([self.stock, 30 + 15 * np.sin(self.day * np.pi / 7)], np.float32)

    def step(self, order):
        sold = min(self.stock, self.np_random.poisson(self.observe()[1]))
        reward = 5 * sold - 2 * float(order[0]) - 0.2 * (self.stock - sold)
        self.day, self.stock = self.day + 1, self.stock - sold + float(order[0])
        return self.observe(), reward, False, self.day == 70, {}


def in_units(name, scale, shift):
    """Observations, rewards and action bounds. The true return is recorded first."""
    env = wrappers.RecordEpisodeStatistics(gym.make(name))
    anything = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = wrappers.TransformObservation(env, lambda x: x * scale + shift, anything)
    env = wrappers.TransformReward(env, lambda reward: reward * scale + shift)
    if isinstance(own := env.action_space, spaces.Box):
        bounds = spaces.Box(own.low * scale + shift, own.high * scale + shift)
        env = wrappers.TransformAction(env, lambda action: (action - shift) / scale, bounds)
    return env


class Case(NamedTuple):
    env: str
    units: str | None = None
    settings: dict | None = None

    @property
    def steps(self):
        return HELD_OUT.get(self.env) or TASKS[self.env][0]

    def make(self):
        if self.units:
            return lambda: in_units(self.env, *UNITS[self.units])
        if self.env.startswith("MinAtar/") and self.env not in gym.registry:
            from minatar.gym import register_envs

            register_envs()
        return Inventory if self.env == "Inventory" else self.env

    def train(self, seed):
        """In one process, so that CPU seconds are comparable. Workers change no result."""
        settings = {"preset": "auto", "n_workers": None, "eval_episodes": 0} | (self.settings or {})
        train = partial(tc.train, self.make(), seed=seed, progress=False, **settings)
        with tempfile.TemporaryDirectory() as warm_up, tempfile.TemporaryDirectory() as out:
            train(steps=4096, out=warm_up)  # so that compiling is not timed
            started = time.process_time()
            run = train(steps=self.steps, out=out)
            seconds = time.process_time() - started
            is_slow = self.env in ("Hopper-v5", "Swimmer-v5", "HalfCheetah-v5")
            episodes = 20 if is_slow else 5000 if self.env == "Blackjack-v1" else 100
            return {"score": run.agent.evaluate(episodes).mean_return, "seconds": seconds}


def cases():
    """By the name that chooses each."""
    for group, envs in ("tasks", TASKS), ("held-out", HELD_OUT):
        for env in envs:
            yield f"{group}:{env}:auto", Case(env)
            yield f"{group}:{env}:defaults", Case(env, settings=DEFAULTS)
    for env in "Pendulum-v1", "CartPole-v1":
        for units in UNITS:
            yield f"units:{env}:{units}", Case(env, units)
    for env, setting, value, units in LEFT_OUT:
        yield f"parts:{env}:{setting}", Case(env, units, {setting: value})


class Results:
    def __init__(self, path):
        self.path = path
        self.runs = [*map(json.loads, path.read_text().splitlines())] if path.exists() else []

    def of(self, name, field="score"):
        return [run[field] for run in self.runs if run["name"] == name]

    def complete(self, name, case, seed):
        if seed not in self.of(name, "seed"):
            self.runs.append({"name": name, "seed": seed, **case.train(seed)})
            with self.path.open("a") as file:
                print(json.dumps(self.runs[-1]), file=file)

    def scores(self, name):
        return ", ".join(f"{score:.4g}" for score in self.of(name)) or "not run"

    def met(self, name, env):
        scores, target = self.of(name), TASKS[env][1]
        return f"{sum(x >= target for x in scores)} of {len(scores)}" if scores else ""

    def against_defaults(self, stem):
        ours, theirs = (self.of(f"{stem}:{side}", "seconds") for side in ("auto", "defaults"))
        ratio = ours and theirs and statistics.median(ours) / statistics.median(theirs)
        return self.scores(f"{stem}:defaults"), f"{ratio:.2f}" if ratio else ""


def tables(results):
    versus = ["the defaults' scores", "CPU time over the defaults'"]
    rows = [
        [env, f"{steps:,}", target, results.scores(name := f"tasks:{env}:auto"),
         results.met(name, env), *results.against_defaults(f"tasks:{env}")]
        for env, (steps, target) in TASKS.items()
    ]  # fmt: skip
    yield "tasks", table(["task", "steps", "target", "scores", "seeds that met it", *versus], rows)
    rows = [
        [env, f"{steps:,}", results.scores(f"held-out:{env}:auto"),
         *results.against_defaults(f"held-out:{env}")]
        for env, steps in HELD_OUT.items()
    ]  # fmt: skip
    yield "held-out", table(["task", "steps", "scores", *versus], rows)
    rows = [
        [env, *(results.scores(f"units:{env}:{units}") for units in UNITS)]
        for env in ("Pendulum-v1", "CartPole-v1")
    ]
    yield "units", table(["task", *UNITS], rows)
    rows = [
        [f"`{setting}: {value}`", env + f", {units}" * bool(units),
         results.scores(f"units:{env}:{units}" if units else f"tasks:{env}:auto"),
         results.scores(f"parts:{env}:{setting}")]
        for env, setting, value, units in LEFT_OUT
    ]  # fmt: skip
    yield "parts", table(["change", "task", "auto's scores", "with the change"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chosen", nargs="*", default=[""], help="such as tasks:CartPole-v1:auto")
    parser.add_argument("--seeds", type=int, default=3, help="how many, from 0")
    parser.add_argument("--results", type=Path, default=Path("runs/auto.jsonl"))
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = Results(options.results)
    for prefix in options.chosen:
        # Seed by seed, so that auto and the defaults take turns.
        for seed, (name, case) in itertools.product(range(options.seeds), cases()):
            if name.startswith(prefix):
                results.complete(name, case, seed)
    for section, text in tables(results):
        publish(f"auto-{section}", text, options.write)


if __name__ == "__main__":
    main()
