"""Does PPO keep a clone's skill, and then improve on it? It evaluates after every update.

python benchmarks/imitation.py                   # all tasks, 3 seeds; two need MuJoCo
python benchmarks/imitation.py hopper --plain    # with no warm-up and the usual noise
"""

import argparse
import time
from functools import partial

import gymnasium as gym
import numpy as np

import trustclip as tc

N_EPISODES = 20


def record(env_id, expert):
    env, episodes = gym.make(env_id), []
    for seed in range(N_EPISODES):
        observation, _ = env.reset(seed=seed)
        steps, ended = [], False
        while not ended:
            action = expert(observation)
            following, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, terminated, truncated))
            observation, ended = following, terminated or truncated
        keys = "observations", "actions", "rewards", "terminations", "truncations"
        episodes.append(dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True)))
    return episodes


def mountain_car():
    """The default settings. The expert pushes the way that the car is moving."""
    env_id = "MountainCarContinuous-v0"
    episodes = record(env_id, lambda observation: np.where(observation[1:] > 0, 1.0, -1.0))
    return env_id, tc.PPOConfig(), episodes, 25_000


def stopped_early(env_id, steps):
    """The defaults with `normalize`. The expert trained for as long as the clone then does."""
    config = tc.PPOConfig(normalize=True)
    expert = tc.PPO(env_id, config, seed=100).learn(steps)
    return env_id, config, record(env_id, expert.predict), steps


def fine_tune(env_id, config, episodes, steps, seed, plain):
    """The mean return of the clone, and after each update."""
    agent, started = tc.PPO(env_id, config, seed), time.process_time()
    result = agent.imitate(episodes, warmup_steps=0 if plain else None)
    print(f"seed {seed}: {result}; {time.process_time() - started:.1f} CPU-s")
    if plain:
        agent.core.policy.set_log_std(config.log_std_init)
    scores = [agent.evaluate(10).mean_return]
    agent.learn(steps, lambda _: scores.append(agent.evaluate(10).mean_return))
    return scores


def main():
    tasks = {
        "mountain_car": mountain_car,
        "pendulum": partial(stopped_early, "InvertedDoublePendulum-v5", 30_000),
        "hopper": partial(stopped_early, "Hopper-v5", 60_000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=tasks)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plain", action="store_true")
    options = parser.parse_args()
    for name in [options.task] if options.task else tasks:
        env_id, config, episodes, steps = tasks[name]()
        expert = np.mean([each["rewards"].sum() for each in episodes])
        print(f"{env_id}: the expert scores {expert:.1f}")
        for seed in options.seeds:
            clone, *later = fine_tune(env_id, config, episodes, steps, seed, options.plain)
            print(f"  clone {clone:.1f}, lowest {min(later):.1f}, last {later[-1]:.1f}")
            print("  after each update:", " ".join(f"{score:.0f}" for score in later), flush=True)


if __name__ == "__main__":
    main()
