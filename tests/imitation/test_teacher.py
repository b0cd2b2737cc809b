"""`teacher=`: a student plays, learns what a teacher would have done, and goes on with PPO."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from driving import weights
from gymnasium import spaces
from processes import assert_same_run
from recorded import Drift
from toy_envs import ACTION_SPACES, FindTheSquare, Glitching, HiddenSpeeds, Sampled
from toy_games import Nim

import trustclip as tc
from trustclip.cli import main
from trustclip.ppo.learner import Learner

SMALL = tc.PPOConfig(n_envs=2, n_steps=32, batch_size=32, n_epochs=4, learning_rate=0.003)
train = partial(tc.train, eval_episodes=0, progress=False)


def pole():
    return HiddenSpeeds(gym.make("CartPole-v1"))


def opinionated(env, config=SMALL, module=None, **settings):
    """An agent with settled normalisers and large random weights, so that its actions vary."""
    agent = tc.PPO(env, config.replace(**settings), seed=7, policy=module).learn(1)
    rng = np.random.default_rng(0)
    noisy = {k: x + rng.normal(0, 0.3, x.shape).astype(x.dtype) for k, x in weights(agent).items()}
    agent.core.policy.load_weights(noisy)
    return agent


@pytest.fixture
def labels(monkeypatch):
    """The actions that each update is given."""
    found, update = [], Learner.update

    def recording(learner, rollout, *arguments, **options):
        found.append(rollout.actions.copy())
        return update(learner, rollout, *arguments, **options)

    monkeypatch.setattr(Learner, "update", recording)
    return found


@pytest.mark.slow
def test_the_median_student_balances_the_pole_from_three_frames_of_positions(tmp_path):
    scores = []
    for seed in range(3):
        teacher = train(
            pole, target_return=500, eval_episodes=20, seed=seed, out=tmp_path / f"{seed}"
        )
        options = {"actor_keys": ["positions"], "frame_stack": 3, "seed": seed, "teacher": teacher}
        student = train(pole, steps=30_000, out=tmp_path / f"student {seed}", **options)
        scores.append(student.agent.evaluate(20).mean_return)
    assert np.median(scores) >= 450


class Replaying(tc.Callback):
    """Has the teacher's public player act on each rollout's observations."""

    def __init__(self, teacher):
        self.player, self.actions = teacher.player(n_envs=2), []

    def on_rollout(self, training):
        rollout = training.rollout
        for step, ended in enumerate(rollout.terminated | rollout.truncated):
            observations = rollout.observations
            if isinstance(observations, dict):
                self.actions.append(self.player({k: x[step] for k, x in observations.items()}))
            else:
                self.actions.append(self.player(observations[step]))
            self.player.reset(ended)


def rows():
    return Sampled(spaces.Box(-1, 1, (4, 2)), spaces.Discrete(4))


def wide():
    return Drift(spaces.Box(0, 40, (2,)))


@pytest.mark.parametrize(
    ("env", "of_teacher", "of_student"),
    [
        (pole, {"normalize": True}, {"actor_keys": ["positions"], "frame_stack": 3}),
        (pole, {"frame_stack": 3, "actor_keys": ["speeds"]}, {"actor_keys": ["positions"]}),
        (
            pole,
            {"policy": "lstm", "lstm_hidden_size": 8, "normalize": True},
            {"policy": "lstm", "lstm_hidden_size": 4},
        ),
        (wide, {"rescale_actions": True}, {"rescale_actions": False, "use_sde": True}),
        (partial(Drift, ACTION_SPACES["mixed"]), {}, {"desired_kl": 0.01}),
        (FindTheSquare, {"policy": "mlp"}, {"norm_obs": False}),
        (rows, {"policy": "attention", "pointer": True, "normalize": True}, {}),
    ],
)
def test_the_labels_are_the_teachers_own_actions(env, of_teacher, of_student, labels, tmp_path):
    teacher = opinionated(env, **of_teacher)
    labels.clear()
    expected = Replaying(teacher)
    options = {"normalize": True, "steps": 128, "teacher_steps": 128} | of_student
    student = train(env, SMALL, teacher=teacher, callback=expected, out=tmp_path / "a", **options)
    codec = student.agent.core.policy.codec
    found = [codec.batch(each) for each in np.concatenate(labels)]
    batched = gym.vector.utils.batch_space(codec.space, 2)
    flat = np.array([[spaces.flatten(batched, x) for x in xs] for xs in (found, expected.actions)])
    np.testing.assert_allclose(*flat, atol=1e-4)
    assert flat[0].std(axis=0).any()


@pytest.mark.parametrize("with_torch", [False, True])
@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_the_student_comes_closer_and_then_ppo_takes_over(actions, with_torch, tmp_path):
    env = partial(Drift, ACTION_SPACES[actions])
    teacher, module = opinionated(env, net_arch=[]), torch.nn.Identity() if with_torch else None
    options = {"steps": 1024, "teacher_steps": 896, "net_arch": [32], "learning_rate": 0.01}
    log = train(env, SMALL, teacher=teacher, policy=module, out=tmp_path / "a", **options).metrics
    wrong = log["teacher/error"] if actions == "box" else 1 - log["teacher/accuracy"]
    assert wrong[11:14].mean() < wrong[0] / 2
    assert np.isnan(wrong).tolist() == [False] * 14 + [True] * 2
    assert (log["approx_kl"] > 0).tolist() == [False] * 14 + [True] * 2


def test_the_noise_follows_the_error_and_callbacks_see_what_was_played(tmp_path):
    made, seen = [], []

    class Noting(gym.ActionWrapper):
        def action(self, action):
            made.append(action)
            return action

    class Looking(tc.Callback):
        def on_iteration(self, training):
            seen.append(training.rollout.actions.copy())

    teacher = opinionated("Pendulum-v1")
    options = {"n_envs": 1, "steps": 32, "teacher_steps": 32, "callback": Looking()}
    run = train(
        lambda: Noting(gym.make("Pendulum-v1")), SMALL, teacher=teacher, out=tmp_path, **options
    )
    np.testing.assert_array_equal(seen[0][:, 0], made)
    deviation = np.exp(weights(run.agent)["log_std"]).item()
    assert deviation == pytest.approx(run.metrics["teacher/error"][0], rel=1e-4)


def test_a_game_with_masks_and_turns(labels, tmp_path):
    teacher = opinionated(Nim)
    labels.clear()
    options = {"steps": 1, "normalize": False, "n_steps": 40}
    rollout = train(Nim, SMALL, teacher=teacher, out=tmp_path, **options).agent.core.trainer.rollout
    inputs, masks = rollout.inputs[rollout.valid], rollout.masks[rollout.valid]
    expected = teacher.predict_batch(inputs, action_masks=masks).actions
    np.testing.assert_array_equal(labels[0][rollout.valid][:, 0], expected)
    assert not masks.all()


def test_bad_steps_are_left_out(tmp_path):
    teacher = opinionated(Glitching, frame_stack=2)
    options = {"steps": 128, "teacher_steps": 128, "on_bad_step": "skip", "normalize": True}
    with pytest.warns(UserWarning, match="left out"):
        run = train(partial(Glitching, [5, 40]), SMALL, teacher=teacher, out=tmp_path, **options)
    assert np.isfinite(run.metrics["teacher/error"]).all()
    assert not run.metrics["undone_updates"].any()


@pytest.mark.parametrize("stop", [64, 192, 256])
def test_a_run_resumes_exactly_and_needs_no_teachers_file(stop, tmp_path):
    teacher = opinionated(pole, policy="lstm", lstm_hidden_size=8, frame_stack=2, normalize=True)
    teacher.save(path := tmp_path / "teacher.safetensors")
    options = {"teacher": path, "actor_keys": ["positions"], "normalize": True, "steps": 384}
    whole = train(pole, SMALL, out=tmp_path / "whole", **options)
    train(pole, SMALL, out=tmp_path / "half", callback=lambda m: m.steps < stop, **options)
    path.unlink()
    agent = tc.PPO.load(tmp_path / "half", pole).learn()
    np.testing.assert_equal(weights(agent), weights(whole.agent))
    tc.Run(tmp_path / "half").resume(pole, progress=False)
    assert_same_run(tmp_path / "half", tmp_path / "whole")
    with pytest.raises(ValueError, match="teacher_steps cannot change mid-run"):
        whole.resume(pole, teacher_steps=1000, progress=False)


def test_a_teacher_with_a_module_is_given_again(tmp_path):
    teacher = opinionated("CartPole-v1", module=torch.nn.Linear(4, 8))
    options = {"teacher": teacher, "teacher_steps": 128}
    train("CartPole-v1", SMALL, steps=192, out=tmp_path / "whole", **options)
    half = train("CartPole-v1", SMALL, steps=64, out=tmp_path / "half", **options)
    with pytest.raises(ValueError, match=r"resume\(teacher=agent\)"):
        half.resume(steps=192, progress=False)
    half.resume(steps=192, teacher=teacher, progress=False)
    assert_same_run(half.folder, tmp_path / "whole")
    with pytest.raises(ValueError, match=r"open it with PPO\.load"):
        train("CartPole-v1", teacher=half.folder / "teacher.safetensors", out=tmp_path / "other")


def test_the_critic_reads_the_teachers_entries(tmp_path):
    def env():
        space = spaces.Dict(dict.fromkeys(["policy", "critic", "secret"], spaces.Box(-9, 9, (4,))))
        inner = gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(inner, partial(dict.fromkeys, space), space)

    teacher = tc.PPO(env, SMALL.replace(actor_keys=["secret"]))
    config = train(env, SMALL, steps=1, teacher=teacher, out=tmp_path / "a").agent.config
    assert (config.actor_keys, config.critic_keys) == (("policy",), ("critic", "secret"))
    with pytest.raises(ValueError, match=r"reads 'observation\.secret'.*critic_keys"):
        train(env, teacher=teacher, actor_keys="policy", critic_keys="critic", out=tmp_path / "b")


def test_the_command_line_takes_a_teacher(tmp_path):
    tc.PPO("trustclip/CartPole-v1").save(path := tmp_path / "teacher.safetensors")
    flags = f"--teacher {path} --steps 512 --eval-episodes 0 --out {tmp_path / 'a'}"
    assert main.run(["train", "trustclip/CartPole-v1", *flags.split()]) == 0
    assert tc.Run(tmp_path / "a").metrics["teacher/accuracy"][0] > 0


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "the teacher's action space is Discrete"),
        (
            partial(Drift, spaces.Discrete(2)),
            {},
            "(?s)reads 'observation' as 4 entries.*but here it is 3",
        ),
        (pole, {}, "one observation space"),
        ("CartPole-v1", {"teacher": "nowhere"}, "there is no checkpoint"),
        ("CartPole-v1", {"teacher": len}, "must name a run or a checkpoint"),
        ("CartPole-v1", {"teacher": None, "teacher_steps": 5}, "teacher_steps needs a teacher"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_at_once(env, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(env, out=tmp_path / "a", **{"teacher": tc.PPO("CartPole-v1")} | options)
    assert not (tmp_path / "a").exists()
