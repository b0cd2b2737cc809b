"""Two ranks under torchrun, on the loopback address."""

import socket
import sys

import psutil
from processes import TESTS, assert_same_run, output_of, started, wait_for_rows

import trustclip as tc

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting]


def test_ranks_stay_identical_and_equal_one_process_on_the_joined_batch():
    assert output_of(*torchrun(), TESTS / "two_ranks.py", **LOOPBACK).count("of 2 agrees") == 2


def test_killing_a_rank_ends_the_job_which_then_resumes_exactly(tmp_path):
    train = [
        "-m",
        "trustclip",
        "train",
        "CartPole-v1",
        "--steps",
        "3840",
        "--n-envs",
        "2",
        "--n-epochs",
        "2",
    ]
    train += [
        "--normalize",
        "--checkpoint-every",
        "256",
        "--eval-episodes",
        "1",
        "--env-wrapper",
        "toy_envs:Slow",
    ]
    output = output_of(*torchrun(), *train, "--out", tmp_path / "whole", **LOOPBACK)
    assert output.count("finished at 3,840 steps") == 1

    with started(*torchrun(), *train, "--out", tmp_path / "killed", **LOOPBACK) as job:
        wait_for_rows(tmp_path / "killed", 5, job)
        next(
            each for each in psutil.Process(job.pid).children() if each.environ().get("RANK") == "1"
        ).kill()
        job.communicate(timeout=25)  # torchrun would wait 30 s for a rank that hangs
    assert job.returncode != 0
    assert 0 < tc.PPO.load(tmp_path / "killed").steps < 3840
    output_of(
        *torchrun(), "-m", "trustclip", "resume", tmp_path / "killed", "--allow-import", **LOOPBACK
    )
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
