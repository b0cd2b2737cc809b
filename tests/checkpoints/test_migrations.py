"""What each format version stored opens, and trains on as the code that stored it did."""

import json
import shutil

import numpy as np
import pytest
from processes import TESTS

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main

FIXTURES = TESTS / "fixtures"
CONTINUED = {
    name: figures
    for path in sorted(FIXTURES.glob("version*-continued.json"))
    for name, figures in json.loads(path.read_text()).items()
}
ACTED = json.loads((FIXTURES / "version3-acted.json").read_text())


def test_a_version_1_checkpoint_acts_and_carries_on():
    expected = json.loads((FIXTURES / "version1.json").read_text())
    agent, history = tc.PPO.load(FIXTURES / "version1"), []
    actions = [agent.predict(observation) for observation in expected["observations"]]
    np.testing.assert_allclose(actions, expected["actions"], rtol=1e-4)
    agent.learn(1, history.append)
    for name, value in expected["next_iteration"].items():
        assert getattr(history[0], name) == pytest.approx(value, rel=1e-3)


@pytest.mark.filterwarnings("error:the envs' state")
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", CONTINUED)
def test_two_more_iterations_give_the_stored_figures(tmp_path, name, saved_again):
    agent, history = tc.PPO.load(FIXTURES / name, allow_import=True), []
    if saved_again:
        agent.save(tmp_path / "agent")
        agent = tc.PPO.load(tmp_path / "agent", allow_import=True)
    agent.learn(128, history.append)
    for figure, value in CONTINUED[name].items():
        assert getattr(history[-1], figure) == pytest.approx(value, rel=1e-3)


def test_a_version_1_folder_of_seeds_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "version1-seeds", tmp_path / "seeds")
    for config in folder.rglob("config.yml"):
        config.write_text(config.read_text().replace("n_timesteps: 128", "n_timesteps: 256"))
    main.run(["resume", str(folder)])
    for seed in "seed-0", "seed-1":
        assert read_checkpoint(folder / seed)["progress"]["steps"] == 256
        metrics, expected = tc.Run(folder / seed).metrics, CONTINUED[f"version1-seeds/{seed}"]
        assert metrics["steps"].tolist() == [64, 128, 192, 256]
        assert metrics["value_loss"][-1] == pytest.approx(expected["value_loss"], rel=1e-3)


def test_tensors_are_stored_by_name(tmp_path):
    tc.PPO("Pendulum-v1", tc.PPOConfig(net_arch=[5])).save(tmp_path / "agent")
    state = read_checkpoint(tmp_path / "agent")
    for tensors in state["policy"], state["optimizer"]["mean"], state["optimizer"]["square"]:
        assert {name: tensor.shape for name, tensor in tensors.items()} == {
            **{f"{network}.0.weight": (3, 5) for network in ("actor", "critic")},
            **{f"{network}.0.bias": (5,) for network in ("actor", "critic")},
            **{f"{network}.1.weight": (5, 1) for network in ("actor", "critic")},
            **{f"{network}.1.bias": (1,) for network in ("actor", "critic")},
            "log_std": (1, 1),
        }


def test_a_version_2_study_carries_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "version2-study", tmp_path / "study")
    search = {"steps": 256, "jobs": 1, "finalists": 1, "final_seeds": 2, "test_seeds": 2}
    tuned = tc.tune(
        "trustclip/CartPole-v1", tc.PPOConfig(n_steps=64), trials=3, out=folder, **search
    )
    assert [trial.score for trial in tuned.trials[:2]] == [56.4, 9.05]
    assert tuned.trials[2].state == "complete"
    assert tuned.verdict.finals[0] == [46.8, 114.6]


def test_a_version_3_run_resumes_with_what_its_callback_left(tmp_path):
    class Reading(tc.Callback):
        def on_start(self, training):
            self.found = dict(training.state), training.agent.config.ent_coef

    folder, callback = shutil.copytree(FIXTURES / "version3", tmp_path / "run"), Reading()
    metrics = tc.Run(folder).resume(steps=256, callback=callback, progress=False).metrics
    assert callback.found == ({"level": 2, "seen": (64, 128)}, 0.02)
    assert metrics["level"][:2].tolist() == [1, 2]
    assert metrics["value_loss"][-1] == pytest.approx(CONTINUED["version3"]["value_loss"], rel=1e-3)


@pytest.mark.parametrize("name", ACTED)
def test_a_version_3_agent_acts_as_it_did_though_the_defaults_have_changed(tmp_path, name):
    """They had a constant reading, actions far from 0, and codes in an image's bytes."""
    expected = ACTED[name]
    tc.PPO.load(FIXTURES / name).save(tmp_path / "again")
    for agent in map(tc.PPO.load, [FIXTURES / name, tmp_path / "again"]):
        dtype = np.uint8 if "codes" in name else np.float32
        found = agent.predict_batch(np.array(expected["observations"], dtype))
        for figure in "actions", "values", "log_probs":
            np.testing.assert_allclose(getattr(found, figure), expected[figure], rtol=1e-4)


@pytest.mark.filterwarnings("error:the envs' state")
def test_a_version_3_run_keeps_its_settings_when_it_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "version3-pendulum", tmp_path / "run")
    main.run(["resume", str(folder), "--steps", "640"])
    expected = CONTINUED["version3-pendulum"]["value_loss"]
    assert tc.Run(folder).metrics["value_loss"][-1] == pytest.approx(expected, rel=1e-3)
