"""Another program holds a run's files open. Elsewhere than on Windows, its refusals are faked."""

import contextlib
import csv
import os
import sys
import time
import warnings
from pathlib import Path

import pytest
from processes import assert_same_run

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint

CONFIG = tc.PPOConfig(n_envs=2, n_steps=16, n_epochs=2)
SETTINGS = {"eval_every": 64, "eval_episodes": 1, "checkpoint_every": 1, "keep_checkpoints": 2}
FILES = "metrics.csv", "last.safetensors", "best.safetensors", "good.safetensors"


@contextlib.contextmanager
def held_on_windows(paths, allows_writing):
    import _winapi

    sharing = 3 if allows_writing else 1  # Python's `open` shares writing too, a spreadsheet not
    with contextlib.ExitStack() as stack:
        for path in paths:
            how = _winapi.GENERIC_READ, sharing, 0, _winapi.OPEN_EXISTING, 0, 0
            stack.callback(_winapi.CloseHandle, _winapi.CreateFile(str(path), *how))
        yield


@contextlib.contextmanager
def held_as_on_windows(paths, allows_writing):
    def refusing(function, is_refused):
        def call(*arguments, **options):
            if is_refused(*arguments):
                raise PermissionError(13, "Access is denied")
            return function(*arguments, **options)

        return call

    def would_write(path, mode="r", *_):
        return path in paths and mode not in ("r", "rb") and not allows_writing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", refusing(os.replace, lambda _, target: target in paths))
        patch.setattr(Path, "unlink", refusing(Path.unlink, lambda path: path in paths))
        patch.setattr(Path, "open", refusing(Path.open, would_write))
        yield


held = held_on_windows if sys.platform == "win32" else held_as_on_windows


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


class LateName(tc.Callback):
    def on_iteration(self, training):
        if training.agent.steps > 128:
            training.log("late", training.agent.steps)


def train(folder, steps):
    return tc.train("CartPole-v1", CONFIG, steps=steps, out=folder, callback=LateName(), **SETTINGS)


def resume(folder):
    return tc.Run(folder).resume(steps=256, callback=LateName())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), 256).folder


def assert_all_is_in_place(folder, whole):
    assert not list(folder.glob("*.pending"))
    assert_same_run(folder, whole)
    with (folder / "metrics.csv").open() as file:
        assert [row["late"] for row in csv.DictReader(file)][3:] == ["", "160", "192", "224", "256"]
    for name in FILES[1:]:
        steps = [read_checkpoint(each / name)["progress"]["steps"] for each in (folder, whole)]
        assert steps[0] == steps[1]


def test_files_that_a_reader_holds_are_written_all_the_same(tmp_path, whole):
    train(tmp_path, 64)
    paths = [*(tmp_path / name for name in FILES), *tmp_path.glob("checkpoints/*")]
    with held(paths, allows_writing=True), warnings.catch_warnings(action="error"):
        resume(tmp_path)
        assert_all_is_in_place(tmp_path, whole)


@pytest.fixture
def under_a_spreadsheet(tmp_path):
    """A run that was resumed, and has ended, while none of its files could be written."""
    folder = train(tmp_path / "run", 64).folder
    before = {folder / name: (folder / name).read_bytes() for name in FILES}
    with held(before, allows_writing=False), pytest.warns(match="held") as said:
        resume(folder)
    assert {path: path.read_bytes() for path in before} == before
    for name in FILES[:2]:
        assert any(f"is in {name}.pending" in str(each.message) for each in said)
    return folder


@pytest.mark.filterwarnings("ignore:another program held")
def test_what_cannot_be_written_is_read_from_beside_and_a_resume_moves_it(
    under_a_spreadsheet, whole
):
    assert tc.PPO.load(under_a_spreadsheet).steps == 256
    assert_same_run(under_a_spreadsheet, whole)
    assert tc.PPO.load(under_a_spreadsheet / "checkpoints/step-256.safetensors").steps == 256
    resume(under_a_spreadsheet)
    assert_all_is_in_place(under_a_spreadsheet, whole)


@pytest.mark.filterwarnings("ignore:another program held")
def test_a_run_trains_on_from_what_is_pending(under_a_spreadsheet, tmp_path):
    tc.Run(under_a_spreadsheet).resume(steps=320, callback=LateName())
    assert not list(under_a_spreadsheet.glob("*.pending"))
    assert_same_run(under_a_spreadsheet, train(tmp_path / "whole", 320).folder)


def test_a_new_run_takes_nothing_that_an_earlier_one_left_pending(under_a_spreadsheet):
    for name in (*FILES, "config.yml"):
        (under_a_spreadsheet / name).unlink()
    (under_a_spreadsheet / "best.safetensors.pending").write_bytes(b"of the earlier run")
    tc.train("CartPole-v1", CONFIG, steps=32, eval_episodes=0, out=under_a_spreadsheet)
    assert not list(under_a_spreadsheet.glob("best*"))


@pytest.mark.filterwarnings("ignore:another program held")
def test_files_that_are_let_go_during_the_run_end_in_place(tmp_path, whole):
    train(tmp_path, 64)
    with contextlib.ExitStack() as holding:
        holding.enter_context(held([tmp_path / name for name in FILES], allows_writing=False))
        callbacks = [LateName(), lambda metrics: holding.close() if metrics.steps == 224 else None]
        tc.Run(tmp_path).resume(steps=256, callback=callbacks)
    assert_all_is_in_place(tmp_path, whole)
