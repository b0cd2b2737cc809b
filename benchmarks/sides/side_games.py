"""The sides of the speed comparisons on PettingZoo's envs. Each call gives its decisions."""

from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import supersuit
import torch
from stable_baselines3 import PPO as Sb3PPO

import trustclip as tc


def our_training(make_env, settings, n_workers):
    agent = tc.PPO(make_env, tc.PPOConfig(**settings, n_workers=n_workers))

    def iterate():
        before = agent.steps
        return agent.learn(1).steps - before

    return iterate


@contextmanager
def sb3_training(make_env, settings, n_processes):
    """As in PettingZoo's tutorial. A call takes the number of torch's threads."""
    settings = dict(settings)
    env = supersuit.pettingzoo_env_to_vec_env_v1(make_env())
    env = supersuit.concat_vec_envs_v1(
        env, settings.pop("n_envs"), num_cpus=n_processes, base_class="stable_baselines3"
    )
    model = Sb3PPO("MlpPolicy", env, device="cpu", **settings)

    def iterate(n_threads):
        torch.set_num_threads(n_threads)
        before = model.num_timesteps
        return model.learn(1, reset_num_timesteps=False).num_timesteps - before

    with closing(env):  # or Python would wait at its exit for SuperSuit's processes
        yield [partial(iterate, 1), partial(iterate, 2)]


def our_rollout(make_env, config):
    """All of an iteration but its update."""
    envs = tc.PPO(make_env, config.replace(learning_rate=0)).learn(1).core.training.envs

    def collect():
        rollout = envs.collector.collect()
        envs.batch.driver.drain_games()
        return int(rollout.valid.sum())

    return collect


def bare_env(make_env, n_decisions):
    """PettingZoo's own loop, over random games whose moves were chosen beforehand."""
    env, rng, games = make_env(), np.random.default_rng(0), []
    while sum(map(len, games)) < n_decisions:
        env.reset()
        games.append([])
        while not env.last()[2]:
            games[-1].append(int(rng.choice(np.flatnonzero(env.last()[0]["action_mask"]))))
            env.step(games[-1][-1])

    def replay():
        for moves in map(iter, games):
            env.reset()
            for _ in env.agent_iter():
                _, _, terminated, truncated, _ = env.last()
                env.step(None if terminated or truncated else next(moves))
        return sum(map(len, games))

    return replay
