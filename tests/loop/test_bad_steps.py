"""`on_bad_step="skip"`: what is not finite reaches no loss, statistic or normaliser."""

import contextlib
import copy
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import weights
from toy_envs import Glitching
from toy_games import Nim

import trustclip as tc

SKIP = tc.PPOConfig(n_envs=2, n_steps=24, batch_size=16, n_epochs=2, on_bad_step="skip")
pytestmark = pytest.mark.filterwarnings("ignore:.*see (bad_steps|undone_updates) in the metrics")


def one_iteration(env, config=SKIP, **options):
    logged = []
    agent = tc.PPO(env, config, **options)
    agent.learn(1, logged.append)
    return agent, logged[0]


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_bad_steps_are_left_out_of_everything(mode, value):
    makers = [partial(Glitching, {3, 4}, {12}, value), Glitching]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    with pytest.warns(UserWarning, match="env 0 gave a NaN or infinite observation at its step 3"):
        agent, metrics = one_iteration(envs, SKIP.replace(normalize=True))

    # Steps 3 and 4 lead to a bad reading, step 5 acts on one, and step 12 has a bad reward.
    valid = agent.core.trainer.rollout.valid
    assert (np.flatnonzero(~valid[valid[:, 1], 0]) + 1).tolist() == [3, 4, 5, 12]
    assert metrics.logged == {"bad_steps": 4, "undone_updates": 0}
    assert (metrics.steps, metrics.mean_return, metrics.mean_length) == (valid.sum(), 8, 8)
    assert np.isfinite(metrics).all()
    assert [not action.any() for action in envs.envs[0].actions[2:6]] == [False, True, True, False]
    assert all(action.any() for action in envs.envs[1].actions)
    readings, rewards = (
        agent.core.policy.observation_normalizer,
        agent.core.policy.reward_normalizer,
    )
    np.testing.assert_allclose(readings.mean[1], 1, rtol=1e-5)
    np.testing.assert_allclose(rewards.moments[0], valid.sum(), rtol=1e-5)


def test_the_step_before_a_bad_one_is_bootstrapped():
    agent, _ = one_iteration(partial(Glitching, {4}), SKIP.replace(gamma=0.9, gae_lambda=0.5))
    values, found = (
        agent.core.trainer.rollout.values[:, 0],
        agent.core.trainer.rollout.advantages[:, 0],
    )
    errors = 1 + 0.9 * values[1:4] - values[:3]
    expected = [errors @ [1, 0.45, 0.45**2], errors[1:] @ [1, 0.45], errors[2]]
    np.testing.assert_allclose(found[:3], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "settings", [{}, {"policy": "lstm", "lstm_hidden_size": 4}, {"frame_stack": 2, "n_workers": 2}]
)
def test_a_run_that_stops_in_a_bad_spell_resumes_exactly(settings, tmp_path):
    env = partial(Glitching, {0, 8, 21, 22, 23, 24, 25}, truncates=True)
    config = SKIP.replace(n_steps=22, normalize=True, **settings)
    with contextlib.closing(tc.PPO(env, config)) as whole:
        whole.learn(1).save(tmp_path / "agent")
        with contextlib.closing(tc.PPO.load(tmp_path / "agent", env)) as resumed:
            np.testing.assert_equal(weights(resumed.learn(1)), weights(whole.learn(1)))
    assert all(np.isfinite(each).all() for each in weights(whole).values())


def test_a_sound_run_is_the_same_run():
    agents = [
        tc.PPO("trustclip/CartPole-v1", SKIP.replace(on_bad_step=x)) for x in ("stop", "skip")
    ]
    np.testing.assert_equal(*(weights(agent.learn(200)) for agent in agents))


def test_a_huge_reward_costs_its_step_and_not_the_update():
    _, metrics = one_iteration(partial(Glitching, rewards={5}, value=3e38))
    assert metrics.logged == {"bad_steps": 2, "undone_updates": 0}
    assert metrics.value_loss < 100


class Spoiling(tc.Callback):
    def on_rollout(self, training):
        if training.agent.steps in (48, 96):
            training.rollout.rewards = 1e37


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("module", [None, torch.nn.Identity()])
def test_an_update_that_diverges_is_undone(module):
    logged = []
    agent = tc.PPO(Glitching, SKIP.replace(desired_kl=0.01), policy=module).learn(1, logged.append)
    before = copy.deepcopy({key: agent.core.state()[key] for key in ("policy", "optimizer")})
    with pytest.warns(UserWarning, match="an update was undone") as caught:
        agent.learn(96, [Spoiling(), logged.append])
    assert sum("undone" in str(each.message) for each in caught) == 1
    np.testing.assert_equal({key: agent.core.state()[key] for key in before}, before)
    agent.learn(1, logged.append)
    assert [metrics.logged["undone_updates"] for metrics in logged] == [0, 1, 1, 0]
    assert not np.array_equal(weights(agent)["log_std"], before["policy"]["log_std"])


def test_the_point_that_an_undone_update_went_back_to_stays_as_it_was():
    """It may yet be written as the good checkpoint."""
    agent = tc.PPO(Glitching, SKIP, policy=torch.nn.Identity()).learn(96)
    [point] = agent.core.training.snapshot().groups.values()
    before = point.save_state()["optimizer"]
    point.undo_update()
    agent.learn(1)
    np.testing.assert_equal(point.save_state()["optimizer"], before)


def test_updates_that_always_blow_up_stop_the_run():
    agent = tc.PPO(Glitching, SKIP.replace(learning_rate=1e6, batch_size=48, n_epochs=1))
    before = weights(agent)["actor.0.weight"].copy()
    with pytest.raises(FloatingPointError, match="10 updates in a row"):
        agent.learn(10_000)
    np.testing.assert_equal(weights(agent)["actor.0.weight"], before)


def test_a_run_stops_if_most_steps_are_bad():
    with pytest.raises(
        ValueError, match=r"most steps were bad.*48 of the last 48.*env 0 gave a NaN"
    ):
        tc.PPO(partial(Glitching, range(5, 10**6)), SKIP).learn(100)
    assert tc.PPO(partial(Glitching, range(5, 50)), SKIP).learn(100).steps >= 100


def test_a_run_that_met_a_nan_goes_on_with_the_setting(tmp_path):
    env = partial(Glitching, rewards={3 + 8 * n for n in range(4, 9)})
    config = SKIP.replace(on_bad_step="stop")
    with pytest.raises(ValueError, match="set on_bad_step to skip"):
        tc.train(env, config, steps=300, out=tmp_path, eval_episodes=12, progress=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = tc.Run(tmp_path).resume(env, on_bad_step="skip", progress=False)
    assert sum("in an evaluation" in str(each.message) for each in caught) == 1
    assert np.nansum(run.metrics["bad_steps"]) == 10
    assert run.metrics["eval_return"][-1] == 8


def test_a_game_is_refused():
    with pytest.raises(ValueError, match="not for PettingZoo"):
        tc.PPO(Nim, SKIP).learn(1)
