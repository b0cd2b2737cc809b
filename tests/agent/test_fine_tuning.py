"""A saved agent under other settings or on another env, and settings that no file can hold."""

import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
from processes import assert_same_run
from toy_envs import Masked, Paid, Reaching

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main

TINY = {"n_steps": 16, "n_epochs": 1}
STATES = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = tc.PPOConfig(net_arch=[8], activation="relu", normalize=True, **TINY)
    folder = tmp_path_factory.mktemp("source")
    return tc.train("Pendulum-v1", config, steps=64, eval_episodes=0, out=folder)


def actions(agent):
    return agent.predict_batch(STATES).actions.tolist()


def test_new_settings_keep_the_weights_and_normalisers_and_take_effect(source):
    settings = {"learning_rate": 0, "n_envs": 3, "norm_reward": False, "policy": "MlpPolicy"}
    agent, seen = tc.PPO.load(source.folder, settings=settings), []
    assert actions(agent) == actions(source.agent)
    with warnings.catch_warnings(action="error"):
        agent.learn(1, seen.append)
    assert (seen[0].steps, seen[0].learning_rate) == (64 + 48, 0)
    np.testing.assert_equal(agent.core.state()["policy"], read_checkpoint(source.folder)["policy"])


def test_reward_normalisation_can_be_turned_on_later(tmp_path):
    tc.PPO("Pendulum-v1", tc.PPOConfig(**TINY)).learn(16).save(tmp_path / "agent")
    agent = tc.PPO.load(tmp_path / "agent", settings={"norm_reward": True}).learn(16)
    assert agent.core.state()["normalizers"]["rewards"][0, 0] == pytest.approx(16, abs=0.01)


@pytest.mark.parametrize(
    "change",
    [
        {"net_arch": [8, 8]},
        {"activation": "tanh"},
        {"policy": "cnn"},
        {"normalize": False},
        {"use_sde": True},
        {"frame_stack": 2},
        {"ortho_init": False},
    ],
    ids=str,
)
def test_a_change_that_cannot_fit_the_weights_is_refused_by_name(source, tmp_path, change):
    message = f"{next(iter(change))}.* cannot change"
    with pytest.raises(ValueError, match=message):
        tc.PPO.load(source.folder, settings=change)
    with pytest.raises(ValueError, match=message):
        tc.train(start_from=source, out=tmp_path, **change)
    assert not list(tmp_path.iterdir())


def test_a_run_from_another_starts_its_counters_schedules_and_adam_afresh(source, tmp_path):
    flags = ["--steps", "32", "--learning-rate", "lin_1e-9", "--env-kwargs", "g=2", "--seed", "5"]
    main.run(["train", "--from", str(source.folder), *flags, "--out", str(tmp_path)])
    run, before, after = tc.Run(tmp_path), read_checkpoint(source.folder), read_checkpoint(tmp_path)
    assert run.metrics["steps"].tolist() == [16, 32]
    assert run.metrics["learning_rate"].tolist() == [1e-9, 5e-10]
    assert (after["env"], after["seed"], run.agent.config.env_kwargs) == (
        "Pendulum-v1",
        5,
        {"g": 2},
    )
    for name, weights in before["policy"].items():
        np.testing.assert_allclose(after["policy"][name], weights, atol=1e-7)
    counts = [state["normalizers"]["observations"][0, 0] for state in (before, after)]
    assert counts[1] - counts[0] == pytest.approx(33)
    assert (before["optimizer"]["steps"], after["optimizer"]["steps"]) == (4, 2)


def test_a_run_from_another_imports_only_with_consent(tmp_path):
    tc.PPO("toy_envs:Paid-v0").save(tmp_path / "env")
    tc.PPO("Paid-v0", tc.PPOConfig(env_wrapper="toy_envs:Slow")).save(tmp_path / "wrapper")
    for name in "env", "wrapper":
        settings = {"start_from": tmp_path / name, "steps": 1, "out": tmp_path / f"{name}2", **TINY}
        with pytest.raises(ValueError, match="asks to import toy_envs"):
            tc.train(**settings)
        assert tc.train(**settings, allow_import=True).agent.steps == 16


def test_a_function_as_a_schedule_is_given_again_and_never_stored(tmp_path):
    settings = {"steps": 64, "learning_rate": lambda remaining: 0.01 * remaining**2, **TINY}
    settings["preset"] = False
    whole = tc.train(Reaching, out=tmp_path / "whole", **settings)
    assert whole.metrics["learning_rate"] == pytest.approx([0.01, 0.005625, 0.0025, 0.000625])
    half = tc.train(Reaching, out=tmp_path / "half", callback=lambda m: m.steps < 32, **settings)
    agent = tc.PPO.load(half.folder, Reaching)
    assert agent.evaluate(1).mean_return == 3
    for carry_on in agent.learn, lambda: tc.Run(half.folder).resume(Reaching):
        with pytest.raises(ValueError, match="learning_rate was a function"):
            carry_on()
    tc.Run(half.folder).resume(Reaching, learning_rate=settings["learning_rate"])
    assert_same_run(half.folder, whole.folder)
    with pytest.raises(ValueError, match=r"0\.5 gave -1"):
        tc.PPO(Paid, tc.PPOConfig(ent_coef=lambda r: 0 if r == 1 else -1, **TINY)).learn(32)


def test_learning_in_pieces_follows_total_steps_and_otherwise_warns_once():
    config = tc.PPOConfig(learning_rate="lin_0.008", clip_range="lin_0.2", **TINY)

    def rates(**options):
        agent, seen = tc.PPO(Paid, config), []
        for _ in range(4):
            agent.learn(32, seen.append, **options)
        return [each.learning_rate * 1000 for each in seen]

    with warnings.catch_warnings(action="error"):
        assert rates(total_steps=128) == pytest.approx([8, 7, 6, 5, 4, 3, 2, 1])
        tc.PPO(Paid, tc.PPOConfig(**TINY)).learn(16).learn(16)
    with pytest.warns(UserWarning, match="jumps back up.*total_steps") as caught:
        assert rates()[:4] == pytest.approx([8, 4, 4, 2])
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="stays at its end"):
        assert rates(total_steps=32) == pytest.approx([8, 4, *[0.25] * 6])


def test_saved_env_kwargs_give_way_to_what_another_id_is_registered_with(tmp_path, capsys):
    tc.PPO("Paid-v0", tc.PPOConfig(env_kwargs={"pay": 2})).save(path := tmp_path / "agent")
    for evaluate in (
        lambda: tc.PPO.load(path).evaluate(1, env="PaidSeven-v0"),
        lambda: tc.PPO.load(path, "PaidSeven-v0").evaluate(1),
    ):
        assert evaluate().mean_return == 7
    with warnings.catch_warnings(action="error"):
        assert tc.PPO.load(path).evaluate(1, env="PaidSeven-v0", env_kwargs={}).mean_return == 7
        assert tc.PPO.load(path).evaluate(1, env_kwargs={"pay": 3}).mean_return == 3
        for flags, pay in (["pay=4"], 4), (["size=1"], 2), (["--env", "PaidSeven-v0"], 7):
            main.run(["eval", str(path), "--json", "--env-kwargs", *flags])
            assert json.loads(capsys.readouterr().out)["mean_return"] == pay


def test_a_tuple_stays_a_tuple_and_other_objects_are_asked_for_again(tmp_path):
    flags = ["--env-kwargs", "size=(3,4)", "--info-keys", "is_tuple", "--n-steps", "4"]
    flags += ["--steps", "4", "--no-preset"]
    main.run(["train", "Paid-v0", *flags, "--out", str(tmp_path / "tuple")])
    with pytest.warns(UserWarning, match="episodes restart"):
        run = tc.Run(tmp_path / "tuple").resume(steps=8)
    assert run.metrics["eval_info/is_tuple"].tolist() == [1, 1]
    assert tc.PPO.load(run.folder).config.env_kwargs == {"size": (3, 4)}

    kwargs = {"pay": np.int64(2), "size": [np.ones(2)]}
    run = tc.train("Paid-v0", steps=4, n_steps=4, env_kwargs=kwargs, out=tmp_path / "array")
    with pytest.raises(ValueError, match=r"env_kwargs\['size'\]\[0\] was a ndarray"):
        tc.PPO.load(run.folder).evaluate(1)
    assert tc.PPO.load(run.folder, settings={"env_kwargs": kwargs}).evaluate(1).mean_return == 2


@pytest.mark.parametrize(
    ("saved_env", "env", "settings", "carries_on"),
    [
        (Reaching, lambda: Reaching(), {}, True),
        (Reaching, lambda: Reaching(length=5), {}, False),
        (Reaching, Reaching(length=5), {}, False),
        ("Reaching-v0", None, {"gamma": 0.5}, True),
        ("Reaching-v0", None, {"env_kwargs": {"length": 5}}, False),
    ],
)
def test_another_env_starts_new_episodes(tmp_path, saved_env, env, settings, carries_on):
    tc.PPO(saved_env, tc.PPOConfig(**TINY)).learn(16).save(tmp_path / "agent")
    agent, seen = tc.PPO.load(tmp_path / "agent", env, settings=settings), []
    unsure = not carries_on and not settings
    with pytest.warns(match="in length") if unsure else warnings.catch_warnings(action="error"):
        agent.learn(16, seen.append)
    # Episodes of 3 steps go on to the tenth, with two successes; new ones of 5 reach the third.
    expected = (3, 0.2) if carries_on else (5, 1 / 3)
    assert (seen[0].mean_length, seen[0].info["is_success"]) == expected


def test_predict_explains_the_result_of_reset():
    env = Masked(gym.make("CartPole-v1"))
    agent = tc.PPO(env, tc.PPOConfig(**TINY)).learn(16)
    with pytest.raises(ValueError, match=r"reset.*info"):
        agent.predict(env.reset())


def test_env_kwargs_that_do_not_tell_two_ids_apart_go_with_the_agent(tmp_path):
    kwargs = {"pay": 2, "size": 5}
    tc.PPO("Paid-v0", tc.PPOConfig(env_kwargs=kwargs)).save(path := tmp_path / "agent")
    run = tc.train("PaidSeven-v0", start_from=path, steps=1, out=tmp_path / "run", **TINY)
    assert run.agent.config.env_kwargs == {"size": 5}
    assert run.agent.evaluate(1).mean_return == 7
