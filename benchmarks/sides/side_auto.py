"""One run of auto.py, through the public interface alone, so that any version can make it.

Its one argument is the job, as JSON.
"""

import json
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from protocol import report
from scoring import Episodes, Watch, train_trustclip
from tasks import everyday, held_out, operations

OWN_ENVS = everyday.ENVS | operations.ENVS | held_out.ENVS


def in_units(env_id, scale, shift, changes_rewards=True):
    """The env with its observations, action bounds and rewards in other units."""
    env = gym.make(env_id)
    anything = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = wrappers.TransformObservation(env, lambda x: x * scale + shift, anything)
    if changes_rewards:
        env = wrappers.TransformReward(env, lambda reward: reward * scale + shift)
    if isinstance(own := env.action_space, spaces.Box):
        bounds = spaces.Box(own.low * scale + shift, own.high * scale + shift)
        env = wrappers.TransformAction(env, lambda action: (action - shift) / scale, bounds)
    return env


def envs_of(job):
    """What `train` is given, and a function that makes an env for scoring."""
    name = job["env"]
    if name in OWN_ENVS:
        return OWN_ENVS[name], OWN_ENVS[name]
    if job["units"]:
        converted = partial(in_units, name, *job["units"])
        return converted, partial(converted, changes_rewards=False)
    if name.startswith("MinAtar/"):
        from minatar.gym import register_envs

        register_envs()
    if job["ready_envs"]:
        return gym.make_vec(f"trustclip:trustclip/{name}", job["ready_envs"]), partial(
            gym.make, name
        )
    return name, partial(gym.make, name)


def train(job):
    env, make_env = envs_of(job)
    watch = Watch(Episodes(make_env, job["episodes"]), job["target"], job["steps"])
    is_release = job["side"] == "release"
    # The release plays these at random first, and leaves them out of its agent's count.
    probe_steps = min(4000, job["steps"] // 50) if is_release else 0
    marks = []

    def after_update(steps, player):
        marks.append((steps, time.process_time() - watch.cpu_seconds))
        has_reached = watch.after_update(steps + probe_steps, player)
        return is_release and has_reached and len(marks) > 1

    settings = {"steps": job["steps"], "seed": job["seed"], "n_workers": None} | job["settings"]
    steps, player = train_trustclip(env, after_update, **settings)
    has_stopped = is_release and watch.reached is not None
    score = None if has_stopped else watch.evaluate(steps + probe_steps, player)
    # The first iteration may compile, so the clock starts after it.
    (first_steps, started), (last_steps, ended) = marks[0], marks[-1]
    cpu_seconds = (ended - started) / (last_steps - first_steps) if len(marks) > 1 else None
    report(score=score, reached=watch.reached, cpu_seconds=cpu_seconds, curve=watch.curve)


def score_rules(job):
    make_env = OWN_ENVS[job["env"]]
    episodes = Episodes(make_env, job["episodes"])
    actions = make_env().action_space
    actions.seed(0)

    def score(rule):
        return episodes.score(lambda count: lambda observations: [*map(rule, observations)])

    report(reference=score(make_env.reference), random=score(lambda _: actions.sample()))


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    (score_rules if job["side"] == "rules" else train)(job)
