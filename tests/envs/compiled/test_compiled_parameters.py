"""A compiled env's parameters, and its episodes' info."""

import dataclasses

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium import spaces
from processes import assert_same_run
from steered_envs import Curriculum, hooks

import trustclip as tc
from trustclip.envs import CompiledEnv, uniform

STEPS, LUCK, DONE, LEVEL, PAY = range(5)


@numba.njit
def reset(state, rng):
    state[LUCK] = uniform(rng, 0, 1)


@numba.njit
def step(state, action, rng):
    state[STEPS] += 1
    state[DONE] = state[STEPS] >= state[LEVEL]
    return state[PAY], state[DONE] > 0


LADDER = CompiledEnv(
    reset=reset,
    step=step,
    state_size=3,
    parameters={"level": 2, "pay": 1.0},
    info={"is_success": DONE, "steps": STEPS},
    observation_space=spaces.Box(0, 100, (2,)),
    action_space=spaces.Discrete(2),
    max_episode_steps=6,
)
LADDER.register("Ladder-v0")
SMALL = {"n_envs": 2, "n_steps": 16, "batch_size": 16, "n_epochs": 1}
CONFIG = tc.PPOConfig(**SMALL, info_keys=["is_success", "steps"])
WAYS = {
    "compiled": lambda kwargs: ("Ladder-v0", {"env_kwargs": kwargs}),
    "wrapped": lambda kwargs: (
        "Ladder-v0",
        {"env_kwargs": kwargs, "env_wrapper": "OrderEnforcing"},
    ),
    "next step": lambda kwargs: (gym.vector.VectorWrapper(LADDER.make_vec(2, **kwargs)), {}),
    "same step": lambda kwargs: (
        gym.vector.VectorWrapper(LADDER.make_vec(2, autoreset_mode="SameStep", **kwargs)),
        {},
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_parameters_outlast_resets_and_info_is_that_of_the_last_step(way):
    (env, settings), seen = WAYS[way]({"level": 3, "pay": 2}), []

    def promote(training):
        metrics = training.metrics
        seen.append((training.envs.get_attr("level")[-1], metrics.mean_return, metrics.info))
        training.envs.set_attr("level", 9)
        training.forget_episodes()
        if len(seen) == 2:
            training.stop()

    tc.PPO(env, CONFIG.replace(**settings)).learn(999, hooks(on_iteration=promote))
    assert seen == [(3, 6, {"is_success": 1, "steps": 3}), (9, 12, {"is_success": 0, "steps": 6})]


def test_an_evaluation_has_its_own_parameters_and_each_episodes_info():
    result = tc.PPO("Ladder-v0", CONFIG).evaluate(3, env_kwargs={"level": 4})
    np.testing.assert_equal(result.info, {"is_success": [1] * 3, "steps": [4] * 3})


def test_a_resumed_curriculum_equals_the_uninterrupted_one(tmp_path):
    settings = SMALL | {"steps": 160, "progress": False, "eval_episodes": 2}
    whole = tc.train("Ladder-v0", callback=Curriculum(), out=tmp_path / "whole", **settings)
    half = tc.train("Ladder-v0", callback=Curriculum(3), out=tmp_path / "half", **settings)
    assert whole.metrics["level"][-1] == 5
    assert_same_run(half.resume(callback=Curriculum()).folder, whole.folder)


def test_mistakes_are_named():
    for message, mistake in {
        "no parameter 'levle'; it has level, pay": lambda: tc.PPO(
            "Ladder-v0", CONFIG.replace(env_kwargs={"levle": 1})
        ),
        "must be one number": lambda: setattr(LADDER.make_vec(2), "level", "hard"),
        "index from 0 to 4": lambda: dataclasses.replace(LADDER, info={"a": 5}),
        "cannot be called 'step'": lambda: dataclasses.replace(LADDER, parameters={"step": 1}),
        "add up in its state": lambda: tc.PPO(
            "Ladder-v0", CONFIG.replace(info_keys="sum:steps")
        ).learn(1),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
