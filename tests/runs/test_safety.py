"""A run survives signals, kills and a full disk, and then equals one that was never stopped."""

import errno
import os
import resource
import shutil
import signal

import psutil
import pytest
from processes import TESTS, TRUSTCLIP, assert_same_run, started, wait_for_rows

import trustclip as tc
from trustclip.cli import main
from trustclip.runs.records.logs import read_metrics

TRAIN = [
    "train",
    "CartPole-v1",
    "--steps",
    "6400",
    "--n-envs",
    "2",
    "--n-epochs",
    "2",
    "--normalize",
]
TRAIN += ["--checkpoint-every", "192", "--eval-every", "3000", "--eval-episodes", "1"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    main.run([*TRAIN, "--out", str(folder)])
    return folder


@pytest.mark.parametrize(
    ("number", "n_rows", "in_workers"),
    [
        (signal.SIGINT, 5, False),
        (signal.SIGTERM, 5, False),
        (signal.SIGINT, 5, True),
        pytest.param(signal.SIGTERM, 5, True, marks=pytest.mark.slow),
        (signal.SIGKILL, 0, False),
        (signal.SIGKILL, 3, False),
        pytest.param(signal.SIGKILL, 20, True, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_resumes_exactly(tmp_path, uninterrupted, number, n_rows, in_workers):
    flags = ["--env-wrapper", "toy_envs:Slow", "--async-envs", in_workers, "--out", tmp_path]
    with started(*TRUSTCLIP, *TRAIN, *flags) as process:
        wait_for_rows(tmp_path, n_rows, process)
        children = psutil.Process(process.pid).children()
        watchdogs = [child for child in children if "watchdog.py" in str(child.cmdline())]
        workers = [child for child in children if child not in watchdogs]
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        output = process.communicate(timeout=60)[0]
    assert (len(workers), len(watchdogs)) == (2 * in_workers, in_workers)
    for group, seconds in (workers, 2), (watchdogs, 3):
        assert all(x.status() == psutil.STATUS_ZOMBIE for x in psutil.wait_procs(group, seconds)[1])
    if number != signal.SIGKILL:
        assert (process.returncode, "Traceback" in output) == (130, False)
        assert f"trustclip resume {tmp_path} --allow-import" in output
        assert tc.PPO.load(tmp_path).steps == read_metrics(tmp_path)["steps"][-1] < 6400
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toy_envs.PAUSE", 0)
        assert main.run(["resume", str(tmp_path), "--allow-import"]) == 0
    assert_same_run(tmp_path, uninterrupted)


def test_a_full_disk_during_a_checkpoint_keeps_the_one_before(tmp_path, uninterrupted, monkeypatch):
    def fail_late(descriptor, fsync=os.fsync):
        saving, logging = (
            (tmp_path / name).exists() for name in (".last.safetensors.partial", "metrics.csv")
        )
        if saving and logging and len(read_metrics(tmp_path)["steps"]) > 7:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_late)
        with pytest.raises(OSError, match=r"No space left on device: .*last\.safetensors"):
            main.run([*TRAIN, "--out", str(tmp_path)])
    assert tc.PPO.load(tmp_path).steps == 6 * 64
    main.run(["resume", str(tmp_path)])
    assert_same_run(tmp_path, uninterrupted)


def test_a_full_disk_in_the_middle_of_a_row_leaves_no_torn_row(tmp_path, uninterrupted):
    flags = ["--env-wrapper", "toy_envs:Slow", "--checkpoint-every", "1e6", "--out", tmp_path]
    with started(*TRUSTCLIP, *TRAIN, *flags) as process:
        wait_for_rows(tmp_path, 2, process)
        process.send_signal(signal.SIGSTOP)
        limit = (tmp_path / "metrics.csv").stat().st_size + 20
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        process.send_signal(signal.SIGCONT)
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, "Traceback" in output) == (1, False)
    assert not (tmp_path / "metrics.csv").read_text().endswith("\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toy_envs.PAUSE", 0)
        main.run(["resume", str(tmp_path), "--allow-import"])
    assert_same_run(tmp_path, uninterrupted)


def test_a_nan_reward_leaves_the_last_checkpoint(tmp_path):
    flags = ["--env-kwargs", "fault=nan", "when=20", "--n-steps", "8", "--checkpoint-every", "8"]
    with pytest.raises(ValueError, match="reward at its step 20"):
        main.run(["train", "toy_envs:Faulty-v0", "--no-preset", *flags, "--out", str(tmp_path)])
    assert tc.PPO.load(tmp_path).steps == 16


def test_resume_without_the_last_checkpoint_changes_nothing(tmp_path, uninterrupted):
    folder = shutil.copytree(uninterrupted, tmp_path / "run")
    (folder / "last.safetensors").unlink()
    before = {path: path.read_bytes() for path in folder.glob("[!.]*")}
    with pytest.raises(ValueError, match="copy it to that name"):
        main.run(["resume", str(folder), "--steps", "1e4"])
    assert {path: path.read_bytes() for path in folder.glob("[!.]*")} == before
    shutil.copy(folder / "best.safetensors", folder / "last.safetensors")
    main.run(["resume", str(folder)])
    assert_same_run(folder, uninterrupted)


def test_divergence_is_named_and_leaves_the_last_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="training diverged"):
        main.run(["train", "Pendulum-v1", "--learning-rate", "1e3", "--out", str(tmp_path)])
    assert tc.PPO.load(tmp_path).steps == read_metrics(tmp_path)["steps"].max(initial=0)


def test_two_processes_cannot_train_one_run(tmp_path):
    with started(*TRUSTCLIP, *TRAIN, "--steps", "1e7", "--out", tmp_path) as process:
        wait_for_rows(tmp_path, 1, process)
        with pytest.raises(ValueError, match="another process is training"):
            main.run(["resume", str(tmp_path)])


def test_a_version_1_run_folder_resumes(tmp_path):
    folder = shutil.copytree(TESTS / "fixtures" / "version1", tmp_path / "run")
    assert main.run(["resume", str(folder)]) == 0
    assert read_metrics(folder)["steps"].tolist() == list(range(128, 1025, 128))
