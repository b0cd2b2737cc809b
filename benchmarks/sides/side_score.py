"""One side of time_to_score.py: finds the steps to a target, or times training in turns.

Its one argument is the job, as JSON.
"""

import json
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
from protocol import report
from scoring import Episodes, Watch, train_trustclip

TURN_SECONDS = 0.5


def train_sb3(env, after_update, steps, seed, zoo):
    """As `train_trustclip`, with a section of RL Zoo's, read as Zoo's own script reads it."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.utils import LinearSchedule
    from stable_baselines3.common.vec_env import VecNormalize
    from torch import nn

    settings = {name: value for name, value in zoo.items() if name != "n_timesteps"}
    envs = make_vec_env(env, settings.pop("n_envs"), seed=seed)
    if is_normalized := settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings["gamma"])
    for name in "learning_rate", "clip_range":
        if isinstance(value := settings.get(name), str):
            settings[name] = LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    if "policy_kwargs" in settings:
        settings["policy_kwargs"] = eval(settings["policy_kwargs"], {"nn": nn})
    model = PPO(env=envs, seed=seed, device="cpu", **settings)

    def act(observations):
        batch = np.array(observations)
        inputs = envs.normalize_obs(batch) if is_normalized else batch
        return model.predict(inputs, deterministic=True)[0]

    class Follow(BaseCallback):
        stops = False

        def _on_rollout_start(self):
            if model.num_timesteps:
                self.stops = after_update(model.num_timesteps, lambda count: act)

        def _on_step(self):
            return not self.stops

    model.learn(steps, Follow())
    return model.num_timesteps, lambda count: act


def trainer(job, **our_settings):
    shared = {"steps": job["budget"], "seed": job["seed"]}
    if job["side"] == "sb3":
        return partial(train_sb3, job["env"], zoo=job["zoo"], **shared)
    return partial(train_trustclip, job["env"], **shared, **our_settings)


def find_steps(job):
    episodes = Episodes(partial(gym.make, job["env"]), job["episodes"])
    watch = Watch(episodes, job["target"], job["budget"])

    def is_over(steps, player):
        return watch.after_update(steps, player) or steps >= (job["most_steps"] or job["budget"])

    steps, player = trainer(job, n_workers=None)(is_over)  # workers change no result
    if watch.reached is None:
        watch.evaluate(steps, player)
    report(reached=watch.reached, steps=steps, curve=watch.curve)


def take_turns(job):
    """Trains for some whole iterations, reports their seconds a step, and waits for a line."""
    start = None

    def after_update(steps, player):
        nonlocal start
        if start is None:  # a run's first iteration only warms the caches
            start = time.perf_counter(), steps
        elif (seconds := time.perf_counter() - start[0]) > TURN_SECONDS:
            report(seconds=seconds / (steps - start[1]))
            sys.stdout.flush()
            if not sys.stdin.readline():
                sys.exit()
            start = time.perf_counter(), steps

    while True:
        start = None
        trainer(job)(after_update)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    {"steps": find_steps, "seconds": take_turns}[job["stage"]](job)
