"""Searches, on envs whose scores are known."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import TRUSTCLIP, started
from scipy import stats
from toy_envs import Faulty, Paid

import trustclip as tc
from trustclip.cli import main
from trustclip.diagnosis.intervals import estimate
from trustclip.errors import UsageError
from trustclip.loop.envs import derived_seed
from trustclip.tuning.space import Range, changed_space, default_space
from trustclip.tuning.study import FINAL, SEARCH, TEST, Job, Study
from trustclip.tuning.verdict import Verdict, choose

BRIEF = {"steps": 64, "jobs": 1, "final_seeds": 1, "test_seeds": 2, "eval_episodes": 2}
SMALL = tc.PPOConfig(n_steps=8, n_epochs=1, net_arch=[4])


def tune(env, out, config=SMALL, **options):
    return tc.tune(env, config, out=out, **BRIEF | options)


def paying(*amounts):
    return {"env_kwargs": [{"pay": pay} for pay in amounts]}


def test_the_winner_trained_again_with_its_trials_seed_gets_that_score_exactly(tmp_path):
    """The study starts from the defaults, and `train` must not mix the env's preset back in."""
    env, study = "trustclip/Pendulum-v1", tmp_path / "study"
    start = ["--no-preset", "--n-steps", "64", "--steps", "1024", "--jobs", "1", "--trials", "4"]
    main.run(["tune", env, *start, "--final-seeds", "1", "--test-seeds", "2", "--out", str(study)])
    trials, winner = Study(study).trials(), Verdict.of(Study(study)).winner
    for trial in trials:
        run = tc.train(
            env, preset=False, n_steps=64, steps=1024, seed=trial.seed, **trial.settings,
            out=tmp_path / str(trial.number),
        )  # fmt: skip
        assert run.agent.evaluate(20).mean_return == trial.score
    again = ["--config", str(study / "best.yml"), "--seed", str(trials[winner].seed)]
    main.run(["train", env, *again, "--out", str(tmp_path / "again")])
    assert tc.Run(tmp_path / "again").agent.evaluate(20).mean_return == trials[winner].score
    assert len({trial.score for trial in trials}) == 4
    assert "n_steps" not in trials[1].settings


@pytest.mark.filterwarnings("ignore:evaluation cut")
def test_trials_cut_their_episodes_where_a_run_would(tmp_path):
    tuned = tune("CartPole-v1", tmp_path, trials=2, eval_max_episode_steps=3)
    assert [trial.score for trial in tuned.trials] == [3, 3]
    assert "eval_max_episode_steps: 3" in (tmp_path / "best.yml").read_text()
    with pytest.raises(UsageError, match="has eval_max_episode_steps=3"):
        tune("CartPole-v1", tmp_path, trials=3)


def test_one_trial_of_three_diverges_and_the_others_finish(tmp_path):
    config = SMALL.replace(learning_rate=1e30, activation="relu", n_epochs=3)
    tuned = tune(
        "trustclip/Pendulum-v1", tmp_path, config, trials=3, space={"learning_rate": [1e-3]}
    )
    assert [trial.state for trial in tuned.trials] == ["failed", "complete", "complete"]
    assert "diverged" in tuned.trials[0].error
    assert tuned.config.learning_rate == 1e-3
    assert tuned.verdict.is_better


def test_if_all_trials_fail_that_is_one_clear_error_and_the_folder_can_be_used_again(tmp_path):
    with pytest.raises(UsageError, match=r"all 3 trials failed, the first with .* infinite reward"):
        tune(Faulty, tmp_path, trials=3, env_kwargs={"fault": "nan"})
    assert not (tmp_path / "best.yml").exists()
    assert [trial.score for trial in tune(Paid, tmp_path, trials=2).trials] == [1, 1]


def test_a_budget_of_64_steps_gives_a_score_even_if_a_rollout_is_longer(tmp_path):
    tuned = tune("trustclip/CartPole-v1", tmp_path, None, trials=7)
    assert all(8 <= trial.score <= 500 for trial in tuned.trials)


@pytest.mark.parametrize("prune", [True, False])
def test_poor_trials_are_pruned_and_cannot_win(tmp_path, prune):
    space = paying(2, 3, 4, -5) | {"n_steps": None}
    tuned = tune(Paid, tmp_path, trials=12, space=space, prune=prune, finalists=1)
    poor = [each for each in tuned.trials[5:] if each.settings["env_kwargs"]["pay"] == -5]
    assert {trial.state for trial in poor} == {"pruned" if prune else "complete"}
    steps = {Study(tmp_path).outcome(Job(trial.number)).steps for trial in poor}
    assert steps == {32 if prune else 64}
    assert tuned.config.env_kwargs == {"pay": 4}


def test_three_trials_and_three_more_are_six_different_ones(tmp_path, capsys):
    first = tune(Paid, tmp_path, trials=3).trials
    with (tmp_path / "journal.log").open("a") as journal:
        journal.write('{"op_code":5,"work')  # as a full disk leaves it
    trials = tune(Paid, tmp_path, trials=6).trials
    assert trials[:3] == first
    assert len({str(trial.settings) for trial in trials}) == len(trials) == 6
    assert "3 of 6 trials have ended already" in capsys.readouterr().out
    for change, words in [
        ({"steps": 128}, "has n_timesteps=64"),
        ({"seed": 1}, "has seed=0"),
        ({"space": {"vf_coef": [0.1, 1]}}, "does not search vf_coef"),
        ({"space": {"n_epochs": None}}, "searches n_epochs in"),
    ]:
        with pytest.raises(UsageError, match=words):
            tune(Paid, tmp_path, **change)


class Lucky(Paid):
    """If `lucky`, it pays 10 in trials and for the first seed of the finals, and otherwise 0."""

    def __init__(self, lucky=False, seeds=()):
        super().__init__(0 if lucky else 6)
        self.lucky, self.seeds = lucky, seeds

    def reset(self, *, seed=None, options=None):
        self.pay = 10 if self.lucky and seed in self.seeds else self.pay
        return super().reset(seed=seed)


def test_6_6_6_beats_10_0_0(tmp_path):
    seeds = [derived_seed(0), derived_seed(Job(0, FINAL, 0).seed(0))]  # of their evaluations
    config, space = SMALL.replace(env_kwargs={"lucky": True}), {"env_kwargs": [{"lucky": False}]}
    tuned = tune(
        lambda lucky: Lucky(lucky, seeds), tmp_path, config, space=space, trials=2, final_seeds=3
    )
    assert [trial.score for trial in tuned.trials] == [10, 6]
    assert tuned.verdict == Verdict(1, {0: [10, 0, 0], 1: [6, 6, 6]}, [6, 6], [0, 0])
    assert tuned.config.env_kwargs == {"lucky": False}


def test_no_stage_reuses_anothers_seeds():
    jobs = [
        Job(n if stage == SEARCH else 0, stage, n)
        for stage in (SEARCH, FINAL, TEST)
        for n in range(50)
    ]
    assert len({job.seed(study_seed) for job in jobs for study_seed in (0, 1)}) == 300


def test_a_winner_that_is_no_better_is_said_to_be(tmp_path, capsys):
    assert tune(Paid, tmp_path, trials=3).config == SMALL.replace()
    assert "no trial is better than the starting config" in capsys.readouterr().out
    assert "no better" in Verdict(1, {}, [5, 9, 1], [4, 4, 4]).sentences()[-1]
    assert "is better" in Verdict(1, {}, [11, 21.1, 31], [10, 20, 30]).sentences()[-1]
    assert not Verdict(1, {}, [9, 9, None], [1, 1, 1]).is_better
    assert choose({0: [1, 1], 1: [9, None]}) == 0


@pytest.mark.parametrize("n", [2, 3, 5, 40])
def test_the_interval_is_students(n):
    scores = np.random.default_rng(n).normal(3, 2, n)
    expected = stats.t.interval(0.95, n - 1, scores.mean(), stats.sem(scores))
    np.testing.assert_allclose(estimate([*scores, None])[1:], expected, rtol=1e-5)


def test_a_space_file_adds_replaces_and_removes(tmp_path):
    (path := tmp_path / "space.yml").write_text(
        "learning_rate: {low: 1e-5, high: 2e-5, log: yes}\nn_epochs: {low: 2, high: 3}\n"
        "net_arch: [[3], [5, 5]]\ngamma:\nnormalize: [true]\n"
    )
    config = SMALL.replace(learning_rate="lin_0.1")
    for trial in tune(Paid, tmp_path / "study", config, space=path, trials=4).trials[1:]:
        assert 1e-5 <= float(trial.settings["learning_rate"].removeprefix("lin_")) <= 2e-5
        assert (trial.settings["n_epochs"], type(trial.settings["n_epochs"])) in [
            (2, int),
            (3, int),
        ]
        assert trial.settings["net_arch"] in ([3], [5, 5])
        assert not trial.settings.keys() & {"gamma", "norm_obs", "norm_reward"}
    path.write_text("policy: [mlp, 'networks:small']")
    with pytest.raises(UsageError, match="asks to import networks"):
        tune(Paid, tmp_path / "other", space=path)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ({"gama": [0.9]}, "the nearest is 'gamma'"),
        ({"gamma": 0.9}, "gamma must be a list of choices, or a range"),
        ({"gamma": (0.9, 0.99)}, "gamma must be a list of choices, or a range"),
        ({"gamma": []}, "from 1 to"),
        ({"gamma": [0.9, 2]}, "gamma: .* not 2"),
        ({"gamma": {"low": 0.9, "high": 1.5}}, "gamma: .* not 1.5"),
        ({"gamma": {"min": 0.9, "high": 1}}, "low: Field required"),
        ({"gamma": {"low": 0.9, "high": 0.8}}, "low <= high"),
        ({"ent_coef": {"low": 0, "high": 0.1, "log": True}}, "low above 0"),
        ({"gamma": {"low": 0.8, "high": 0.9, "linear": True}}, "cannot be linear"),
        ({"normalize": {"low": 0, "high": 1}}, "takes a list of choices"),
        ({"learning_rate": [lambda _: 0.1]}, "values that a file can hold"),
        ({"gamma": None}, "is empty"),
    ],
)
def test_a_bad_space_is_refused_by_name(space, words):
    with pytest.raises(UsageError, match=words):
        changed_space({"gamma": Range(low=0, high=1)}, space, SMALL)


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "LunarLander-v3", "Acrobot-v1", "ALE/Pong-v5", "robot"]
)
def test_the_default_space_holds_a_presets_own_choices(env):
    preset = tc.PPOConfig.preset(env)
    space = default_space(preset, 100_000, True)
    for name in space.keys() - {"learning_rate", "norm_obs", "norm_reward"}:
        assert space[name].position(preset.stored()[name]) is not None
        preset.replace(**{name: space[name].setting(0)})


def test_exploration_is_searched_as_fits_the_actions(tmp_path):
    def searched(env, name, **options):
        return tune(env, tmp_path / name, **{"trials": 2} | options).trials[-1].settings.keys()

    both = {"ent_coef", "log_std_init"}
    assert searched(Paid, "choices") & both == {"ent_coef"}
    assert searched("trustclip/Pendulum-v1", "reals", log_std_init=-1) & both == set()
    assert searched("trustclip/Pendulum-v1", "free") & both == {"log_std_init"}
    assert Study(tmp_path / "free").space["log_std_init"] == [-2, -1, 0, 1]
    assert "explore_first" not in Study(tmp_path / "free").space
    searched("trustclip/Pendulum-v1", "bonus", normalize=True, preset="auto")
    assert Study(tmp_path / "bonus").space["explore_first"] == [0, 0.15]
    # Earlier releases searched this for real actions too, and their studies go on with it.
    earlier = {"ent_coef": [0, 0.001, 0.01, 0.03], "log_std_init": None}
    searched("trustclip/Pendulum-v1", "stored", space=earlier)
    assert searched("trustclip/Pendulum-v1", "stored", trials=3) & both == {"ent_coef"}


def test_what_cannot_be_tuned_is_refused_before_anything_is_written(tmp_path):
    for env, options, words in [
        (Paid(), {}, "cannot share a ready env"),
        (Paid, {"eval_episodes": 0}, "eval_episodes must be above 0"),
        (Paid, {"target_return": 3}, "does not apply to tuning"),
        (Paid, {"trials": 10**9}, "trials must be at most"),
        ("CartPole-v99", {}, "v99"),
    ]:
        with pytest.raises(UsageError, match=words):
            tune(env, tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()
    (tmp_path / "best.yml").write_text("mine")
    with pytest.raises(UsageError, match="holds other work"):
        tune(Paid, tmp_path)
    assert (tmp_path / "best.yml").read_text() == "mine"


def test_two_processes_share_a_study_and_one_takes_over_when_the_other_is_killed(tmp_path):
    flags = ["--steps", "64", "--n-steps", "8", "--trials", "4", "--jobs", "1", "--test-seeds", "2"]
    command = ["tune", "toy_envs:Stalling-v0", *flags, "--final-seeds", "1", "--out", tmp_path]
    stall_seed = str(derived_seed(Job(1).seed(0), 0, 0))
    with started(*TRUSTCLIP, *command, STALL_AT_SEED=stall_seed) as first:
        assert "stalling\n" in first.stdout
        drawn = Study(tmp_path).trials()[1].settings
        with ThreadPoolExecutor() as pool:
            second = pool.submit(main.run, list(map(str, command)))
            try:
                while not (second.done() or Study(tmp_path).outcome(Job(3))):
                    time.sleep(0.05)
                states = [trial.state for trial in Study(tmp_path).trials()]
            finally:
                first.kill()
    assert states == ["complete", "running", "complete", "complete"]
    assert second.result() == 0
    assert Study(tmp_path).trials()[1][1:] == ("complete", Job(1).seed(0), drawn, 1, None)


@pytest.mark.slow
def test_ctrl_c_stops_every_worker_quietly_and_fails_no_trial(tmp_path):
    flags = ["--steps", "8000", "--trials", "40", "--jobs", "2", "--out", tmp_path]
    with started(*TRUSTCLIP, "tune", "trustclip/Pendulum-v1", *flags) as search:
        assert any(line.startswith("trial ") for line in search.stdout)
        os.killpg(search.pid, signal.SIGINT)
        said = search.stdout.read().splitlines()  # it ends once no worker holds the pipe
        assert search.wait() == 130
    assert [line.split(";")[0] for line in said if not line.startswith("trial ")] == ["stopped"]
    states = {trial.state for trial in Study(tmp_path).trials()}
    assert "complete" in states
    assert "failed" not in states


def test_a_trial_whose_process_dies_is_recorded_as_failed(tmp_path, monkeypatch):
    """`test_seeds.py` has `as_finished` meet a real death."""

    def as_finished(task, jobs, _):
        return ((job, ChildProcessError("died") if job == Job(1) else task(job)) for job in jobs)

    monkeypatch.setattr("trustclip.tuning.stages.as_finished", as_finished)
    assert [trial.error for trial in tune(Paid, tmp_path, trials=3).trials] == [None, "died", None]
