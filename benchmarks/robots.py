"""Trains on batched simulators, against rsl_rl. Both are given the same config of rsl_rl's.

python benchmarks/robots.py {speed,overhead,cheetah} [--rounds 5] [--write]

It needs the `integrations` extra.
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import sys
import time
from collections import defaultdict

import envpool
import numpy as np
import torch
from reporting import machine, publish, table
from robot_envs import Motors, PoolForRslRl, ReplayedMotors, ReplayedVectorEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import trustclip as tc

N_STEPS = 24
CHEETAH, CHEETAH_ENVS, CHEETAH_ITERATIONS = "HalfCheetah-v5", 64, 250


def train_cfg(widths, critic_group="critic", normalize=False):
    """rsl_rl's defaults: 5 epochs of 4 minibatches, ELU, and a rate that follows the KL."""
    model = {"class_name": "MLPModel", "hidden_dims": widths, "obs_normalization": normalize}
    return {
        "num_steps_per_env": N_STEPS,
        "obs_groups": {"actor": ["policy"], "critic": [critic_group]},
        "check_for_nan": False,
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
    }


def their_runner(env, config):
    with contextlib.redirect_stdout(io.StringIO()):
        return OnPolicyRunner(env, config)


def median_times(sides, rounds):
    """Sides take turns. The first turn is not counted."""
    times = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, side in sides.items():
            time.sleep(0.05)  # the last side's threads spin for a while before they sleep
            start = time.perf_counter()
            side()
            times[name].append(time.perf_counter() - start)
    print(times, file=sys.stderr)
    return [statistics.median(each[1:]) for each in times.values()]


def speed_row(widths, rounds, n_envs=1024):
    agent = tc.PPO(Motors(n_envs), tc.PPOConfig.from_rsl_rl(train_cfg(widths)))
    runner = their_runner(Motors(n_envs), train_cfg(widths))
    n_cores = len(os.sched_getaffinity(0))
    sides = {  # on our side, torch only steps the env
        "trustclip": lambda: (torch.set_num_threads(1), agent.learn(1)),
        "rsl_rl": lambda: (torch.set_num_threads(n_cores), runner.learn(1)),
    }
    ours, theirs = median_times(sides, rounds)
    rates = [f"{n_envs * N_STEPS / seconds:,.0f}" for seconds in (ours, theirs)]
    return ["-".join(map(str, widths)), *rates, f"{theirs / ours:.2f}x"]


def speed(rounds):
    rows = [speed_row(widths, rounds) for widths in ([128, 128], [512, 256, 128])]
    return table(["workload Q, steps a second", "trustclip", "rsl_rl", "lead"], rows)


def overhead_row(name, env, rounds):
    agent = tc.PPO(env, tc.PPOConfig.preset("robot", net_arch=[], n_epochs=1)).learn(1)
    env.start_timing()
    agent.learn(rounds * N_STEPS * env.num_envs)
    whole = statistics.median(env.gaps)
    env.start_timing()
    for _ in range(rounds * N_STEPS):
        agent.core.training.envs.batch.step()
    return [name, *(f"{1e3 * seconds:.2f}" for seconds in (statistics.median(env.gaps), whole))]


def overhead(rounds):
    envs = {
        "a Gymnasium vector env, 48 readings": ReplayedVectorEnv(4096),
        "rsl_rl's interface, 48 and 123 readings": ReplayedMotors(4096),
    }
    header = ["ms around a step of 4,096 tensor envs", "exchange and checks", "all of a step"]
    return table(header, [overhead_row(name, env, rounds) for name, env in envs.items()])


def our_cheetah(config, seed):
    """Gives the returns of the last 64 training episodes, and the greedy policy."""
    config = config | {"obs_groups": {}}  # the pool's observation is a single array
    config = tc.PPOConfig.from_rsl_rl(config, n_envs=CHEETAH_ENVS, env_kwargs={"num_threads": 1})
    agent = tc.PPO(f"envpool/{CHEETAH}", config, seed)
    agent.learn(CHEETAH_ITERATIONS * CHEETAH_ENVS * N_STEPS)
    returns = [episode.score for episode in agent.core.training.envs.collector.episodes]
    return returns, lambda observations: agent.predict_batch(observations).actions


def their_cheetah(config, seed):
    torch.manual_seed(seed)
    pool = envpool.make_gymnasium(CHEETAH, num_envs=CHEETAH_ENVS, seed=1000 * seed, num_threads=1)
    runner = their_runner(PoolForRslRl(pool), config)
    runner.learn(CHEETAH_ITERATIONS)
    policy = runner.get_inference_policy()

    def act(observations):
        groups = TensorDict({"policy": torch.tensor(observations).float()}, [len(observations)])
        return policy(groups).detach().clamp(-1, 1).numpy()

    return runner.env.last_returns, act


def greedy_return(act):
    """The mean over 10 episodes, which all last 1,000 steps."""
    pool = envpool.make_gymnasium(CHEETAH, num_envs=10, seed=10**6, num_threads=1)
    observations, total = pool.reset()[0], 0.0
    for _ in range(1000):
        observations, rewards, *_ = pool.step(act(observations))
        total += float(rewards.mean())
    return total


def cheetah_run(train, seed):
    start = time.process_time()
    returns, act = train(train_cfg([128, 128], "policy", normalize=True), seed)
    seconds = time.process_time() - start
    assert len(returns) == CHEETAH_ENVS
    return float(np.mean(returns)), greedy_return(act), seconds


def cheetah(rounds):
    """A round is a seed. Set NUMBA_NUM_THREADS=1 and OMP_NUM_THREADS=1, so that no thread spins."""
    sides, runs = {"trustclip": our_cheetah, "rsl_rl": their_cheetah}, defaultdict(list)
    for seed, (name, train) in itertools.product(range(rounds), sides.items()):
        runs[name].append(cheetah_run(train, seed))
        print(name, seed, *runs[name][-1], file=sys.stderr)
    rows = [
        [name, *(spread(column) for column in zip(*each, strict=True))]
        for name, each in runs.items()
    ]
    title = f"median and range of seeds 0 to {rounds - 1}"
    return table([title, "return in training", "greedy return", "CPU seconds"], rows)


def spread(values):
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def main():
    parts = {part.__name__: part for part in (speed, overhead, cheetah)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    text = f"On {machine()}.\n\n{parts[options.part](options.rounds)}"
    publish(f"robots-{options.part}", text, options.write)


if __name__ == "__main__":
    main()
