"""`start_from=` with an agent, SB3's statistics, or new noise."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import weights
from experts import balance, demonstrate
from processes import assert_same_run
from toy_envs import Reaching

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main

TINY = tc.PPOConfig(n_steps=16, n_epochs=1, normalize=True)
QUICK = {"steps": 48, "eval_episodes": 1, "progress": False}


def test_an_agent_starts_a_run_as_its_checkpoint_would_and_stays_as_it_is(tmp_path):
    agent = tc.PPO("CartPole-v1", TINY).learn(16)
    episodes = demonstrate(partial(gym.make, "CartPole-v1", max_episode_steps=9), balance)
    agent.imitate(episodes, epochs=1, warmup_steps=48)
    agent.learn(16).save(tmp_path / "file")
    before = copy.deepcopy(agent.core.state())
    from_file = tc.train(start_from=tmp_path / "file", out=tmp_path / "a", **QUICK).folder
    assert_same_run(tc.train(start_from=agent, out=tmp_path / "b", **QUICK).folder, from_file)
    tc.train(start_from=agent, out=tmp_path / "c", seeds=[0, 1], jobs=1, **QUICK)
    assert_same_run(tmp_path / "c/seed-0", from_file)
    np.testing.assert_equal(agent.core.state(), before)
    assert read_checkpoint(from_file)["warmup_until"] == 32

    for name in "last.safetensors", "best.safetensors", "good.safetensors":
        (tmp_path / "b" / name).unlink(missing_ok=True)
    (tmp_path / "b/metrics.csv").write_text("")  # as if it had been killed before it began
    assert_same_run(tc.Run(tmp_path / "b").resume(progress=False).folder, from_file)


def test_an_agents_function_schedule_and_module_come_with_it(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4).eval())
    agent = tc.PPO(Reaching, TINY.replace(learning_rate=lambda _: 0.125), policy=module).learn(1)
    before = copy.deepcopy(weights(agent))
    run = tc.train(start_from=agent, out=tmp_path, **QUICK)
    assert run.metrics["learning_rate"].tolist() == [0.125] * 3
    np.testing.assert_equal(weights(agent), before)
    after = weights(run.agent)
    assert not np.array_equal(after["body.0.weight"], before["body.0.weight"])
    np.testing.assert_equal(after["body.1.running_mean"], 0)  # that layer is still frozen


def test_a_loaded_agent_still_needs_consent_to_import(tmp_path):
    tc.PPO("toy_envs:Paid-v0", TINY).save(tmp_path / "file")
    with pytest.raises(ValueError, match="asks to import toy_envs"):
        tc.train(start_from=tc.PPO.load(tmp_path / "file"), out=tmp_path / "run", **QUICK)
    tc.train(start_from=tc.PPO("toy_envs:Paid-v0", TINY), out=tmp_path / "run", **QUICK)


@pytest.mark.parametrize("settings", [{}, {"use_sde": True}])
def test_a_new_log_std_init_sets_the_noise_and_nothing_else(tmp_path, settings):
    agent = tc.PPO("Pendulum-v1", TINY.replace(**settings)).learn(32)
    agent.save(tmp_path / "file")
    flags = [
        "--log-std-init",
        "-2",
        "--learning-rate",
        "0",
        "--steps",
        "16",
        "--eval-episodes",
        "0",
    ]
    main.run(["train", "--from", f"{tmp_path}/file", *flags, "--out", f"{tmp_path}/run"])
    resumed = tc.Run(tmp_path / "run").resume(steps=32, progress=False).agent
    expected = weights(agent) | {"log_std": np.full_like(weights(agent)["log_std"], -2)}
    np.testing.assert_equal(weights(resumed), expected)

    kept = tc.train(start_from=agent, learning_rate=0, out=tmp_path / "b", **QUICK)
    np.testing.assert_equal(weights(kept.agent), weights(agent))
    anew = tc.train(start_from=agent, log_std_init=0, learning_rate=0, out=tmp_path / "c", **QUICK)
    assert weights(agent)["log_std"].any()
    assert not weights(anew.agent)["log_std"].any()
    with pytest.raises(ValueError, match="log_std_init cannot change"):
        tc.PPO.load(tmp_path / "file", settings={"log_std_init": -2})


def test_sb3s_file_starts_a_run_with_its_statistics(tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(64)
    model.save(zipped := tmp_path / "model.zip")
    shown = np.random.default_rng(0).uniform(-1, 1, (9, 3)).astype(np.float32)
    expected, _ = model.predict(env.normalize_obs(shown), deterministic=True)
    start = {"start_from": zipped, "vec_normalize": env, **QUICK}
    alone = tc.train("Pendulum-v1", out=tmp_path / "one", **start)
    tc.train("Pendulum-v1", out=tmp_path / "two", seeds=[0, 1], jobs=1, **start)
    assert_same_run(tmp_path / "two/seed-0", alone.folder)
    found = tc.PPO.load(tmp_path / "one/start.safetensors").predict_batch(shown).actions
    np.testing.assert_allclose(found, expected, atol=1e-6)

    for other in None, alone.agent, alone:
        with pytest.raises(ValueError, match="vec_normalize="):
            tc.train("Pendulum-v1", out=tmp_path / "never", **start | {"start_from": other})
