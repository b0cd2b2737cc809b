"""Run by torchrun: trains on two ranks, and repeats their first update in one process."""

import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from processes import assert_same_run
from steered_envs import Curriculum, Stairs, hooks
from toy_envs import Glitching, Paid
from twins import TwoNetworks

import trustclip as tc
from trustclip.agent.core import Core
from trustclip.ppo.learner import Rates
from trustclip.ppo.ranks import Ranks, launched_ranks
from trustclip.ppo.rollout import COLUMNS, Order, Rollout


def joined(policy, updates, batch_size):
    """Both ranks' rollouts as one, and an order that joins each pair of their minibatches."""
    (first, first_order), (second, second_order) = updates
    n_rows = len(first["inputs"])
    rollout = Rollout(policy, 2 * n_rows, 1)  # its `log_std` is 0, as the policy's was
    for name in first:
        getattr(rollout.rows, name)[...] = np.concatenate([first[name], second[name]])
    pieces = [
        order[:, start : start + batch_size]
        for start in range(0, n_rows, batch_size)
        for order in (first_order, second_order + n_rows)
    ]
    return rollout, Order.in_batches(np.hstack(pieces), 2 * batch_size)


def weights(agent):
    return np.concatenate([tensor.ravel() for tensor in agent.core.policy.weights().values()])


def recording(raw, env):
    """Makes envs that note every observation that the policy acts on."""

    class Recorded(gym.Wrapper):
        def reset(self, **options):
            observation, info = super().reset(**options)
            raw.append(observation)
            return observation, info

        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            raw.extend([] if terminated or truncated else [observation])
            return observation, reward, terminated, truncated, info

    return lambda: Recorded(gym.make(env))


def check(ranks, env, use_torch, **settings):
    def make(batch_size, ranks, torch_seed=0):
        config = tc.PPOConfig(
            n_envs=2, n_steps=40, n_epochs=4, batch_size=batch_size, normalize=True, **settings
        )
        module = TwoNetworks(tc.PPO(env, seed=torch_seed).core.policy) if use_torch else None
        return tc.PPO.from_core(Core.new(recording(raw, env), config, 0, module, ranks))

    updates, history, raw = [], [], []
    agent = make(32, ranks, torch_seed=ranks.rank)
    update = agent.core.trainer.learner.update

    def recorded(rollout, order, rates, ranks):
        rows = {name: getattr(rollout.rows, name).copy() for name in COLUMNS}
        updates.append((rows, order.rows))
        return update(rollout, order, rates, ranks)

    agent.core.trainer.learner.update = recorded
    agent.learn(160, history.append)

    alone, both = make(64, Ranks()), ranks.gather(updates[0])
    assert not np.array_equal(*(rows["inputs"] for rows, _ in both))
    start, rates = weights(alone), Rates.at(alone.config, 1.0)
    losses = alone.core.trainer.learner.update(*joined(alone.core.policy, both, 32), rates, Ranks())
    assert len(losses) == history[0].minibatches
    assert history[0].learning_rate == alone.core.trainer.learner.learning_rate
    assert (len(losses) < 12) == ("target_kl" in settings)
    assert np.abs(weights(alone) - start).max() > 1e-3
    np.testing.assert_allclose(weights(agent), weights(alone), rtol=0, atol=1e-5)

    agent.learn(480)
    assert agent.steps == 640
    normalizer, seen = (
        agent.core.policy.observation_normalizer,
        np.concatenate(ranks.gather(raw)),
    )
    np.testing.assert_allclose(normalizer.mean, seen.mean(0, dtype=float), rtol=1e-5)
    np.testing.assert_allclose(
        normalizer.moments[2] / len(seen), seen.var(0, dtype=float), rtol=1e-3
    )
    np.testing.assert_equal(
        *ranks.gather(
            [weights(agent), normalizer.moments, agent.core.policy.reward_normalizer.moments]
        )
    )


def check_memory(ranks):
    config = tc.PPOConfig(policy="lstm", lstm_hidden_size=8, n_steps=50, batch_size=20, n_epochs=2)
    together, alone = (
        tc.PPO.from_core(Core.new("CartPole-v1", config, 0, None, each))
        for each in (ranks, Ranks())
    )
    np.testing.assert_equal(*ranks.gather(weights(together.learn(100))))
    assert not np.allclose(weights(together), weights(alone.learn(50)))


def check_bad_steps(ranks, **settings):
    """One rank has fewer sound steps, and so fewer minibatches of its own."""
    config = tc.PPOConfig(n_steps=48, batch_size=8, n_epochs=2, on_bad_step="skip", **settings)
    env, history = partial(Glitching, range(9, 24) if ranks.rank else ()), []
    agent = tc.PPO.from_core(Core.new(env, config, 0, None, ranks)).learn(1, history.append)
    assert (history[0].minibatches, history[0].logged["bad_steps"]) == (8, 16)
    np.testing.assert_equal(*ranks.gather(weights(agent)))


class Failing(torch.nn.Linear):
    """Gives NaN in the third minibatch, if it `fails`."""

    def __init__(self, fails):
        super().__init__(4, 8)
        self.fails, self.n_minibatches = fails, 0

    def forward(self, observations):
        self.n_minibatches += len(observations) == 8
        return super().forward(observations) * (
            np.nan if self.fails and self.n_minibatches == 3 and len(observations) == 8 else 1
        )


def check_bad_update(ranks, env):
    config = tc.PPOConfig(n_steps=48, batch_size=8, n_epochs=2, on_bad_step="skip")
    agent = tc.PPO.from_core(Core.new(env, config, 0, Failing(ranks.rank == 1), ranks))
    start, history = weights(agent), []
    np.testing.assert_equal(weights(agent.learn(1, history.append)), start)
    assert not np.array_equal(weights(agent.learn(1, history.append)), start)
    assert [each.logged["undone_updates"] > 0 for each in history] == [True, False]
    np.testing.assert_equal(*ranks.gather(weights(agent)))


def check_callbacks(ranks, folder):
    """Each rank has its own envs, counts and bonus, and all see the evaluation."""
    settings = {"n_steps": 8, "steps": 64, "eval_every": 32, "eval_episodes": 2, "progress": False}
    settings["n_envs"] = 1  # the rest is from `auto`, so what it adapts must resume too
    scores = []
    noting = hooks(on_iteration=lambda t: scores.append(t.evaluation and t.evaluation.mean_return))
    whole = tc.train(Stairs, callback=[Curriculum(), noting], out=folder / "whole", **settings)
    assert [score is not None for score in scores] == [False, True] * 2
    # One rank is enough to stop them all.
    stopping = Curriculum(1 if ranks.rank else None)
    half = tc.train(Stairs, callback=stopping, out=folder / "half", **settings)
    assert half.agent.steps == 16
    half.resume(Stairs, callback=Curriculum(), progress=False)
    assert_same_run(half.folder, whole.folder)
    with pytest.raises(ValueError, match="every rank must make the same"):
        half.agent.learn(1, hooks(on_start=lambda t: t.change(vf_coef=ranks.rank)))


def check_ready_env(folder):
    """Rank 0 evaluates in its training envs. With a callback, those are still open at the end."""
    settings = {"n_steps": 8, "steps": 32, "eval_every": 16, "eval_episodes": 2, "progress": False}
    run = tc.train(Stairs(), callback=Curriculum(), out=folder / "ready", preset=False, **settings)
    assert run.agent.steps == 32
    assert np.isfinite(run.metrics["eval_return"]).tolist() == [True, True]


def check_baselines(ranks, folder):
    """Rank 0 plays them, in its ready env, and every rank can read them."""
    rule = {"rule": lambda _: 0}
    run = tc.train(Paid(pay=3), tc.PPOConfig(n_steps=64), steps=64, out=folder, baselines=rule)
    assert ranks.gather(run.baselines) == [{"random": 3, "constant": 3, "rule": 3}] * 2


torch.set_num_threads(1)
with launched_ranks() as ranks:
    for use_torch in False, True:
        check(ranks, "Pendulum-v1", use_torch, ent_coef=0.01)
        check(ranks, "CartPole-v1", use_torch, target_kl=0.002, learning_rate=0.003)
        check(ranks, "Pendulum-v1", use_torch, desired_kl=1e-4, learning_rate=0.003)
    check_memory(ranks)
    check_bad_steps(ranks)
    check_bad_steps(ranks, policy="lstm", lstm_hidden_size=8)
    check_bad_update(ranks, "CartPole-v1")
    check_callbacks(ranks, Path(sys.argv[1]))
    check_ready_env(Path(sys.argv[1]))
    check_baselines(ranks, Path(sys.argv[1]) / "baselines")
    print(f"rank {ranks.rank} of {ranks.size} agrees")
