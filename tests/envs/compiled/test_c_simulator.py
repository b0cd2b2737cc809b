"""The example of a simulator in C, built and run as its docstring says."""

import importlib
import shutil
import subprocess

import gymnasium as gym
import numpy as np
import pytest
from processes import ROOT, TRUSTCLIP, assert_same_run, output_of

import trustclip as tc

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
PUCK = "c_simulator:Puck-v0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("c") / "examples").mkdir()
    for source in (ROOT / "examples").glob("c_simulator.*"):
        shutil.copy(source, folder)
    command = (folder / "c_simulator.py").read_text().splitlines()[2]
    subprocess.run(command.split(), cwd=folder.parent, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        importlib.import_module("c_simulator")
        yield folder


def test_each_env_follows_the_equations(folder):
    envs, rng = gym.make_vec("Puck-v0", 3), np.random.default_rng(0)
    position, velocity = np.hsplit(envs.reset(seed=0)[0].astype(float), 2)
    assert len(np.unique(position)) == 6
    for push in rng.uniform(-1, 1, (20, 3, 2)).astype(np.float32):
        velocity += 0.1 * (push - 0.5 * velocity)
        position += 0.1 * velocity
        observations, rewards, *_ = envs.step(push)
        np.testing.assert_allclose(observations, np.hstack([position, velocity]), atol=1e-6)
        np.testing.assert_allclose(rewards, -np.hypot(*position.T), atol=1e-6)


def test_another_process_resumes_it_exactly(folder):
    """The library lies elsewhere in that one's memory, so a stored address would not serve."""
    options = {"steps": 20_000, "eval_episodes": 0, "progress": False}
    whole = tc.train(PUCK, out=folder / "whole", **options)
    tc.train(PUCK, out=folder / "half", callback=lambda m: m.steps < 5000, **options)
    output_of(*TRUSTCLIP, "resume", "half", "--allow-import", cwd=folder)
    assert_same_run(folder / "half", whole.folder)
    assert whole.agent.evaluate(20).mean_return > -20  # at random, -45


@pytest.mark.slow
def test_seeds_train_in_processes_of_their_own(folder):
    flags = "--seeds 0-1 --jobs 2 --steps 512 --eval-episodes 0 --out seeds"
    output_of(*TRUSTCLIP, "train", PUCK, *flags.split(), cwd=folder)
    assert tc.Run(folder / "seeds" / "seed-1").metrics["steps"][-1] == 512
