"""A run keeps good weights to go back to, and no failure costs it a whole checkpoint."""

import errno
import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from processes import assert_same_run
from safetensors.numpy import load_file

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint
from trustclip.cli import main
from trustclip.loop.checks import BlowUpCheck
from trustclip.loop.snapshot import GroupSnapshot
from trustclip.ppo.adaptation import Adaptation
from trustclip.ppo.ranks import Ranks

POLE = "trustclip/CartPole-v1"
TICTACTOE = "pettingzoo:classic/tictactoe-v3"
SMALL = {"n_envs": 2, "n_steps": 16, "n_epochs": 2, "eval_episodes": 0, "preset": False}


def spiking(rate, late=0.2):
    return lambda remaining: rate if remaining < late else 1e-3 * remaining


def breaking_the_env(patch, iteration):
    def callback(metrics):
        if metrics.iteration == iteration:
            patch.setattr(type(gym.make("CartPole-v1").unwrapped), "step", lambda *_: 1 / 0)

    return callback


def score(path):
    return tc.PPO.load(path).evaluate(10).mean_return


def weights(path):
    return {name: each for name, each in load_file(path).items() if name.startswith("policy/")}


@pytest.mark.parametrize("rate", [0.1, pytest.param(100.0, marks=pytest.mark.slow)])
def test_good_weights_survive_a_spike_of_the_rate(tmp_path, rate):
    with pytest.warns(match="blew up") as caught:
        tc.train(POLE, steps=60_000, learning_rate=spiking(rate), out=tmp_path)
    assert len(caught) == 1
    assert score(tmp_path / "good.safetensors") > 450


def test_learn_warns_of_a_spike_too():
    with pytest.warns(match="blew up in the update at 2,048 steps"):
        tc.PPO(POLE, tc.PPOConfig(learning_rate=1.0)).learn(1)


@pytest.mark.parametrize(
    ("updates", "blows_up"),
    [
        ([(0.1, 1.114), (0.23, 1.056), (2.75, 1.057)], False),  # the preset for PendulumNoVel
        ([(0.01, 3.5)], False),  # a critic's first fit to large returns
        ([(0.0, 1.0), (0.05, 1.3)], False),  # the first reward comes late
        ([(0.01, 1.002), (1.09, 1.143)], True),  # CartPole, when the rate jumps to 0.1
        ([(0.01, 1.002), (0.39, 1.198), (5.77, 1.711)], True),
        ([(7.17, 2.953)], True),
        ([(0.01, 1.002), (0.0, 3.5)], True),  # a policy that was already certain
    ],
)
def test_the_rule_for_a_blow_up(updates, blows_up, recwarn):
    """Each update is a KL, and the factor by which the norm grows."""
    norms = [16.0]
    policy = SimpleNamespace(weight_norm=lambda: norms[-1], normalizers={}, brightest=[])
    group = SimpleNamespace(
        policy=policy,
        learner=SimpleNamespace(snapshot=dict),
        adapted_rate=None,
        rate_share=None,
        adaptation=Adaptation(),
    )
    check = BlowUpCheck()
    for kl, factor in updates:
        assert not check.blew_up
        start = GroupSnapshot(group)
        norms.append(norms[-1] * factor)
        metrics = SimpleNamespace(approx_kl=kl, steps=1, learning_rate=0.1)
        check.check(start, metrics)
    assert check.blew_up == len(recwarn) == blows_up


@pytest.mark.slow
def test_good_weights_survive_a_decline_with_no_spike(tmp_path):
    """Here the entropy bonus swamps the reward."""
    bonus = lambda remaining: 5.0 * (remaining < 0.3)  # noqa: E731
    run = tc.train(POLE, steps=80_000, learning_rate=1e-3, ent_coef=bonus, out=tmp_path)
    assert run.metrics["mean_return"][-1] < 100
    assert score(tmp_path / "good.safetensors") > 450


def test_after_diverging_a_lower_rate_goes_on_from_good_weights(tmp_path, capsys):
    def rate(remaining):
        return 1e38 if remaining < 0.15 else spiking(100.0)(remaining)

    with pytest.warns(match="blew up"), pytest.raises(FloatingPointError, match="resume the run"):
        tc.train(POLE, steps=60_000, learning_rate=rate, out=tmp_path)
    blown_up = (tmp_path / "last.safetensors").read_bytes()
    main.run(["resume", str(tmp_path), "--learning-rate", "1e-4"])
    assert "going back to good.safetensors" in capsys.readouterr().out
    metrics = tc.Run(tmp_path).metrics
    assert metrics["steps"].tolist() == list(range(256, 60_256, 256))
    assert (metrics["learning_rate"].max(), metrics["learning_rate"][-1]) == (1e-3, 1e-4)
    assert metrics["eval_return"][-1] > 450
    assert (tmp_path / "blown-up.safetensors").read_bytes() == blown_up


@pytest.mark.filterwarnings("ignore:the weights blew up")
@pytest.mark.parametrize(("spike", "recovers"), [(0.1, True), (100.0, False)])
def test_a_game_goes_back_only_if_it_never_recovered_from_a_bad_update(tmp_path, spike, recovers):
    def rate(remaining):
        return spike if 2900 < 10_000 * (1 - remaining) <= 3156 else 1e-3

    settings = SMALL | {"n_envs": 8, "n_steps": 32, "n_epochs": 10, "progress": False}
    with pytest.warns(match="blew up"):
        run = tc.train(TICTACTOE, steps=10_000, learning_rate=rate, out=tmp_path, **settings)
    stopped_at, history = run.agent.steps, []
    run.resume(steps=10_500, learning_rate=1e-4, callback=history.append, progress=False)
    assert stopped_at < history[0].steps if recovers else history[0].steps < 3500


@pytest.mark.filterwarnings("ignore:the weights blew up")
@pytest.mark.parametrize("rate", [3e-4, 1.0], ids=["healthy", "blowing up"])
def test_stopping_often_gives_the_same_good_checkpoint(tmp_path, rate):
    def train(name, **more):
        return tc.train(POLE, out=tmp_path / name, **settings, **more, **SMALL)

    def stop(metrics):
        return metrics.iteration % 3 > 0

    late = {"learning_rate": lambda remaining: rate if remaining < 0.3 else 3e-4}
    settings = {"steps": 1920, "normalize": True, "progress": False, **late}
    whole, pieces = train("whole"), train("pieces", callback=stop)
    while pieces.agent.steps < 1920:
        pieces = tc.Run(pieces.folder).resume(callback=stop, progress=False, **late)
    found, wanted = (each.folder / "good.safetensors" for each in (pieces, whole))
    assert 0 < tc.PPO.load(found).steps == tc.PPO.load(wanted).steps < 1920
    np.testing.assert_equal(load_file(found), load_file(wanted))


def test_a_healthy_run_takes_a_new_rate_where_it_stopped(tmp_path):
    run = tc.train(POLE, steps=3200, out=tmp_path, callback=lambda m: m.steps < 3000, **SMALL)
    rates = run.resume(learning_rate=1e-5).metrics["learning_rate"]
    assert rates.tolist() == [3e-4] * 94 + [1e-5] * 6


@pytest.mark.parametrize("module", [None, lambda: torch.nn.Linear(4, 8)], ids=["mlp", "torch"])
def test_the_good_checkpoint_is_that_of_its_step_and_keeping_it_changes_nothing(tmp_path, module):
    def train(name, **settings):
        torch.manual_seed(0)
        policy = module and module()
        return tc.train(
            POLE,
            steps=1600,
            policy=policy,
            normalize=True,
            out=tmp_path / name,
            **settings,
            **SMALL,
        )

    often = train("often", checkpoint_every=1, keep_checkpoints=99)
    assert_same_run(train("once").folder, often.folder)
    good = tmp_path / "once" / "good.safetensors"
    steps = tc.PPO.load(good, policy=module and module()).steps
    found, wanted = map(load_file, [good, often.folder / f"checkpoints/step-{steps}.safetensors"])
    learned = [name for name in wanted if name.startswith(("policy", "optimizer", "normalizers"))]
    assert 0 < steps < 1600
    np.testing.assert_equal(*([each[name] for name in learned] for each in (found, wanted)))


def test_the_good_checkpoint_has_the_adapted_rate_of_its_step(tmp_path):
    """With one minibatch to an update, the rate rises by half in each."""
    settings = SMALL | {"n_steps": 128, "n_epochs": 1, "batch_size": 256, "learning_rate": 1e-5}
    run = tc.train(POLE, steps=4096, desired_kl=1.0, out=tmp_path, **settings)
    good = read_checkpoint(tmp_path / "good.safetensors")
    rates = run.metrics["learning_rate"]
    its_rate = rates[good["progress"]["iteration"] - 1]
    assert its_rate != pytest.approx(rates[-1])
    assert good["adapted_rate"][1] == pytest.approx(its_rate)


@pytest.mark.filterwarnings("ignore:the weights blew up")
def test_a_fine_tune_that_only_gets_worse_keeps_its_start_as_the_best(tmp_path):
    def rate(remaining):
        """A first update that is safe ends the easing, which would lower the later ones."""
        return float(remaining < 1)

    start = tc.train(POLE, steps=40_000, out=tmp_path / "start")
    tuned = tc.train(
        start_from=start, learning_rate=rate, steps=1000, target_return=400, out=tmp_path / "tuned"
    )
    assert tuned.agent.steps == 1024
    assert tuned.metrics["eval_return"][-1] < start.metrics["eval_return"][-1]
    for name in "best", "good":
        np.testing.assert_equal(
            weights(tuned.folder / f"{name}.safetensors"),
            weights(start.folder / "last.safetensors"),
        )


def test_a_damaged_best_does_not_stop_a_run_and_a_damaged_last_names_the_way_back(tmp_path):
    tc.train(POLE, steps=3200, out=tmp_path, **SMALL | {"eval_episodes": 1})
    (tmp_path / "best.safetensors").write_bytes(bytes(100))
    with pytest.warns(match="best.safetensors is damaged"):
        tc.Run(tmp_path).resume(steps=3232)
    assert tc.PPO.load(tmp_path / "best.safetensors").steps == 3232
    (tmp_path / "last.safetensors").write_bytes(bytes(100))
    with pytest.raises(ValueError, match=r"damaged.*go back to good\.safetensors"):
        tc.Run(tmp_path).resume()
    shutil.copy(tmp_path / "good.safetensors", tmp_path / "last.safetensors")
    assert tc.Run(tmp_path).resume().metrics["steps"].tolist() == list(range(32, 3233, 32))


@pytest.mark.filterwarnings("error:the envs' state")
@pytest.mark.parametrize("n_failures", [1, 2, 3])
def test_a_failed_write_never_puts_a_lesser_checkpoint_over_a_whole_one(
    tmp_path, monkeypatch, n_failures
):
    failures, settings = [], {"steps": 320, "checkpoint_every": 1, **SMALL}

    def replace(source, target, replace=os.replace):
        if failures and target.name == "last.safetensors":
            raise failures.pop()
        replace(source, target)

    def fill_the_disk(metrics):
        failures.extend([OSError(errno.ENOSPC, "full")] * n_failures * (metrics.iteration == 4))

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="full"):
        tc.train(POLE, out=tmp_path / "cut", callback=fill_the_disk, **settings)
    monkeypatch.undo()
    whole = tc.train(POLE, out=tmp_path / "whole", **settings)
    assert_same_run(tc.Run(tmp_path / "cut").resume().folder, whole.folder)


@pytest.mark.filterwarnings("error:the envs' state")
def test_an_env_that_fails_after_an_evaluation_leaves_the_whole_checkpoint(tmp_path, monkeypatch):
    settings = SMALL | {"steps": 128, "eval_every": 32, "eval_episodes": 1, "learning_rate": 0.0}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        tc.train(
            "CartPole-v1", out=tmp_path / "cut", callback=breaking_the_env(patch, 2), **settings
        )
    whole = tc.train("CartPole-v1", out=tmp_path / "whole", **settings)
    assert_same_run(tc.Run(tmp_path / "cut").resume().folder, whole.folder)


@pytest.mark.filterwarnings("error:the envs' state")
def test_newer_weights_without_the_envs_state_leave_the_exact_checkpoint_beside_them(
    tmp_path, monkeypatch
):
    settings, folder = SMALL | {"steps": 128, "checkpoint_every": 64}, tmp_path / "cut"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        tc.train("CartPole-v1", out=folder, callback=breaking_the_env(patch, 3), **settings)
    assert tc.PPO.load(folder).steps == 96
    shutil.copy(folder / "exact.safetensors", folder / "last.safetensors")
    whole = tc.train("CartPole-v1", out=tmp_path / "whole", **settings)
    assert_same_run(tc.Run(folder).resume().folder, whole.folder)


def test_envs_that_cannot_save_their_state_leave_no_exact_checkpoint(tmp_path, monkeypatch):
    settings = SMALL | {"steps": 128, "checkpoint_every": 64, "out": tmp_path}
    with pytest.raises(ZeroDivisionError):
        tc.train(
            lambda: Opaque(gym.make("CartPole-v1")),
            callback=breaking_the_env(monkeypatch, 3),
            **settings,
        )
    assert tc.PPO.load(tmp_path).steps == 96
    assert not (tmp_path / "exact.safetensors").exists()


class Opaque(gym.Wrapper):
    """A wrapper of the user's own may have state, and has no `save_state`."""


class Echo(Ranks):
    """Rank 0 of two, whose partner does just the same, and dies after the steps in `deaths`."""

    size = 2

    def __init__(self, deaths):
        self.deaths, self.is_dead = deaths, False

    def follow(self, metrics):
        self.is_dead = metrics.steps in self.deaths

    def add_up(self, array):
        array *= 2

    def average(self, tensor):
        if self.is_dead:
            raise ConnectionError("rank 0 lost another rank")

    def gather(self, value):
        return [value, value]


@pytest.mark.parametrize("checkpoint_every", [10**6, 128])
def test_after_a_lost_rank_a_run_resumes_exactly_unless_it_fails_there_again(
    tmp_path, monkeypatch, checkpoint_every
):
    def launch(name, *deaths):
        ranks, folder = Echo(deaths), tmp_path / name
        monkeypatch.setattr("trustclip.runs.run.launched_ranks", lambda: nullcontext(ranks))
        if folder.exists():
            return tc.Run(folder).resume(callback=ranks.follow).folder
        settings = SMALL | {"steps": 384, "checkpoint_every": checkpoint_every}
        return tc.train(POLE, out=folder, callback=ranks.follow, **settings).folder

    for name in "once", "twice", "twice":
        with pytest.raises(ConnectionError):
            launch(name, 192)
        assert tc.PPO.load(tmp_path / name).steps == 192
    assert_same_run(launch("once"), launch("whole"))
    with pytest.warns(match="episodes restart"):
        assert tc.PPO.load(launch("twice", 192)).steps == 384
