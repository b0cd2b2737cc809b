"""`resume` changes whatever a callback can, with the same result."""

import shutil

import numpy as np
import pytest
import yaml
from processes import assert_same_run
from steered_envs import hooks

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main
from trustclip.report.runs import load_groups
from trustclip.settings.traits import Trait

ENV, HALFWAY, STEPS = "trustclip/CartPole-v1", 64, 128
CONFIG = tc.PPOConfig(n_envs=2, n_steps=16, batch_size=8, learning_rate=0.01, normalize=True)
RUN = {"eval_episodes": 0, "progress": False}
NEW_VALUES = {
    "gamma": 0.5,
    "gae_lambda": 0.5,
    "learning_rate": 0.02,
    "clip_range": 0.01,
    "clip_range_high": 0.01,
    "dual_clip": 1.001,
    "clip_range_vf": 0.001,
    "ent_coef": 0.5,
    "vf_coef": 5.0,
    "max_grad_norm": 0.01,
    "target_kl": 1e-06,
    "normalize_advantage": False,
}


def changing(settings):
    return hooks(on_iteration=lambda t: t.change(**settings) if t.agent.steps == HALFWAY else None)


def reported_changes(folder):
    return [run.changes for group in load_groups([folder]) for run in group.runs]


def resume(folder, way, settings, **parallel):
    if way == "keyword":
        tc.Run(folder).resume(steps=STEPS, progress=False, **settings, **parallel)
        return
    flags = {"steps": STEPS, **parallel}
    if way == "flag":
        flags |= settings
    else:
        path = folder / "config.yml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings))
    main.run(["resume", str(folder), *(f"--{name}={value}" for name, value in flags.items())])


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    return tc.train(ENV, CONFIG, steps=HALFWAY, out=tmp_path_factory.mktemp("half"), **RUN).folder


@pytest.fixture(scope="module")
def unchanged_weights(tmp_path_factory):
    run = tc.train(ENV, CONFIG, steps=STEPS, out=tmp_path_factory.mktemp("whole"), **RUN)
    return read_checkpoint(run.folder)["policy"]


@pytest.mark.parametrize("name", tc.PPOConfig.names_with(Trait.STEERABLE))
def test_resume_makes_a_change_as_a_callback_does(name, halfway, unchanged_weights, tmp_path):
    change = {name: NEW_VALUES[name]}
    steered = tmp_path / "steered"
    tc.train(ENV, CONFIG, steps=STEPS, callback=changing(change), out=steered, **RUN)
    weights = read_checkpoint(steered)["policy"]
    assert not all(np.array_equal(weights[key], unchanged_weights[key]) for key in weights)

    record = [{name: [[1, HALFWAY, getattr(CONFIG, name), change[name]]]}]
    assert reported_changes(steered) == record
    for way in "keyword", "flag", "file":
        folder = shutil.copytree(halfway, tmp_path / way)
        resume(folder, way, change)
        assert_same_run(folder, steered)
        assert reported_changes(folder) == record


@pytest.mark.parametrize("way", ["keyword", "flag", "file"])
def test_a_folder_of_seeds_takes_the_changes(way, tmp_path):
    change = {name: value for name, value in NEW_VALUES.items() if name != "target_kl"}
    seeds = {"seeds": [0, 1], "jobs": 1, **RUN}
    steered, resumed = tmp_path / "steered", tmp_path / "resumed"
    tc.train(ENV, CONFIG, steps=STEPS, callback=changing(change), out=steered, **seeds)
    tc.train(ENV, CONFIG, steps=HALFWAY, out=resumed, **seeds)
    resume(resumed, way, change, jobs=1)
    folders = [path.parent for path in resumed.glob("*/metrics.csv")]
    assert len(folders) == 2
    for folder in folders:
        assert_same_run(folder, steered / folder.name)
    assert reported_changes(resumed) == reported_changes(steered)


def test_a_change_lasts_through_a_later_resume(halfway, tmp_path):
    change, steered = {"gamma": 0.5}, tmp_path / "steered"
    tc.train(ENV, CONFIG, steps=STEPS, callback=changing(change), out=steered, **RUN)
    folder = shutil.copytree(halfway, tmp_path / "resumed")
    tc.Run(folder).resume(steps=HALFWAY + 32, progress=False, **change)
    tc.Run(folder).resume(steps=STEPS, progress=False)
    assert_same_run(folder, steered)
    assert reported_changes(folder) == reported_changes(steered)


def test_a_new_value_replaces_a_callbacks(tmp_path):
    callback = changing({"gamma": 0.5, "ent_coef": 0.5})
    run = tc.train(ENV, CONFIG, steps=HALFWAY, callback=callback, out=tmp_path, **RUN)
    config = run.resume(steps=STEPS, gamma=0.8, callback=[], progress=False).agent.config
    assert (config.gamma, config.ent_coef) == (0.8, 0.5)


@pytest.mark.parametrize("change", [{"n_epochs": 3}, {"n_steps": 8}, {"seed": 1}], ids=str)
def test_other_settings_are_refused(change, halfway):
    with pytest.raises(ValueError, match=f"{next(iter(change))} cannot change mid-run"):
        tc.Run(halfway).resume(steps=STEPS, progress=False, **change)
