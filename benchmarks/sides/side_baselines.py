"""Stable-Baselines3, or SBX, which has the same interface. An LSTM is sb3-contrib's."""

import importlib
import os
import sys

import protocol
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

algorithm = importlib.import_module(sys.argv[2]).PPO
torch.set_num_threads(int(os.environ["TORCH_THREADS"]))
env, steps, values = protocol.settings()
networks = {}
if "net_arch" in values:
    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[values.pop("activation")]
    networks = {"net_arch": values.pop("net_arch"), "activation_fn": activation}
policy = values.pop("policy", "MlpPolicy")
if "lstm_hidden_size" in values:
    algorithm = importlib.import_module("sb3_contrib").RecurrentPPO
    networks["lstm_hidden_size"] = values.pop("lstm_hidden_size")
arguments = {
    name: LinearSchedule(float(value[4:]), 0.0, 1.0) if isinstance(value, str) else value
    for name, value in values.items()
}
envs = make_vec_env(env, arguments.pop("n_envs"), seed=0)
model = algorithm(policy, envs, seed=0, device="cpu", policy_kwargs=networks, **arguments)
watch = protocol.Stopwatch()
model.train = watch.timing(model.train)
model.learn(steps)
figures = watch.figures(values)
episodes = 1 if protocol.IS_TRIAL else protocol.EVAL_EPISODES[env]
score, _ = evaluate_policy(model, make_vec_env(env, min(4, episodes), seed=1), episodes)
protocol.report(**figures, score=float(score))
