"""Baselines play the closing evaluation's episodes, cheaply, and harm no run."""

import runpy
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from processes import assert_same_run
from toy_envs import Counter, Masked
from toy_games import Nim
from toy_tasks import Cues, Dial

import trustclip as tc
from trustclip.agent.evaluation import Evaluation
from trustclip.diagnosis.verdict import Standing, Verdict
from trustclip.envs.stepping.batch import Episode
from trustclip.errors import UsageError

TASKS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/tasks/everyday.py"))
CHEAP = {"preset": False, "n_envs": 4, "n_steps": 256, "batch_size": 1024, "n_epochs": 1}
UNIT = spaces.Box(0, 1, (1,))


def train(env, out, steps=4096, **settings):
    return tc.train(env, steps=steps, out=out, **CHEAP | settings)


def score(run):
    return run.metrics["eval_return"][-1]


@pytest.mark.parametrize("n_envs", [1, 3, 32])
def test_the_agent_as_a_rule_scores_what_the_agent_does(tmp_path, n_envs):
    env = partial(Dial, spaces.Box(0, 50, (2,)), best=7, luck=100)
    run = train(env, tmp_path, steps=1, n_envs=n_envs, n_steps=32)
    run.resume(env, baselines={"twin": run.agent.predict})
    assert tc.Run(tmp_path).baselines["twin"] == pytest.approx(score(run), rel=1e-6)
    assert run.agent.evaluate(20, seed=1).mean_return != pytest.approx(score(run), rel=1e-3)


@pytest.mark.parametrize(
    ("space", "best", "slack"),
    [
        (spaces.Discrete(5, start=-1), 2, 0),
        (spaces.Discrete(101), 37, 0),
        (spaces.MultiBinary(3), [1, 0, 1], 0),
        (spaces.MultiDiscrete([3, 4]), [2, 1], 0),
        (spaces.Box(-2, 2, (1,)), 2, 0),
        (spaces.Box(100, 200, (1,)), 170, 0.5),
        (spaces.Box(0, np.inf, (1,)), 30, 1),
        (spaces.Box(-np.inf, np.inf, (1,)), -12, 1),
        (spaces.Dict(a=spaces.Discrete(3), b=UNIT), [1, 0.3], 0.02),
    ],
)
def test_the_best_constant_is_found(tmp_path, space, best, slack):
    run = train(partial(Dial, space, best), tmp_path, steps=16_384, eval_episodes=4)
    assert -20 * slack <= run.baselines["constant"] <= 0
    assert run.baselines["random"] < run.baselines["constant"]


def test_the_constant_is_chosen_through_the_luck_of_episodes(tmp_path, capsys):
    train(partial(Dial, spaces.Discrete(8), best=5, luck=1000), tmp_path)
    assert "the best of 8 constant actions (5)" in capsys.readouterr().out


def test_the_inventorys_constant_is_its_demand(tmp_path):
    train(TASKS["Inventory"], tmp_path, steps=40_000)
    verdict = Verdict.model_validate_json((tmp_path / "verdict.json").read_text())
    assert float(verdict.standings["constant"].action) == pytest.approx(30, abs=1.5)


def test_random_play_is_uniform_in_the_envs_units(tmp_path):
    run = train(partial(Dial, spaces.Box(100, 200, (1,)), best=100), tmp_path, steps=16_384)
    assert run.baselines["random"] == pytest.approx(-20 * 50, abs=3 * 20 * 29 / 400**0.5)


def test_a_rules_action_reaches_the_env_exactly(tmp_path):
    env = partial(Dial, spaces.Box(0, 100, (1,)), best=1)
    assert train(env, tmp_path, steps=1, baselines={"one": lambda _: [1]}).baselines["one"] == 0


def test_baselines_obey_masks(tmp_path, capsys):
    run = train(lambda: Masked(Cues()), tmp_path, baselines={"blind": lambda _: 0})
    assert [*run.baselines] == ["random", "constant"]  # the wrapper fails on an illegal action
    assert "left out: blind (UsageError: the rule chose an action that" in capsys.readouterr().out


def test_a_rule_is_not_shown_the_end_of_an_episode(tmp_path):
    lengths, seen = iter(range(3, 100)), []
    rule = {"rule": lambda observation: seen.append(observation[0]) or 0}
    run = train(lambda: Counter(next(lengths)), tmp_path, steps=1, eval_episodes=4, baselines=rule)
    assert len(seen) == 4 * run.baselines["rule"]


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: 9, "is not in Discrete(4)"),
        (lambda _: None, "not a number"),
    ],
)
def test_a_broken_rule_loses_nothing_else(tmp_path, capsys, rule, said):
    run = train(Cues, tmp_path, steps=1, baselines={"broken": rule, "sound": np.argmax})
    (line,) = (each for each in capsys.readouterr().out.splitlines() if "left out: broken" in each)
    assert said in line
    assert run.baselines["sound"] == 20
    assert "broken" not in run.baselines
    assert tc.PPO.load(tmp_path).steps == 1024


@pytest.mark.parametrize("given", [np.argmax, {"rule": 3}, {"random": np.argmax}, {1: np.argmax}])
def test_bad_baselines_are_refused_before_training(tmp_path, given):
    with pytest.raises(UsageError, match="baseline"):
        train(Cues, tmp_path, baselines=given)
    assert not any(tmp_path.iterdir())


def test_ctrl_c_drops_only_the_baselines(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(Cues, tmp_path, baselines={"rule": lambda _: signal.raise_signal(signal.SIGINT)})
    assert tc.Run(tmp_path).baselines == {}
    assert tc.Run(tmp_path).resume(Cues, baselines={"rule": np.argmax}).baselines["rule"] == 20


class Counted(gym.Wrapper):
    def __init__(self, env, steps):
        super().__init__(env)
        self.steps = steps

    def step(self, action):
        self.steps.append(action)
        return self.env.step(action)


@pytest.mark.parametrize(("steps", "share"), [(2048, 0), (4096, 0.1), (20_480, 0.1)])
def test_the_cost_is_a_share_of_the_runs_steps(tmp_path, steps, share):
    taken = []
    run = train(lambda: Counted(Dial(UNIT, 0.3), taken), tmp_path, steps=steps)
    assert len(taken) - steps - 400 <= share * steps + 200 * bool(share)
    assert len(run.baselines) == 2 * bool(share)


class Locked(Cues):
    """It ends at the 20th right answer in a row, which only a learner gives."""

    def start(self):
        self.streak = 0

    def step(self, action):
        self.streak = (self.streak + 1) * (is_right := action == self.cue)
        return np.float32(self.look()), float(is_right), bool(self.streak == 20), False, {}


def test_an_env_that_no_baseline_ends_costs_no_more(tmp_path, capsys):
    taken = []
    run = train(Cues, tmp_path, steps=4096, batch_size=64, learning_rate=0.01, n_epochs=4)
    rules = {"stuck": lambda _: 0}
    run.resume(Cues, eval_env=lambda: Counted(Locked(), taken), baselines=rules)
    assert run.baselines == {}
    assert len(taken) <= 400 + (410 + 200) + 10 * 400
    assert capsys.readouterr().out.count("more steps are needed than this run can spare") == 3


def test_no_evaluation_means_no_baselines(tmp_path):
    taken = []
    run = train(
        lambda: Counted(Cues(), taken), tmp_path, eval_episodes=0, baselines={"rule": np.argmax}
    )
    assert (run.baselines, run.advice, len(taken)) == ({}, [], 4096)


@pytest.mark.parametrize("is_ready", [False, True])
def test_baselines_change_no_bit_of_a_resumed_run(tmp_path, is_ready):
    def env():
        return gym.make("CartPole-v1") if is_ready else "CartPole-v1"

    rule = {"rule": lambda _: np.random.randint(2)}  # noqa: NPY002
    half = train(own := env(), tmp_path / "half", steps=1024, n_envs=1, baselines=rule)
    assert [*half.baselines] == ["random", "constant", "rule"]
    half.resume(own, steps=2048)
    assert half.baselines == {}  # they were about the earlier agent
    whole = train(env(), tmp_path / "whole", steps=2048, n_envs=1, eval_every=1024)
    assert_same_run(half.folder, whole.folder)


def test_a_finished_run_keeps_its_verdict(tmp_path):
    run = train(Cues, tmp_path, baselines={"rule": np.argmax})
    before = run.baselines
    assert run.resume(Cues).baselines == before
    (tmp_path / "verdict.json").write_text("{")
    with pytest.raises(UsageError, match="is damaged"):
        run.baselines  # noqa: B018


def test_a_run_that_training_scores_says_that_it_has_none(tmp_path, capsys):
    run = train(Cues(), tmp_path, n_envs=1, eval_every=2048)
    assert run.resume(Cues(), baselines={"rule": np.argmax}).baselines == {}
    assert capsys.readouterr().out.count("all baselines (this run plays no evaluations)") == 2


def test_a_contest_has_only_random_play(tmp_path, capsys):
    run = train(Nim, tmp_path, baselines={"rule": lambda _: 0})
    assert [*run.baselines] == ["random"]
    assert "a rule needs an env of one agent" in capsys.readouterr().out


def test_seeds_share_their_lines(tmp_path, capsys):
    frozen = {"learning_rate": 1e-9, "seeds": range(2), "jobs": 1}
    run = train(Cues, tmp_path, baselines={"rule": np.argmax}, **frozen)
    assert run.baselines["rule"] == tc.Run(tmp_path / "seed-1").baselines["rule"] == 20
    assert capsys.readouterr().out.count(f"advice for 2 of 2 seeds: {run.advice[0]}") == 1


def played(returns):
    return Evaluation.of([Episode(at, float(each), 1, {}) for at, each in enumerate(returns)])


LUCK = np.array([0, 900, 300, 100, 700, 500])


@pytest.mark.parametrize(
    ("gains", "said"),
    [
        ([9, 11, 10, 9, 11, 10], "beats rule"),  # the means alone would be lost in the luck
        ([300, -200, 250, -100, 0, 50], "is ahead of rule by no more than chance could give"),
        ([-300, 200, -250, 100, 0, -50], "is no better than rule"),
        ([0, 0, 0, 0, 0, 0], "is no better than rule"),
        ([-9, -11, np.nan, -9, -11, -10], "is worse than rule"),
    ],
)
def test_the_verdict_rests_on_the_paired_differences(gains, said):
    standing = Standing.of(played(LUCK + gains), played(LUCK[:5]))
    assert standing.gain == pytest.approx(np.nanmean(gains[:5]))
    assert Verdict(standings={"rule": standing}).sentence == f"The agent {said}."
