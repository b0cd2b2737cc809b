"""One side of benchmarks/simulators.py. It prints its warm steps a second and its peak memory.

python side_simulators.py WORKLOAD LIBRARY [OPTIONS AS JSON]
"""

import json
import sys
import time
from pathlib import Path

import gymnasium as gym
import protocol

sys.path.append(str(Path(__file__).parent.parent))


def slow_cartpole():
    from slow_env import Costly

    return Costly(gym.make("CartPole-v1"), seconds=100e-6)


def pendulum():
    env = gym.make("Pendulum-v1")
    # rl-tools insists on these bounds, and a wrapper that rescales would add a cost of its own.
    env.action_space = gym.spaces.Box(-1, 1, (1,))
    return env


def pong():
    env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


# Name -> (env, iterations, settings by Stable-Baselines3's names).
WORKLOADS = {
    "W": (slow_cartpole, 8, {"n_envs": 16, "n_steps": 128, "batch_size": 256, "n_epochs": 4}),
    "P": (pendulum, 16, {"n_envs": 64, "n_steps": 64, "batch_size": 64, "n_epochs": 10}),
    "I": (pong, 2, {"n_envs": 8, "n_steps": 128, "batch_size": 256, "n_epochs": 4}),
}


def trustclip(make, settings, **options):
    import trustclip as tc

    agent = tc.PPO(make, tc.PPOConfig(**settings, **options))
    return lambda: agent.learn(1)


def stable_baselines3(make, settings, vec_env, threads):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env as vec_envs

    torch.set_num_threads(threads)
    settings = dict(settings)
    options = {"start_method": "fork"} if vec_env == "SubprocVecEnv" else {}
    envs = getattr(vec_envs, vec_env)([make] * settings.pop("n_envs"), **options)
    policy = "CnnPolicy" if make is pong else "MlpPolicy"
    model = PPO(policy, envs, seed=0, device="cpu", **settings)
    return lambda: model.learn(1, reset_num_timesteps=False)


def rltools(make, settings):
    from rltools import PPO

    library = PPO(
        make,
        enable_evaluation=False,
        TOTAL_STEP_LIMIT=10**7,
        EPISODE_STEP_LIMIT=200,
        N_ENVIRONMENTS=settings["n_envs"],
        ON_POLICY_RUNNER_STEPS_PER_ENV=settings["n_steps"],
        BATCH_SIZE=settings["batch_size"],
        N_EPOCHS=settings["n_epochs"],
    )
    return library.State(0).step


def main(workload, library, options="{}"):
    make, iterations, settings = WORKLOADS[workload]
    sides = {side.__name__: side for side in (trustclip, stable_baselines3, rltools)}
    iterate = sides[library](make, settings, **json.loads(options))
    iterate()  # starts the envs, and may compile
    start = time.perf_counter()
    for _ in range(iterations):
        iterate()
    seconds = time.perf_counter() - start
    rate = iterations * settings["n_envs"] * settings["n_steps"] / seconds
    print(rate, protocol.so_far()["megabytes"], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
