"""A run keeps its folder, though its env changes directory or another job starts with it."""

import os
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Reaching

import trustclip as tc
from trustclip.cli import main
from trustclip.report import write_report, write_video

TINY = {"steps": 16, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "eval_episodes": 1}
SEARCH = {"trials": 1, "final_seeds": 1, "test_seeds": 2, "jobs": 1}
WANDERING = "test_folders:Wandering-v0"


class Wandering(Reaching):
    """Goes to the simulator's folder in the method that `when` names."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, to, when, render_mode=None):
        super().__init__()
        self.to, self.when, self.render_mode = to, when, render_mode
        self._wander("__init__")

    def _wander(self, method):
        if method == self.when:
            os.chdir(self.to)

    def step(self, action):
        self._wander("step")
        return super().step(action)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


gym.register("Wandering-v0", Wandering, disable_env_checker=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    return home


@pytest.fixture(params=["__init__", "step"])
def settings(request, tmp_path, home):
    """Those of an env that wanders. Nothing may be written where it goes."""
    (simulator := tmp_path / "simulator").mkdir()
    yield TINY | {"env_kwargs": {"to": str(simulator), "when": request.param}}
    assert not any(simulator.iterdir())


@pytest.mark.parametrize("more", [{"out": "a"}, {}, {"out": "a", "preset": "auto"}])
def test_a_run_keeps_its_folder_when_the_env_changes_directory(home, settings, more):
    run = tc.train(WANDERING, **settings | more | {"steps": 56, "n_envs": 1})
    assert Path.cwd() != home
    assert run.folder == home / more.get("out", "runs/test_folders-Wandering-v0-1")
    assert run.resume(steps=80).metrics["steps"][-1] == tc.PPO.load(run).steps == 80


def test_so_do_seeds_and_a_run_that_starts_from_another(home, settings):
    tc.train(WANDERING, out="a", seeds=[0, 1], jobs=1, preset=False, **settings)
    os.chdir(home)
    tc.Run("a", allow_import=True).resume(steps=24, jobs=1)
    os.chdir(home)
    tc.train(start_from="a/seed-1", out="b", steps=8, allow_import=True)
    assert [tc.PPO.load(home / each).steps for each in ("a/seed-0", "a/seed-1", "b")] == [24, 24, 8]


def test_so_does_a_study(home, settings):
    Path("space.yml").write_text("gamma: [0.5, 0.6]")
    tuned = tc.tune(WANDERING, out="study", space="space.yml", **settings, **SEARCH)
    assert tuned.folder == home / "study"
    assert (home / "study/best.yml").exists()


def test_videos_are_written_where_they_were_asked_for(home, settings):
    tc.train(WANDERING, out="a", **settings)
    os.chdir(home)
    assert write_video("a", "b.gif", allow_import=True) == home / "b.gif"
    os.chdir(home)
    main.run(["video", "a", "--out", "c.gif", "--allow-import"])
    assert (home / "b.gif").read_bytes() == (home / "c.gif").read_bytes()


def test_so_is_a_report_on_two_runs(home, tmp_path):
    for out, gamma in ("a", 0.9), ("b", 0.8):
        os.chdir(home)
        kwargs = {"to": str(tmp_path), "when": "step"}
        tc.train(WANDERING, out=out, gamma=gamma, env_kwargs=kwargs, **TINY)
    os.chdir(home)
    assert write_report(["a", "b"], allow_import=True) == home / "a/report.html"
    assert (home / "a/report.html").read_text().count("data:image/webp") == 2


class Tidy(Reaching):
    """Works in a temporary folder, and deletes it without leaving it."""

    def __init__(self, parent):
        super().__init__()
        os.chdir(folder := tempfile.mkdtemp(dir=parent))
        self.close = lambda: shutil.rmtree(folder, ignore_errors=True)


def test_a_run_outlasts_the_working_directory(home, tmp_path):
    run = tc.train(lambda: Tidy(tmp_path), out="a", preset=False, **TINY)
    assert (run.folder, run.metrics["steps"][-1]) == (home / "a", 16)


@pytest.mark.parametrize(
    ("start", "more"), [(tc.train, {}), (tc.train, {"seeds": [0], "jobs": 1}), (tc.tune, SEARCH)]
)
def test_jobs_that_start_together_get_a_folder_each(home, monkeypatch, start, more):
    """The second starts at the last moment before the first writes to its folder."""
    waiting, jobs, mkdir = [True], [], Path.mkdir

    def overtaken(path, *arguments, **options):
        if "Reaching" in str(path) and waiting:
            waiting.clear()
            jobs.append(start(Reaching, **TINY, **more))
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", overtaken)
    jobs.append(start(Reaching, **TINY, **more))
    assert [job.folder.name[-2:] for job in jobs] == ["-1", "-2"]


def test_a_job_that_cannot_start_gives_its_number_back(home):
    with pytest.raises(ValueError, match="eval_opponent"):
        tc.train(Reaching, eval_opponent="random", **TINY)
    assert tc.train(Reaching, **TINY).folder == Path("runs/Reaching-1")
