"""Envs that draw from the global generators repeat and resume, and leave the user's alone."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from driving import weights
from toy_envs import Reaching

import trustclip as tc

DRAWS = {
    "numpy": lambda: np.random.randn(),  # noqa: NPY002
    "python": lambda: random.gauss(0, 1),
    "torch": lambda: torch.randn(()).item(),
}


class Drawing(Reaching):
    def __init__(self, name, after=0):
        super().__init__()
        self.draw, self.after = DRAWS[name], after

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.draw() if observation[1] > self.after else 0.0, *rest


def agent_on(env, seed=0, **settings):
    return tc.PPO(env, tc.PPOConfig(n_envs=2, n_steps=5, n_epochs=1, **settings), seed=seed)


@pytest.mark.parametrize("n_workers", [None, 2])
@pytest.mark.parametrize(("name", "after"), [*((name, 0) for name in DRAWS), ("numpy", 2)])
def test_a_run_repeats_and_resumes_exactly(name, after, n_workers, tmp_path):
    env = partial(Drawing, name, after)
    whole, half = (agent_on(env, n_workers=n_workers) for _ in range(2))
    whole.learn(30).close()
    half.learn(10).save(tmp_path / "agent")
    half.close()
    DRAWS[name]()
    resumed = tc.PPO.load(tmp_path / "agent", env=env).learn(10)
    resumed.evaluate(1)
    resumed.learn(10).close()
    np.testing.assert_equal(weights(resumed), weights(whole))


@pytest.mark.parametrize("name", DRAWS)
def test_an_evaluation_follows_its_seed(name):
    agent = agent_on(partial(Drawing, name))
    first, again, other = (agent.evaluate(4, seed=seed).returns.tolist() for seed in (1, 1, 50))
    assert first == again
    assert len({*first, *other}) == 8


@pytest.mark.parametrize("name", DRAWS)
def test_the_users_own_numbers_go_on_undisturbed(name):
    def numbers(trains):
        np.random.seed(7)  # noqa: NPY002
        random.seed(7)
        torch.manual_seed(7)
        drawn = [DRAWS[name]()]  # this leaves the second of a pair of normals waiting
        if trains:
            agent = agent_on(partial(Drawing, name))
            agent.learn(20, lambda _: drawn.append(DRAWS[name]())).evaluate(2)
            agent.rank_features(1)
        return drawn + [DRAWS[name]() for _ in range(5 - len(drawn))]

    assert numbers(trains=True) == numbers(trains=False)


def test_a_check_leaves_them_alone_too():
    before = random.getstate()
    assert not any("will not repeat" in x for x in tc.check_env(partial(Drawing, "python")))
    assert random.getstate() == before
