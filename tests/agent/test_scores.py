"""A score means what it says. Every env here pays what can be worked out by hand."""

import json
import math
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main

TINY = {"n_steps": 24, "n_epochs": 1, "batch_size": "1/1", "net_arch": [4], "preset": False}
CONFIG = tc.PPOConfig(**{name: TINY[name] for name in TINY.keys() - {"preset"}})
FIXTURES = Path(__file__).parents[1] / "fixtures"


class Errand(gym.Env):
    """Pays `each_step`, and `at_end` when it ends after `length` steps."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, length=4, at_end=1.0, each_step=0.0):
        self.length, self.at_end, self.each_step = length, at_end, each_step
        self.episodes = self.steps = 0

    def reset(self, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        self.steps += 1
        ends = self.age == self.length
        self.episodes += ends
        info = {"is_success": self.at_end > 0} if ends else {}
        return np.zeros(1, np.float32), self.each_step + self.at_end * ends, ends, False, info

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Terrains(VectorEnv):
    """The first half of the robots earn 1 in 2 steps, and the rest earn 0 in 10."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, num_envs=1024):
        self.num_envs, self.steps, self.resets = num_envs, 0, 0
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.is_easy = np.arange(num_envs) < num_envs // 2
        self.ages, self.readings = np.zeros(num_envs, int), np.zeros((num_envs, 1), np.float32)

    def reset(self, seed=None, options=None):
        self.ages[:] = 0
        self.resets += 1
        return self.readings, {}

    def step(self, actions):
        self.ages += 1
        self.steps += 1
        ends = self.ages == np.where(self.is_easy, 2, 10)
        self.ages[ends] = 0
        info = {"final_obs": self.readings, "is_success": self.is_easy}
        return self.readings, 1.0 * (ends & self.is_easy), ends, np.zeros_like(ends), info


class RslTerrains:
    num_actions, device, max_episode_length = 1, "cpu", 10

    def __init__(self, num_envs=1024):
        self.torch, self.num_envs = pytest.importorskip("torch"), num_envs
        self.inner = Terrains(num_envs)
        self.episode_length_buf = self.inner.ages

    def get_observations(self):
        return {"policy": self.torch.zeros(self.num_envs, 1)}

    def step(self, actions):
        _, rewards, ends, _, info = self.inner.step(actions)
        return self.get_observations(), rewards, ends, {"is_success": info["is_success"]}


def single_terrains(n_envs=128):
    return [partial(Errand, *((2, 1.0) if 2 * i < n_envs else (10, 0.0))) for i in range(n_envs)]


def sb3_terrains():
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv(single_terrains())


BATCHES = {
    "vector": Terrains,
    "a few": partial(Terrains, 8),
    "sync": lambda: SyncVectorEnv(single_terrains()),
    "sb3": sb3_terrains,
    "rsl_rl": RslTerrains,
}


def last_line(capsys):
    return capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("is_ready", [True, False])
@pytest.mark.parametrize("kind", BATCHES)
def test_every_env_of_a_batch_weighs_the_same(kind, is_ready, tmp_path):
    make = BATCHES[kind]
    run = tc.train(make() if is_ready else lambda: make(), steps=1, out=tmp_path, **TINY)
    for name in "mean_return", "eval_return", "info/is_success", "eval_info/is_success":
        assert run.metrics[name].tolist() == [0.5], name
    assert run.metrics["mean_length"].tolist() == [6]
    evaluation = run.agent.evaluate(3)
    assert (evaluation.mean_return, evaluation.mean_length) == (0.5, 6)
    assert evaluation.episodes == len(evaluation.returns) == run.agent.config.n_envs


def test_envs_that_play_once_more_than_others_weigh_no_more():
    evaluation = tc.PPO(Terrains(8), CONFIG).evaluate(11)
    assert (evaluation.episodes, evaluation.returns.sum()) == (11, 6)
    assert (evaluation.mean_return, evaluation.std_return, evaluation.mean_length) == (0.5, 0.5, 6)
    assert evaluation.mean_info == {"is_success": 0.5}


def test_the_training_mean_is_of_each_envs_latest_episodes():
    class Rising(Errand):
        def step(self, action):
            self.at_end = float(self.episodes)
            return super().step(action)

    lengths, seen = iter([1, 2]), []
    agent = tc.PPO(lambda: Rising(next(lengths)), CONFIG.replace(n_envs=2, n_steps=120))
    agent.learn(240, seen.append)
    assert seen[0].mean_return == (np.mean(range(70, 120)) + np.mean(range(10, 60))) / 2


def test_a_run_of_format_3_keeps_its_latest_episodes():
    folder = FIXTURES / "version3-pendulum"
    results = read_checkpoint(folder)["ranks"][0]["recent"]["results"]
    assert results[:, 1].mean() == pytest.approx(tc.Run(folder).metrics["mean_return"][-1])


class Exploding(Errand):
    """Ten steps cost 1 each. In `n_bad` episodes of ten, they pay `wild` from the second on."""

    def __init__(self, wild=math.nan, n_bad=3):
        super().__init__(10, 0.0, -1.0)
        self.wild, self.n_bad = wild, n_bad

    def step(self, action):
        is_bad = self.episodes % 10 < self.n_bad and self.age > 0
        observation, reward, *rest = super().step(action)
        return observation, self.wild if is_bad else reward, *rest


SKIP = TINY | {"on_bad_step": "skip", "n_steps": 100}


@pytest.mark.filterwarnings("ignore:.*(bad step|left out|wild)")
@pytest.mark.parametrize("wild", [math.nan, 1e20])
def test_episodes_with_a_bad_step_count_toward_no_score(wild, tmp_path, capsys):
    env = partial(Exploding, wild)
    run = tc.train(env, steps=200, eval_every=1, target_return=-9, out=tmp_path, **SKIP)
    assert last_line(capsys).startswith("finished")
    assert set(run.metrics["eval_return"]) == set(run.metrics["mean_return"]) == {-10}
    assert set(run.metrics["eval_bad_episodes"]) == {6}
    assert read_checkpoint(tmp_path / "best.safetensors")["eval_return"] == -10
    evaluation = run.agent.evaluate(10)
    assert (evaluation.returns.tolist(), evaluation.bad_episodes) == ([-10] * 7, 3)


@pytest.mark.filterwarnings("ignore:.*(bad step|left out)")
def test_an_evaluation_with_no_sound_episode_has_no_score(tmp_path, capsys):
    ruined = partial(Exploding, n_bad=10)
    tc.train(Errand, steps=100, eval_env=ruined, target_return=-9, out=tmp_path, **SKIP)
    line = last_line(capsys)
    assert line.startswith("finished")
    assert "20 more had a bad step" in line
    assert not (tmp_path / "best.safetensors").exists()
    tc.Run(tmp_path).resume(Errand, eval_env=ruined)
    assert last_line(capsys) == line


@pytest.mark.filterwarnings("ignore:.*(bad step|left out)")
def test_a_trial_is_scored_on_its_sound_episodes(tmp_path):
    pytest.importorskip("optuna")
    from trustclip.runs.agents import UserObjects
    from trustclip.settings.run_config import RunConfig
    from trustclip.tuning.jobs import train_and_score

    config = RunConfig(n_timesteps=100, **{k: v for k, v in SKIP.items() if k != "preset"})
    assert train_and_score(config, UserObjects(Exploding), None).score == -10
    with pytest.raises(ValueError, match="every episode"):
        train_and_score(config, UserObjects(Errand, eval_env=partial(Exploding, n_bad=10)), None)


@pytest.mark.parametrize("make", [RslTerrains, Terrains])
@pytest.mark.parametrize("setting", [{"eval_every": 1}, {"target_return": 0.6}])
def test_a_simulator_that_cannot_be_put_back_is_judged_by_training(make, setting, tmp_path, capsys):
    env = make(512)
    run = tc.train(env, steps=10 * 24 * 512, out=tmp_path, **setting, **TINY)
    simulator = getattr(env, "inner", env)
    assert (simulator.steps, simulator.resets) == (240, make is Terrains)
    assert run.metrics["eval_return"].tolist() == [0.5] * 10
    assert run.metrics["eval_info/is_success"].tolist() == [0.5] * 10
    assert "over the latest 512 episodes of training" in last_line(capsys)
    assert (tmp_path / "best.safetensors").exists()


def test_training_reaches_a_target_only_once_every_env_has_spoken(tmp_path, capsys):
    settings = TINY | {"n_steps": 4, "eval_every": 1, "steps": 10 * 4 * 8}
    tc.train(Terrains(8), target_return=0.9, out=tmp_path / "high", **settings)
    assert last_line(capsys).startswith("finished")
    env = Terrains(8)
    tc.train(env, target_return=0.5, out=tmp_path / "low", **settings)
    assert last_line(capsys).startswith("reached its target")
    assert env.steps == 12


def test_a_long_episode_is_played_to_its_end():
    agent = tc.PPO(partial(Errand, 12_000, 100.0), CONFIG)
    with warnings.catch_warnings(action="error"):
        evaluation = agent.evaluate(2)
        ranking = agent.rank_features(1, measured_episodes=0)
    assert (evaluation.returns.tolist(), evaluation.cut_episodes) == ([100, 100], 0)
    assert ranking.steps == 12_000


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr("trustclip.envs.stepping.step_limit._CUT_AT", 10)
    monkeypatch.setattr("trustclip.envs.stepping.step_limit._WAIT", 100)


@pytest.mark.usefixtures("short_limits")
def test_an_evaluation_waits_as_long_as_training_has_had_to():
    agent = tc.PPO(partial(Errand, 300, 100.0), CONFIG).learn(300)
    assert agent.evaluate(1).mean_return == 100


@pytest.mark.usefixtures("short_limits")
def test_an_endless_env_is_waited_for_once_and_its_score_says_so(tmp_path, capsys):
    endless = Errand(math.inf, each_step=1.0)
    with pytest.warns(UserWarning, match="cut 20 of 20 episodes at 10 steps"):
        run = tc.train(Errand, eval_env=endless, steps=24, out=tmp_path, **TINY)
    assert endless.steps == 100 + 19 * 10
    assert "10.00 over 20 episodes (20 of them cut before their end)" in last_line(capsys)
    assert run.metrics["eval_cut_episodes"].tolist() == [20]


def test_a_video_says_when_it_cuts_an_episode(tmp_path):
    pytest.importorskip("imageio")
    from trustclip.report import write_video

    agent = tc.PPO(Errand, CONFIG)
    with pytest.warns(UserWarning, match="cuts an episode at 3 steps"):
        write_video(agent, tmp_path / "cut.gif", max_episode_steps=3)
    with warnings.catch_warnings(action="error", category=UserWarning):
        write_video(agent, tmp_path / "whole.gif", max_episode_steps=4)


@pytest.mark.parametrize(("scores", "fell"), [([10, 10, 10, 0], True), ([0, 10, 10, 10], False)])
def test_the_closing_line_names_a_better_checkpoint(scores, fell, tmp_path, capsys):
    judge, upcoming = Errand(at_end=scores[0]), iter([*scores[1:], None])
    run = tc.train(
        Errand,
        eval_env=judge,
        callback=lambda _: setattr(judge, "at_end", next(upcoming)),
        **TINY | {"steps": 96, "eval_every": 24, "out": tmp_path},
    )
    assert run.metrics["eval_return"].tolist() == scores
    assert ("better, at 10.00: that agent is best.safetensors" in last_line(capsys)) == fell


def test_the_report_shows_the_settings_as_they_are_and_when_they_changed(tmp_path):
    pytest.importorskip("matplotlib")
    from trustclip.report import write_report

    class Steer(tc.Callback):
        def on_iteration(self, training):
            training.change(ent_coef=training.metrics.iteration / 100)
            if training.metrics.iteration == 2:
                training.change(gamma=0.875)

    run = tc.train(Errand, steps=7 * 24, callback=Steer(), out=tmp_path, **TINY)
    run.resume(Errand, steps=8 * 24, callback=Steer(), learning_rate=0.125)
    page = write_report(tmp_path).read_text()
    assert "<td>gamma</td><td>0.875</td>" in page
    assert "gamma changed from 0.99 to 0.875 at 48 steps." in page
    assert "learning_rate changed from 0.0003 to 0.125 at 168 steps." in page
    assert "from 0.0 to 0.01 at 24 steps, then 3 more times, then from 0.04 to 0.05" in page


def test_eval_prints_what_its_mean_rests_on(tmp_path, capsys):
    tc.PPO("CartPole-v1", CONFIG).save(path := tmp_path / "agent")
    arguments = ["eval", str(path), "--episodes", "2", "--max-episode-steps", "3"]
    with warnings.catch_warnings(action="ignore"):
        main.run(arguments)
        assert "2 of them cut before their end" in last_line(capsys)
        main.run([*arguments, "--json"])
    assert json.loads(last_line(capsys))["cut_episodes"] == 2
