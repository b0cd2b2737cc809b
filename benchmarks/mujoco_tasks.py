"""Trains on MujocoTask: HalfCheetah against Gymnasium's env, and the Go1 against rsl_rl.

python benchmarks/mujoco_tasks.py {cheetah,walk,auto} [--rounds 3] [--write]

It needs the `integrations` extra. In all but `cheetah`, a round is a seed.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
from reporting import ROOT, machine, publish, table

import trustclip as tc

sys.path.append(str(ROOT / "examples"))

WALK_STEPS, AUTO_STEPS, EPISODES = 1_500_000, 1_000_000, 300
FRESH_SEED = 10**6


def cheetah(rounds):
    """Sides take turns at four iterations. The first turn is not counted."""
    config = tc.PPOConfig(n_envs=16, n_steps=128, batch_size=256, n_epochs=8, normalize=True)
    agents = {
        "`trustclip/HalfCheetah-v5`": tc.PPO("trustclip/HalfCheetah-v5", config),
        "Gymnasium's, in two workers": tc.PPO("HalfCheetah-v5", config.replace(n_workers=2)),
        "Gymnasium's, in one process": tc.PPO("HalfCheetah-v5", config),
    }
    steps, rates = 4 * config.n_envs * config.n_steps, defaultdict(list)
    for _, (name, agent) in itertools.product(range(1 + rounds), agents.items()):
        time.sleep(0.05)  # the last side's threads spin for a while before they sleep
        start = time.perf_counter()
        agent.learn(steps)
        rates[name].append(steps / (time.perf_counter() - start))
    for agent in agents.values():
        agent.close()
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    ours = next(iter(medians.values()))
    rows = [[name, f"{rate:,.0f}", f"{ours / rate:.2f}x"] for name, rate in medians.items()]
    return table(["HalfCheetah", "steps a second", "the first row's lead"], rows)


def score(act, episodes):
    """The mean error in velocity and the share of falls, in new ten-second episodes."""
    from go1 import Go1

    envs = Go1.make_vec(episodes)
    observations, _ = envs.reset(seed=FRESH_SEED)
    playing, errors, n_falls = np.ones(episodes, bool), [], 0
    while playing.any():
        observations, rewards, fell, timed_out, info = envs.step(act(observations))
        errors += info["velocity_error"][playing].tolist()
        n_falls += (playing & (fell | np.isnan(rewards))).sum()
        playing &= ~(fell | timed_out)
    return float(np.mean(errors)), n_falls / episodes


def acting(agent):
    return lambda observations: agent.predict_batch(observations).actions


def spread(values, form):
    middle = f"{statistics.median(values):{form}}"
    return (
        middle if len(values) == 1 else f"{middle} ({min(values):{form}} to {max(values):{form}})"
    )


def rows_of(runs, forms):
    return [
        [name, *map(spread, zip(*results, strict=True), forms)] for name, results in runs.items()
    ]


def take_turns(sides, rounds):
    runs = defaultdict(list)
    for seed, (name, side) in itertools.product(range(rounds), sides.items()):
        runs[name].append(side(seed))
        print(name, seed, *runs[name][-1], file=sys.stderr)
    return runs


def our_walker(seed):
    """Gives the seconds of training, those of the whole example, and the policy."""
    import go1

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run, _ = go1.main(WALK_STEPS, out=folder, seed=seed, progress=False)
        return run.metrics["seconds"][-1], time.perf_counter() - start, acting(run.agent)


def their_walker(seed):
    """rsl_rl gets the example's settings, with its falling rate."""
    import torch
    from go1 import CONFIG, Go1
    from robot_envs import TaskForRslRl
    from robots import their_runner

    torch.manual_seed(seed)
    rollout = CONFIG.n_envs * CONFIG.n_steps
    model = {"class_name": "MLPModel", "hidden_dims": CONFIG.net_arch, "obs_normalization": True}
    noise = {"class_name": "GaussianDistribution", "init_std": np.exp(CONFIG.log_std_init).item()}
    algorithm = {
        "class_name": "PPO",
        "num_learning_epochs": CONFIG.n_epochs,
        "num_mini_batches": rollout // CONFIG.minibatch_size(CONFIG.n_envs),
        "gamma": CONFIG.gamma,
        "lam": CONFIG.gae_lambda,
        "entropy_coef": CONFIG.ent_coef,
        "use_clipped_value_loss": False,
        "schedule": "fixed",
    }
    config = {
        "num_steps_per_env": CONFIG.n_steps,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "check_for_nan": False,
        "algorithm": algorithm,
        "actor": model | {"distribution_cfg": noise},
        "critic": dict(model),
    }
    env = TaskForRslRl(Go1.make_vec(CONFIG.n_envs), seed)
    runner, first_rate = their_runner(env, config), float(CONFIG.learning_rate.removeprefix("lin_"))

    start = time.perf_counter()
    for steps in range(0, WALK_STEPS, rollout):
        runner.alg.optimizer.param_groups[0]["lr"] = first_rate * (1 - steps / WALK_STEPS)
        runner.learn(1)
    seconds, policy = time.perf_counter() - start, runner.get_inference_policy()
    return (
        seconds,
        seconds,
        lambda observations: policy(env.as_groups(observations)).detach().numpy(),
    )


def walker_run(train, seed):
    *seconds, act = train(seed)
    return *seconds, *score(act, EPISODES)


def walk(rounds):
    sides = {"`examples/go1.py`": our_walker, "rsl_rl": their_walker}
    runs = take_turns({name: partial(walker_run, each) for name, each in sides.items()}, rounds)
    header = ["1.5 million steps", "seconds of training", "seconds in all", "error, m/s", "falls"]
    return table(header, rows_of(runs, [".0f", ".0f", ".3f", ".1%"]))


def auto_run(make, seed):
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"out": folder, "eval_episodes": 0, "progress": False}
        run = tc.train(make(), steps=AUTO_STEPS, seed=seed, **quiet)
        return score(acting(run.agent), 100)


def auto_sides():
    from go1 import Go1

    def vector_env():
        """Behind a wrapper it is like any user's: nothing is staggered, and its size is fixed."""
        return gym.vector.VectorWrapper(Go1.make_vec(256))

    return {
        "as a `MujocoTask`": partial(auto_run, lambda: Go1),
        "as a `VectorEnv` of 256": partial(auto_run, vector_env),
    }


def auto(rounds):
    header = ["a million steps", "error, m/s", "falls"]
    return table(header, rows_of(take_turns(auto_sides(), rounds), [".3f", ".1%"]))


def main():
    parts = {part.__name__: part for part in (cheetah, walk, auto)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    text = f"On {machine()}, with `--rounds {options.rounds}`.\n\n"
    text += parts[options.part](options.rounds)
    publish(f"mujoco-{options.part}", text, options.write)


if __name__ == "__main__":
    main()
