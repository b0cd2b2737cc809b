"""Stable-Baselines3, or SBX, which has the same interface."""

import importlib
import sys

import protocol
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

library = importlib.import_module(sys.argv[2])
steps, values = protocol.settings()
arguments = {
    name: LinearSchedule(float(value[4:]), 0.0, 1.0) if isinstance(value, str) else value
    for name, value in values.items()
}
envs = make_vec_env("CartPole-v1", arguments.pop("n_envs"), seed=0)
model, watch = (
    library.PPO("MlpPolicy", envs, seed=0, device="cpu", **arguments),
    protocol.Stopwatch(),
)
model.train = watch.timing(model.train)
model.learn(steps)
figures = watch.figures(values)
score, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 4, seed=1), protocol.EVAL_EPISODES)
protocol.report(**figures, score=float(score))
