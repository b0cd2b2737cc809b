"""Runs that end in every way, at seeded random moments, lose no finished iteration."""

import contextlib
import errno
import io
import os
import signal
import sys
import threading
import time
import zlib

import gymnasium as gym
import numpy as np
import psutil
import pytest
from processes import TRUSTCLIP, assert_same_run, run, started, wait_for_rows
from toy_envs import Counter, Slow

import trustclip as tc
from trustclip.checkpoints.files import read_checkpoint

CONFIG = tc.PPOConfig(n_envs=2, n_steps=16, n_epochs=2, learning_rate="lin_0.01", normalize=True)
ROLLOUT, STEPS = 32, 320
WINDOWS = sys.platform == "win32"
SETTINGS = {"steps": STEPS, "eval_every": 100, "eval_episodes": 2}


class Saboteur:
    """Makes CartPoles that count their steps together, in evaluations too, and strike at one."""

    def __init__(self, strike=None, at=None):
        self.strike, self.at, self.steps = strike, at, 0

    def __call__(self):
        return Sabotaged(gym.make("CartPole-v1"), self)


class Sabotaged(Slow):
    def __init__(self, env, saboteur):
        super().__init__(env)
        self.saboteur = saboteur

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.saboteur.steps += 1
        if self.saboteur.steps == self.saboteur.at:
            reward = self.saboteur.strike() or reward
        return observation, reward, *rest


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The uninterrupted run, with a checkpoint of each iteration, and how many steps it took."""
    env, folder = Saboteur(), tmp_path_factory.mktemp("whole")
    tc.train(env, CONFIG, out=folder, checkpoint_every=1, keep_checkpoints=99, **SETTINGS)
    return folder, env.steps


def moments(name, whole):
    """A few in all of the run, and one in its closing evaluation."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return [*rng.integers(ROLLOUT + 1, whole[1], 4).tolist(), whole[1] - 3]


def assert_holds_the_last_finished_iteration(folder, whole):
    steps = int(tc.Run(folder).metrics["steps"][-1])
    found = read_checkpoint(folder)
    wanted = read_checkpoint(whole[0] / "checkpoints" / f"step-{steps}.safetensors")
    assert found["progress"]["steps"] == steps
    for part in "policy", "optimizer", "normalizers":
        np.testing.assert_equal(found[part], wanted[part])


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGBREAK" if WINDOWS else "SIGHUP"])
def test_after_a_signal_the_run_resumes_exactly(tmp_path, whole, name):
    for at in moments(name, whole):
        env = Saboteur(lambda: signal.raise_signal(getattr(signal, name)), at)
        with pytest.raises(KeyboardInterrupt):
            tc.train(env, CONFIG, out=tmp_path / str(at), **SETTINGS)
        assert env.steps < at + ROLLOUT
        assert_holds_the_last_finished_iteration(tmp_path / str(at), whole)
        assert_same_run(tc.Run(tmp_path / str(at)).resume(Saboteur()).folder, whole[0])


def test_after_a_closed_pipe_the_run_resumes_exactly(tmp_path, whole):
    for at in moments("pipe", whole)[:2]:
        reader, writer = os.pipe()
        env = Saboteur(lambda end=reader: os.close(end), at // 2)
        with (
            contextlib.suppress(OSError),  # closing it flushes
            open(writer, "w") as pipe,
            contextlib.redirect_stdout(pipe),
            pytest.raises(KeyboardInterrupt),
        ):
            tc.train(env, CONFIG, out=tmp_path / str(at), **SETTINGS)
        assert_same_run(tc.Run(tmp_path / str(at)).resume(Saboteur()).folder, whole[0])


def test_so_it_does_after_the_error_that_windows_gives_for_one(tmp_path, whole):
    class Closed(io.StringIO):
        def flush(self):
            raise OSError(errno.EINVAL, "Invalid argument")

    with contextlib.redirect_stdout(Closed()), pytest.raises(KeyboardInterrupt):
        tc.train(Saboteur(), CONFIG, out=tmp_path, **SETTINGS)
    assert tc.PPO.load(tmp_path).steps == ROLLOUT
    assert_same_run(tc.Run(tmp_path).resume(Saboteur()).folder, whole[0])


def fail(error):
    raise error


def hang_until_a_second_signal():
    signal.raise_signal(signal.SIGTERM)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGTERM]).start()
    for _ in range(6000):  # only the main thread's own signal would end one long sleep
        time.sleep(0.01)


@pytest.mark.filterwarnings("ignore:the envs' state")
@pytest.mark.parametrize(
    ("strike", "error"),
    [
        (lambda: fail(KeyError("broke")), KeyError),
        (lambda: fail(BrokenPipeError("the simulator left")), BrokenPipeError),
        (lambda: sys.exit(0), SystemExit),
        (lambda: np.nan, ValueError),
        (hang_until_a_second_signal, KeyboardInterrupt),
    ],
)
def test_after_a_fault_in_the_env_the_last_finished_iteration_is_saved(
    tmp_path, whole, strike, error
):
    for at in moments(error.__name__, whole)[: 1 if error is KeyboardInterrupt else None]:
        with pytest.raises(error):
            tc.train(Saboteur(strike, at), CONFIG, out=tmp_path / str(at), **SETTINGS)
        assert_holds_the_last_finished_iteration(tmp_path / str(at), whole)
        metrics = tc.Run(tmp_path / str(at)).resume(Saboteur()).metrics
        assert metrics["steps"].tolist() == list(range(ROLLOUT, STEPS + 1, ROLLOUT))
        assert np.isfinite(metrics["eval_return"]).sum() == 3


def test_after_an_exception_in_the_callback_the_run_resumes_exactly(tmp_path, whole):
    with pytest.raises(ZeroDivisionError):
        tc.train(
            Saboteur(), CONFIG, out=tmp_path, callback=lambda m: 1 / (m.iteration - 5), **SETTINGS
        )
    assert_same_run(tc.Run(tmp_path).resume(Saboteur()).folder, whole[0])


def test_an_update_that_is_cut_short_or_diverges_is_not_saved(tmp_path, whole):
    def rate(remaining):
        return 1e38 if remaining < 0.55 else 0.01 * remaining

    with pytest.raises(FloatingPointError, match="diverged"):
        tc.train(Saboteur(), CONFIG, out=tmp_path / "diverged", learning_rate=rate, **SETTINGS)
    assert_holds_the_last_finished_iteration(tmp_path / "diverged", whole)

    def interrupt_the_next_update(metrics):
        if metrics.iteration == 1:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.03, signal.raise_signal, [signal.SIGINT]).start()

    slow = {"n_epochs": 1500, "batch_size": 8, "learning_rate": 1e-4, "eval_episodes": 0}
    with pytest.raises(KeyboardInterrupt):
        tc.train(
            Saboteur(), CONFIG, out=tmp_path / "cut", callback=interrupt_the_next_update, **slow
        )
    steps = tc.PPO.load(tmp_path / "cut").steps
    tc.train(Saboteur(), CONFIG, out=tmp_path / "short", steps=steps, **slow)
    assert_same_run(tmp_path / "cut", tmp_path / "short")


class Unsaveable(Counter):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def save_state(self):
        return os._exit(0) if self.how == "exit" else {"socket": object()}

    def load_state(self, state):
        pass


@pytest.mark.parametrize("how", ["exit", "object"])
def test_an_env_that_fails_to_save_does_not_cost_the_weights(tmp_path, how):
    dies = pytest.raises(ChildProcessError, match="Unsaveable")
    with dies if (workers := how == "exit") else pytest.warns(match="save_state gave"):
        tc.train(
            Unsaveable,
            preset=False,
            steps=8,
            n_steps=4,
            env_kwargs={"how": how},
            async_envs=workers,
            out=tmp_path,
        )
    assert tc.PPO.load(tmp_path).steps == 8


class OneClient(Counter):
    clients = 0

    def __init__(self):
        if OneClient.clients:
            raise ConnectionRefusedError("busy")
        OneClient.clients += 1
        super().__init__()

    def close(self):
        OneClient.clients -= 1


@pytest.mark.filterwarnings("ignore:the envs' state")
def test_a_simulator_for_one_client_gets_its_closing_evaluation_or_advice(tmp_path):
    with pytest.raises(ConnectionRefusedError, match="n_envs=1"):
        tc.train(OneClient, steps=8, out=tmp_path / "a")
    settings = {"n_envs": 1, "steps": 8, "n_steps": 4}
    assert tc.train(OneClient, out=tmp_path / "a", **settings).metrics["eval_return"][1] == 3
    with pytest.raises(ConnectionRefusedError, match="--eval-episodes 0"):
        tc.train(OneClient, eval_every=4, out=tmp_path / "b", **settings)
    assert tc.PPO.load(tmp_path / "b").steps == 4
    assert tc.Run(tmp_path / "b").resume(OneClient, eval_episodes=0).agent.steps == 8


def test_a_function_that_has_only_one_env_is_told_to_ask_for_one(tmp_path):
    env, settings = Counter(), {"steps": 8, "eval_episodes": 0, "out": tmp_path}
    with pytest.raises(ValueError, match=r"same Counter twice.*n_envs=1"):
        tc.train(lambda: env, **settings)
    assert tc.train(lambda: env, n_envs=1, **settings).agent.steps == 8


@pytest.mark.parametrize("seeds", [{}, {"seeds": [0], "jobs": 1}])
def test_a_run_that_finished_no_iteration_can_be_started_again(tmp_path, seeds):
    with pytest.raises((KeyError, ChildProcessError)):
        tc.train(Saboteur(lambda: fail(KeyError()), 5), CONFIG, steps=1, out=tmp_path, **seeds)
    tc.train(Saboteur(), CONFIG, steps=1, out=tmp_path, **seeds)
    with pytest.raises(ValueError, match="already holds a run"):
        tc.train(Saboteur(), CONFIG, steps=1, out=tmp_path, **seeds)


def test_a_users_own_config_file_is_not_taken_for_such_a_run(tmp_path):
    (tmp_path / "config.yml").write_text("gamma: 0.5  # mine")
    with pytest.raises(ValueError, match="already holds a run"):
        tc.train("CartPole-v1", tmp_path / "config.yml", steps=1, out=tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"), [("oserror", "the simulator left"), ("exit", "called sys.exit(0)")]
)
def test_the_command_fails_with_the_envs_own_traceback(tmp_path, fault, message):
    flags = ["--env-kwargs", f"fault={fault}", "when=20", "--n-steps", "8", "--out", tmp_path]
    finished = run(*TRUSTCLIP, "train", "toy_envs:Faulty-v0", "--no-preset", *flags)
    assert (finished.returncode, tc.PPO.load(tmp_path).steps) == (1, 16)
    assert all(text in finished.stderr for text in ("toy_envs.py", message))


def test_the_command_is_saved_when_its_reader_leaves(tmp_path):
    flags = ["--steps", "2e5", "--eval-every", "2000", "--eval-episodes", "1", "--out", tmp_path]
    with started(*TRUSTCLIP, "train", "CartPole-v1", *flags) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(60) == 130
        process.stdout = None
    assert tc.PPO.load(tmp_path).steps == tc.Run(tmp_path).metrics["steps"][-1] < 2e5


@pytest.mark.skipif(WINDOWS, reason="`terminate` kills there")
def test_a_second_sigterm_stops_a_worker_that_hangs(tmp_path):
    flags = ["--env-kwargs", "fault=hang", "when=20", "--n-steps", "8", "--async-envs"]
    flags.append("--no-preset")
    with started(*TRUSTCLIP, "train", "toy_envs:Faulty-v0", *flags, "--out", tmp_path) as process:
        wait_for_rows(tmp_path, 2, process)
        workers = psutil.Process(process.pid).children()
        for _ in range(2):
            process.terminate()
            time.sleep(0.5)
        assert process.wait(30) == 130
    assert workers
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, 2)[1])
    assert tc.PPO.load(tmp_path).steps == 16
