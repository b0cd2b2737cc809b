"""Seeds, trials and ranks: no process is left behind, and no failure is repeated."""

import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from processes import LOOPBACK, TRUSTCLIP, output_of, started, torchrun
from toy_envs import Counter

import trustclip as tc
from trustclip.ppo.ranks import TorchRanks


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "sign"),
    [(["train", "--seeds", "0"], "seed-0/last.safetensors"), (["tune"], ".locks/1-search-0")],
    ids=["seeds, with an idle worker", "tune"],
)
def test_no_child_outlives_a_kill(tmp_path, command, sign):
    flags = ["trustclip/CartPole-v1", "--steps", "1e9", "--jobs", "2", "--out", tmp_path]
    with started(*TRUSTCLIP, *command, *flags) as process:
        deadline = time.monotonic() + 120
        while not (tmp_path / sign).exists():
            assert (process.poll(), time.monotonic() < deadline) == (None, True)
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        deadline = time.monotonic() + 10
        while (left := [*filter(is_alive, children)]) and time.monotonic() < deadline:
            time.sleep(0.05)
        for child in left:
            child.kill()
    assert (len(children) >= 2, left) == (True, [])
    if command[0] == "train":
        tc.Run(tmp_path).resume(steps=256, jobs=1)
        assert tc.PPO.load(tmp_path / "seed-0").steps >= 256


def fragile(works=True):
    if not works:
        raise OSError("no such level")
    return Counter()


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_search_learns_to_avoid_a_choice_that_always_fails(tmp_path, seed):
    fixed = {"n_steps": 8, "n_epochs": 1, "net_arch": [2], "eval_episodes": 1, "seed": seed}
    # With nothing else to vary, an untried choice looks the most promising.
    fixed |= {"batch_size": 8, "gamma": 0.9, "gae_lambda": 0.9, "learning_rate": 1e-3}
    fixed |= {"clip_range": 0.2, "ent_coef": 0.0, "norm_obs": False, "norm_reward": False}
    fixed["preset"] = False
    space = {"env_kwargs": [{"works": True}, {"works": False}]}
    counts = {"trials": 30, "finalists": 1, "final_seeds": 1, "test_seeds": 2, "jobs": 1}
    tuned = tc.tune(fragile, steps=8, space=space, prune=False, out=tmp_path, **counts, **fixed)
    states = [trial.state for trial in tuned.trials]
    assert "failed" in states[:10]
    assert states[10:].count("failed") <= 4  # drawing at random would give 10


@pytest.mark.filterwarnings("error:the weights blew up")
def test_a_search_may_try_a_rate_that_blows_up_without_a_warning(tmp_path):
    counts = {"trials": 2, "finalists": 1, "final_seeds": 1, "test_seeds": 2, "jobs": 1}
    settings = {"steps": 256, "eval_episodes": 1, "space": {"learning_rate": [1.0]}}
    tuned = tc.tune("trustclip/CartPole-v1", out=tmp_path, **counts, **settings)
    assert tuned.trials[1].settings["learning_rate"] == 1.0
    assert "failed" not in [trial.state for trial in tuned.trials]


TWICE = """
import sys, torch, trustclip as tc
made, make = [], torch.distributed.init_process_group
torch.distributed.init_process_group = lambda *given: made.append(make(*given))
tiny = {"steps": 32, "n_envs": 1, "n_steps": 8, "eval_episodes": 1, "out": sys.argv[1]}
tc.train("CartPole-v1", **tiny)
try:
    tc.train("CartPole-v1", **tiny)
except ValueError:  # every rank is told that the folder is taken
    run = tc.train("CartPole-v1", start_from=tiny["out"], **tiny | {"out": tiny["out"] + "-2"})
print(f"{len(made)} group, {run.resume(steps=64).agent.steps} steps")
"""


@pytest.mark.slow
def test_a_script_trains_several_times_in_one_process_group(tmp_path):
    (script := tmp_path / "twice.py").write_text(TWICE)
    output = output_of(*torchrun(), script, tmp_path / "run", **LOOPBACK)
    assert output.count("1 group, 64 steps") == 2


def test_ranks_that_share_a_gpu_are_refused(monkeypatch):
    """Torch's answers are stand-ins: this checks the decision, and not NCCL."""
    others = ["GPU-1"]

    def gather(values, own):
        values[:] = own, own and others[0]

    answers = {"get_rank": 0, "get_world_size": 2, "get_backend": "cpu:gloo,cuda:nccl"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="GPU-0")
    )
    TorchRanks().refuse_shared_gpus(torch.device("cuda:0"))
    others[0] = "GPU-0"
    TorchRanks().refuse_shared_gpus(torch.device("cpu"))
    with pytest.raises(ValueError, match="2 ranks are on 1: lower --nproc-per-node"):
        TorchRanks().refuse_shared_gpus(torch.device("cuda:0"))
