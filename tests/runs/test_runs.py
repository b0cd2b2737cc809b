"""`train` and `Run`: from Python, all that the commands do."""

import io
import json
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
from processes import TESTS, assert_same_run
from toy_envs import Counter, Reaching

import trustclip as tc
from trustclip.cli import main
from trustclip.report import write_report

TINY = {"n_steps": 8, "n_epochs": 1}


def test_train_gives_the_commands_run(tmp_path, capsys):
    flags = ["--steps", "600", "--seed", "3", "--eval-every", "256", "--gamma", "0.9"]
    main.run(["train", "CartPole-v1", *flags, "--out", str(tmp_path / "command")])
    capsys.readouterr()
    run = tc.train(
        "CartPole-v1", steps=600, seed=3, eval_every=256, gamma=0.9, out=tmp_path / "python",
        progress=False,
    )  # fmt: skip
    assert capsys.readouterr().out == ""
    assert_same_run(run.folder, tmp_path / "command")
    assert run.agent.evaluate(20).mean_return == pytest.approx(run.metrics["eval_return"][-1])
    assert tc.Run(run.folder).agent.steps == 768


def test_a_config_object_is_taken_as_it_is_and_the_folder_is_named_after_the_env(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run = tc.train("CartPole-v1", tc.PPOConfig(**TINY), steps=8)
    wanted = tc.PPOConfig(**TINY)
    assert (str(run.folder), run.agent.config) == ("runs/CartPole-v1-1", wanted)
    assert str(tc.train(Counter, steps=8, **TINY).folder) == "runs/Counter-1"


@pytest.mark.parametrize(
    "make",
    [
        lambda: "CartPole-v1",
        lambda: lambda: gym.make("CartPole-v1"),
        lambda: gym.make("CartPole-v1"),
        lambda: gym.make_vec("CartPole-v1", 2, "sync"),
    ],
    ids=["id", "function", "ready", "vector"],
)
def test_any_env_can_be_stopped_by_the_callback_and_resumed_exactly(tmp_path, make):
    settings = {"steps": 64, "eval_every": 16, "eval_episodes": 2, "preset": False, **TINY}
    seen = []
    whole = tc.train(make(), out=tmp_path / "whole", callback=seen.append, **settings)
    np.testing.assert_allclose([each.eval_return for each in seen], whole.metrics["eval_return"])
    half = tc.train(make(), out=tmp_path / "half", callback=lambda m: m.steps < 32, **settings)
    assert half.agent.steps == 32
    if not isinstance(make(), str):
        with pytest.raises(ValueError, match=r"resume\(env=\.\.\.\)"):
            tc.Run(half.folder).resume()
    assert_same_run(tc.Run(half.folder).resume(make()).folder, whole.folder)


def test_evaluations_can_have_their_own_env(tmp_path):
    run = tc.train(Counter(3), steps=8, eval_env=Counter(5), out=tmp_path, **TINY)
    assert (run.metrics["mean_return"].tolist(), run.metrics["eval_return"].tolist()) == ([3], [5])


def test_seeds_from_python_equal_single_runs(tmp_path):
    many = tc.train(Counter, steps=16, seeds=np.arange(2), jobs=1, out=tmp_path / "all", **TINY)
    alone = tc.train(Counter, steps=16, seed=np.int64(1), out=tmp_path / "alone", **TINY)
    assert_same_run(many.folder / "seed-1", alone.folder)
    with pytest.raises(ValueError, match="several seeds"):
        _ = many.agent
    with pytest.raises(ValueError, match="cannot share a ready env"):
        tc.train(Counter(), seeds=[0, 1], out=tmp_path / "shared")


def test_the_last_checkpoints_are_kept(tmp_path):
    settings = {"checkpoint_every": 16, "keep_checkpoints": 2, "preset": False, **TINY}
    tc.train(Counter, steps=104, out=tmp_path, **settings)
    kept = {path.name: tc.PPO.load(path).steps for path in (tmp_path / "checkpoints").iterdir()}
    assert kept == {"step-80.safetensors": 80, "step-96.safetensors": 96}


def test_a_terminal_gets_one_line_that_is_drawn_over(tmp_path, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    tc.train(Counter, steps=80, out=tmp_path, preset=False, **TINY)
    shown = terminal.getvalue()
    assert all(f"{10 * tenth}%" in shown for tenth in range(1, 11))
    (bar,) = [line for line in shown.split("\n") if "EV" in line.rpartition("\r")[2]]
    assert "100%" in bar.rpartition("\r")[2]


def test_a_notebook_without_widgets_gets_plain_lines(tmp_path, monkeypatch):
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr("sys.stdout", cell)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    tc.train(Counter, steps=80, out=tmp_path, preset=False, **TINY)
    assert cell.getvalue().count("/80  ") == 10


def test_info_keys_reach_the_log_tensorboard_evaluations_and_the_report(tmp_path, capsys):
    keys, seen = ["is_success", "distance, m", "absent"], []
    run = tc.train(
        "toy_envs:Reaching-v0", steps=24, n_steps=12, info_keys=keys, eval_episodes=4,
        tensorboard=True, callback=seen.append, out=tmp_path, preset=False,
    )  # fmt: skip
    assert seen[0].info == {"is_success": 0.25, "distance, m": 2.5}
    assert run.metrics["info/distance, m"].tolist() == [2.5, 4.5]
    assert run.metrics["eval_info/is_success"][-1] == 0.25
    assert np.isnan(run.metrics["info/absent"]).all()
    assert "over 4 episodes, is_success 0.25" in capsys.readouterr().out

    main.run(["eval", str(tmp_path), "--allow-import", "--episodes", "4", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["info"] == {"is_success": [0, 0, 1, 0], "distance, m": [1, 2, 3, 4]}
    assert (result["returns"], result["lengths"]) == ([3] * 4, [3] * 4)
    page = write_report(run).read_text()
    assert ("success rate in evaluation" in page, "absent in training" in page) == (True, False)

    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("info/is_success")] == [12, 24]
    assert [event.step for event in board.Tensors("eval_info/is_success")] == [24]


def test_the_means_of_info_keys_carry_over_a_resume(tmp_path):
    whole = tc.train(Reaching, steps=48, n_steps=9, preset=False, out=tmp_path / "whole")
    half = tc.train(
        Reaching, steps=48, n_steps=9, preset=False, out=tmp_path / "half", callback=lambda _: False
    )
    assert_same_run(half.resume(Reaching).folder, whole.folder)


def test_a_version_1_log_gains_the_new_columns_and_keeps_its_rows(tmp_path):
    folder = shutil.copytree(TESTS / "fixtures" / "version1", tmp_path / "run")
    before = tc.Run(folder).metrics
    after = tc.Run(folder).resume().metrics
    added = {"env_seconds", "update_seconds", "info/is_success", "eval_info/is_success"}
    assert after.keys() - before.keys() == added
    np.testing.assert_equal({name: after[name][:4] for name in before}, before)
