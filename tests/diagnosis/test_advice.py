"""A run that has learned gets no advice, and each line of advice helps a run that has not."""

import runpy
import shlex
from pathlib import Path

import pytest
import yaml
from gymnasium import spaces
from toy_tasks import Cart, Cues, Dial

import trustclip as tc

TASKS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/tasks/everyday.py"))
Battery, Inventory, Shop = TASKS["Battery"], TASKS["Inventory"], TASKS["Shop"]
PLAIN = {"preset": False, "progress": False}
QUICK = PLAIN | {"n_envs": 8, "n_steps": 64, "batch_size": 128, "learning_rate": 3e-3}


def score(run):
    return run.metrics["eval_return"][-1]


def advised(run, flag):
    """The setting that the one line with this flag asks for."""
    (line,) = (line for line in run.advice if f" --{flag}" in line)
    value = shlex.split(line[line.index(f"--{flag}") :].removesuffix("."))[1:2]
    value = yaml.safe_load(value[0]) if value else True
    return {flag.replace("-", "_"): [value] if flag == "env-wrapper" else value}


def wide_dial():
    return Dial(spaces.Box(100, 200, (1,)), best=170)


def far_dial():
    return Dial(spaces.Box(-2, 2, (1,)), best=1.5)


def endless_cues():
    return Cues(length=None)


CASES = {
    "preset": (Inventory, PLAIN | {"steps": 16_000}),
    "rescale-actions": (wide_dial, QUICK | {"steps": 4096, "rescale_actions": False}),
    "env-wrapper": (endless_cues, QUICK | {"steps": 8192, "eval_max_episode_steps": 20}),
    "learning-rate": ("trustclip/CartPole-v1", QUICK | {"steps": 8192, "learning_rate": 1.0}),
    "gamma": (Shop, QUICK | {"steps": 24_000, "gamma": 0.9, "n_epochs": 4}),
    "noise-correlation": (Cart, QUICK | {"steps": 16_000, "log_std_init": -0.5, "n_epochs": 4}),
    "steps": (far_dial, QUICK | {"steps": 4096, "learning_rate": 1e-4}),
}


@pytest.mark.filterwarnings("ignore:the weights blew up", "ignore:evaluation cut")
@pytest.mark.parametrize("flag", CASES)
def test_following_a_line_of_advice_raises_the_score(tmp_path, flag):
    env, settings = CASES[flag]
    before = tc.train(env, out=tmp_path / "before", **settings)
    after = tc.train(env, out=tmp_path / "after", **settings | advised(before, flag))
    # Much of the way from the old score to the best that anything has shown.
    best = max(score(after), *before.baselines.values())
    assert score(after) - score(before) > 0.25 * (best - score(before)) > 0
    assert score(after) > before.baselines["random"]
    assert len(before.advice) <= 3
    assert not any("critic" in line for line in before.advice)


def test_a_solved_pole_gets_none(tmp_path, capsys):
    run = tc.train("trustclip/CartPole-v1", steps=60_000, out=tmp_path)
    assert score(run) > 400
    assert run.advice == []
    assert "verdict: The agent beats random play and the best constant" in capsys.readouterr().out


def test_matching_a_constant_that_is_best_gets_none(tmp_path, capsys):
    run = tc.train(Shop, steps=30_000, out=tmp_path, preset=False)
    assert (score(run), run.baselines["constant"], run.advice) == (80, 80, [])
    assert "there is no more to learn" in capsys.readouterr().out


def test_a_shop_that_never_orders_is_sent_to_a_higher_gamma(tmp_path):
    run = tc.train(Shop, steps=12_000, out=tmp_path, **QUICK, gamma=0.9, n_epochs=4)
    assert score(run) == 0
    assert advised(run, "gamma") == {"gamma": 0.99}


def test_an_idle_battery_is_told_so(tmp_path, capsys):
    run = tc.train(Battery, steps=40_000, out=tmp_path, preset=False)
    said = capsys.readouterr().out
    assert "constant actions (0)" in said
    assert "beats random play, but is no better than the best constant action.\n" in said
    assert "--preset auto" in run.advice[0]
    assert any("learned to do nothing" in line for line in run.advice)
    assert tc.Run(tmp_path).advice == run.advice
