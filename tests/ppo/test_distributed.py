"""Two ranks under torchrun, on the loopback address."""

import importlib.util
import signal

import psutil
import pytest
from language_models import hugging_face
from processes import LOOPBACK, TESTS, assert_same_run, output_of, started, torchrun, wait_for_rows

import trustclip as tc


def test_ranks_stay_identical_and_equal_one_process_on_the_joined_batch(tmp_path):
    assert (
        output_of(*torchrun(), TESTS / "helpers" / "two_ranks.py", tmp_path, **LOOPBACK).count(
            "of 2 agrees"
        )
        == 2
    )


@pytest.mark.slow
def test_a_hugging_face_model_and_our_grpo_trainer_on_two_ranks(tmp_path):
    pytest.importorskip("trl")
    hugging_face("gemma2").save_pretrained(tmp_path / "gemma2")
    script = TESTS / "helpers" / "two_ranks_of_a_model.py"
    output = output_of(*torchrun(), script, "hugging_face", tmp_path, **LOOPBACK)
    print(output)
    assert output.count("agrees") == 2


@pytest.mark.slow
def test_a_language_models_loss_under_ddp_fsdp2_and_a_split_vocabulary():
    script = TESTS / "helpers" / "two_ranks_of_a_model.py"
    backends = ["cpu", "plain", *["cuda"] * bool(importlib.util.find_spec("triton"))]
    output = output_of(*torchrun(), script, *backends, TRITON_INTERPRET="1", **LOOPBACK)
    print(output)
    assert output.count("agrees") == 2


@pytest.mark.slow
def test_a_signalled_or_killed_rank_loses_no_iteration_and_resumes_exactly(tmp_path):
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
        "512",  # the fifth iteration is then past a checkpoint
        "--eval-episodes",
        "1",
        "--env-wrapper",
        "toy_envs:Slow",
    ]
    output = output_of(*torchrun(), *train, "--out", tmp_path / "whole", **LOOPBACK)
    assert output.count("finished at 3,840 steps") == 1

    def end_rank_1(number, folder):
        with started(*torchrun(), *train, "--out", folder, **LOOPBACK) as job:
            wait_for_rows(folder, 5, job)
            ranks = {
                each.environ().get("RANK"): each for each in psutil.Process(job.pid).children()
            }
            ranks["1"].send_signal(number)
            job.communicate(timeout=25)  # torchrun would wait 30 s for a rank that hangs
        assert job.returncode != 0
        assert 0 < tc.PPO.load(folder).steps == tc.Run(folder).metrics["steps"][-1] < 3840

    for number in signal.SIGKILL, signal.SIGTERM:
        end_rank_1(number, folder := tmp_path / number.name)
        output_of(*torchrun(), "-m", "trustclip", "resume", folder, "--allow-import", **LOOPBACK)
        assert_same_run(folder, tmp_path / "whole")
