"""What every side of the training benchmark is given and reports. Standard library only."""

import json
import os
import re
import sys
import time
from pathlib import Path

# Stable-Baselines3's names. Whatever is not listed has its default there.
WORKLOADS = {
    "A": {"steps": 20_480, "n_envs": 1, "n_steps": 2048, "batch_size": 64, "n_epochs": 10},
    "B": {"steps": 102_400, "n_envs": 8, "n_steps": 128, "batch_size": 256, "n_epochs": 4},
    "C": {"steps": 327_680, "n_envs": 64, "n_steps": 128, "batch_size": 2048, "n_epochs": 4},
    "Z": {
        **{"steps": 100_000, "n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20},
        **{"gamma": 0.98, "gae_lambda": 0.8, "learning_rate": "lin_0.001", "clip_range": "lin_0.2"},
    },
    "M": {
        **{"steps": 6144, "n_envs": 1, "n_steps": 512, "batch_size": 64, "n_epochs": 20},
        **{"env": "HalfCheetah-v5", "net_arch": [256, 256], "activation": "relu"},
    },
    "R": {
        **{"steps": 3072, "n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20},
        **{"env": "no_velocity:CartPoleNoVel-v1", "net_arch": [64], "activation": "relu"},
        **{"policy": "MlpLstmPolicy", "lstm_hidden_size": 64},
    },
    "U": {
        **{"steps": 65_536, "n_envs": 256, "n_steps": 64, "batch_size": 4096, "n_epochs": 4},
        **{"env": "Acrobot-v1", "net_arch": {"pi": [64, 64], "vf": [256, 256]}},
    },
}
WORKLOADS["L"] = WORKLOADS["R"] | {"env": "no_velocity:CartPoleNoVelLong-v1"}
IS_TRIAL = "TRIAL" in os.environ
EVAL_EPISODES = {
    "CartPole-v1": 20,
    "HalfCheetah-v5": 1,
    "no_velocity:CartPoleNoVel-v1": 20,
    "no_velocity:CartPoleNoVelLong-v1": 1,
}


def settings():
    """(env id, steps, the other settings) of the workload named on the command line."""
    values = dict(WORKLOADS[sys.argv[1]])
    env, steps = values.pop("env", "CartPole-v1"), values.pop("steps")
    rollout = values["n_envs"] * values["n_steps"]
    return env, max(3 * rollout, steps // 16) if IS_TRIAL else steps, values


class Stopwatch:
    """Marks the end of each iteration. The first may compile, so it is not counted as warm."""

    def __init__(self):
        self.marks, self.updates = [], []

    def timing(self, update):
        def timed(*arguments, **keywords):
            start = time.perf_counter()
            result = update(*arguments, **keywords)
            self.marks.append(time.perf_counter())
            self.updates.append(self.marks[-1] - start)
            return result

        return timed

    def figures(self, values):
        rollout, warm = values["n_envs"] * values["n_steps"], len(self.marks) - 1
        minibatches = warm * values["n_epochs"] * rollout / values["batch_size"]
        return {
            "rate": warm * rollout / (self.marks[-1] - self.marks[0]),
            "minibatch": sum(self.updates[1:]) / minibatches,
            **so_far(),
        }


def so_far():
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {"trained_at": time.time(), "megabytes": int(peak) * 1024 / 1e6}


def report(**figures):
    print(json.dumps(figures))
